"""A job's metrics as lines of its summary: each a heading, and a text or the rows of a table."""

from collections.abc import Iterator, Mapping

from ovbatch_core.protocol.grading.metrics import Estimate, GroupMetrics, Metrics
from ovbatch_core.protocol.openai.batch import Batch

Table = list[list[str]]

_BAR_WIDTH = 30
_MAX_BARS = 20
_MAX_COLUMNS = 12  # of labels; a wider table would wrap
_REASONS = {
    "no_gold": "with no gold",
    "unusable_gold": "whose gold cannot be used",
    "pattern_timeout": "on which the pattern of --match took too long",
}


def metric_lines(batch: Batch) -> Iterator[tuple[str, str | Table]]:
    if batch.accuracy:
        by_length = batch.normalized_accuracy
        normalised = f", and {_estimate(by_length)} normalised by length" if by_length else ""
        yield "accuracy", f"{_estimate(batch.accuracy)}{normalised}, over {_rows(batch.graded_rows)}"
    if batch.accuracy_interval:
        yield "95% interval", _interval(batch)
    if batch.mrr:
        yield "ranking", f"nDCG@10 {batch.ndcg_at_10:.4f}, MRR {batch.mrr:.4f}, over {_rows(batch.graded_rows)}"
    if batch.ungraded_rows:
        yield "not graded", ", ".join(f"{_rows(n)} {_REASONS.get(why, why)}" for why, n in batch.ungraded_rows.items())
    if batch.macro_f1 is not None:
        yield "macro F1", f"{batch.macro_f1:.4f}"
    if batch.confusion:
        yield "confusion", _confusion(batch.confusion)
    for question, counts in batch.label_counts.items():
        if any(counts.values()):
            yield question, _bars(counts)
    if batch.perplexity:
        yield "perplexity", f"{batch.perplexity:,.3f} per token"
    if batch.groups:
        cells = {name or "(none)": _group_cells(group) for name, group in batch.groups.items()}
        headings = list(dict.fromkeys(heading for own in cells.values() for heading in own))
        rows = ([name, *(own.get(heading, "-") for heading in headings)] for name, own in cells.items())
        yield "groups", [[batch.group_by or "", *headings], *rows]


def _rows(count: int) -> str:
    return f"{count:,} row{'s' * (count != 1)}"


def _estimate(estimate: Estimate) -> str:
    """The standard error is 0 when all rows are right or all wrong, however few they are, so it is left out then."""
    error = f"{estimate.standard_error or 0:.4f}"
    return f"{estimate.value:.4f}" + (f" ± {error}" if float(error) else "")


def _interval(metrics: Metrics) -> str:
    return " to ".join(f"{end:.4f}" for end in metrics.accuracy_interval or ())


def _bars(counts: Mapping[str, int]) -> Table:
    total, shown = sum(counts.values()), list(counts.items())
    if len(shown) > _MAX_BARS:
        shown.sort(key=lambda entry: -entry[1])
        shown[_MAX_BARS:] = [(f"({len(shown) - _MAX_BARS} more)", sum(rows for _, rows in shown[_MAX_BARS:]))]
    return [
        [label, f"{rows:>{len(f'{total:,}')},}", f"{rows / total:6.1%}", "█" * round(_BAR_WIDTH * rows / total)]
        for label, rows in shown
    ]


def _confusion(confusion: Mapping[str, Mapping[str, int]]) -> str | Table:
    labels = list(dict.fromkeys([*confusion, *(label for row in confusion.values() for label in row)]))
    if len(labels) > _MAX_COLUMNS:
        return f"of {len(labels)} labels is in `ovbatch status --json`"
    rows = ([gold, *(f"{row.get(label, 0):,}" for label in labels)] for gold, row in confusion.items())
    return [["gold \\ answer", *labels], *rows]


def _group_cells(group: GroupMetrics) -> dict[str, str]:
    cells = {"rows": f"{group.rows:,}"}
    if group.accuracy:
        cells |= {"graded": f"{group.graded_rows:,}", "accuracy": f"{group.accuracy.value:.4f}"}
        cells["95% interval"] = _interval(group)
    if group.normalized_accuracy:
        cells["normalised"] = f"{group.normalized_accuracy.value:.4f}"
    if group.macro_f1 is not None:
        cells["macro F1"] = f"{group.macro_f1:.4f}"
    if group.mrr:
        cells |= {"nDCG@10": f"{group.ndcg_at_10:.4f}", "MRR": f"{group.mrr:.4f}"}
    if group.perplexity:
        cells["perplexity"] = f"{group.perplexity:,.3f}"
    is_wide = sum(map(len, group.label_counts.values())) > _MAX_COLUMNS
    for question, counts in group.label_counts.items():
        if is_wide:
            label = max(counts, key=counts.__getitem__)
            cells[f"commonest {question}"] = f"{label} {counts[label] / group.rows:.1%}"
        else:
            cells |= {f"{question}={label}": f"{rows / group.rows:.1%}" for label, rows in counts.items()}
    return cells
