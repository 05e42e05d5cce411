"""A comparison of two jobs, in figures and in plain words."""

from collections.abc import Iterator

from ovbatch.comparison.report import Comparison
from ovbatch.terminal.tables import indented


def comparison_summary(found: Comparison, written_to: str | None = None) -> str:
    lines = [*_row_lines(found), *_metric_lines(found)]
    if written_to:
        lines.append(("written", f"the {found.changed + found.failed:,} changed or failed, to {written_to}"))
    return f"{_verdict(found)}\n" + indented(lines)


def _verdict(found: Comparison) -> str:
    if found.difference is None:
        return "The jobs do not both have a gold, so this shows how far they agree, not which is better."
    if not found.changed:
        return f"No row has changed in {found.metric}."
    if found.significant:
        better = "second" if found.difference > 0 else "first"
        return f"The difference is real: the {better} job has the higher {found.metric}, by more than chance explains."
    return "The difference may be chance: these rows do not show that either job is better."


def _row_lines(found: Comparison) -> Iterator[tuple[str, str]]:
    jobs = {"first": found.first, "second": found.second}
    for name, job in jobs.items():
        yield name, f"{job.id}, {job.model} ({job.precision})"
    how = {0: "id", found.rows: "place"}.get(found.paired_by_place, f"id, and {found.paired_by_place:,} by place")
    yield "rows", f"{found.compared:,} of {found.rows:,} compared, paired by {how}"
    if found.different_inputs:
        doubt = "; with no id, check that they are the same rows" * bool(found.paired_by_place)
        yield "inputs", f"differ between the jobs in {found.different_inputs:,} of the rows{doubt}"
    for name, job in jobs.items():
        if job.failed:
            examples = ", ".join(job.failed_examples) + ", ..." * (job.failed > len(job.failed_examples))
            yield "left out", f"{job.failed:,} that failed in the {name}: {examples}"
    if found.unmeasured:
        reason = "without a gold in both jobs" if found.metric == "accuracy" else "of another kind"
        yield "left out", f"{found.unmeasured:,} {reason}"


def _metric_lines(found: Comparison) -> Iterator[tuple[str, str]]:
    first, second = found.first, found.second
    if found.agreement is not None:
        yield found.metric, f"{found.agreement:.4f}" + " on average" * (found.metric == "cosine")
    else:
        unit = " per row" * (found.metric == "logprob")
        yield found.metric, f"{first.value:.4f} and {second.value:.4f}{unit}"
        if first.perplexity:
            doubt = "; not comparable, as the tokens differ" * (first.scored_tokens != second.scored_tokens)
            yield "perplexity", f"{first.perplexity:,.3f} and {second.perplexity:,.3f} per token{doubt}"
        interval = ", 95% interval {:+.4f} to {:+.4f}".format(*found.interval) if found.interval else ""
        yield "difference", f"{found.difference:+.4f}{interval}"
    if found.p_value is not None:
        yield "p-value", f"{found.p_value:.3g} ({'exact McNemar' if found.metric == 'accuracy' else 'paired t'} test)"
    if found.metric == "accuracy":
        yield "changed", f"{first.right_alone:,} right only in the first, {second.right_alone:,} only in the second"
    else:
        yield "changed", f"{found.changed:,} of {found.compared:,}"
