"""Summaries and tables of jobs and workers."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from itertools import zip_longest
from typing import Any

from ovbatch.terminal.auto import auto_lines
from ovbatch.terminal.metrics import metric_lines
from ovbatch.terminal.progress import Speed, duration
from ovbatch.terminal.tables import indented, table
from ovbatch_core.domain.workers import WorkerStatus
from ovbatch_core.errors import ErrorCode
from ovbatch_core.protocol.openai.batch import Batch
from ovbatch_core.protocol.openai.endpoints import CLASSIFY, EMBEDDINGS, RERANK, SCORE

_MIN_ROWS_FOR_LABEL_HINT = 20  # fewer can well be all of one label


def summary(batch: Batch, *, speed: Speed | None = None, written_to: str | None = None, hint: str | None = None) -> str:
    lines = list(_summary_lines(batch))
    if speed and speed.rows > 0 and speed.seconds > 0:
        rates = f"{speed.rows / speed.seconds:,.1f} rows/s, {speed.tokens / speed.seconds:,.0f} tokens/s"
        lines.append(("speed", f"{rates}, {duration(speed.seconds)} with loading"))
    lines += [("hint", text) for text in (*_hints(batch), hint) if text]
    if batch.status == "completed" and written_to:
        lines.append(("results", written_to))
    elif batch.status != "completed" and batch.status.is_final and batch.in_progress_at:
        going_on = "the command that made it" if batch.has_unread_input else f"`ovbatch retry {batch.id}`"
        lines.append(("next", f"`ovbatch results {batch.id} --partial` or {going_on}"))
    return f"{batch.id} is {batch.status.value}\n" + indented(lines)


def job_table(batches: Sequence[Batch]) -> str:
    rows = [
        (
            batch.id,
            batch.status.value + " (waits)" * bool(batch.waiting_reason),
            f"{batch.finished_rows:,}/{batch.request_counts.total:,}",
            f"{batch.request_counts.failed:,}",
            f"{datetime.fromtimestamp(batch.created_at):%Y-%m-%d %H:%M}",
            batch.model or "",
            batch.input_name,
        )
        for batch in batches
    ]
    return table([("JOB", "STATUS", "ROWS", "FAILED", "CREATED", "MODEL", "INPUT"), *rows])


def worker_table(statuses: Sequence[WorkerStatus]) -> str:
    rows = [
        (
            worker.registration.id,
            worker.registration.model,
            worker.registration.precision,
            (worker.registration.fingerprint or "")[:12],
            worker.registration.device,
            str(worker.shards_held),
            f"{duration(max(worker.silent_seconds, 0))} ago",
            _state(worker),
        )
        for worker in statuses
    ]
    return table([("WORKER", "MODEL", "PRECISION", "FINGERPRINT", "DEVICE", "SHARDS", "HEARD", "STATE"), *rows])


def key_table(entries: Sequence[Mapping[str, Any]]) -> str:
    def against_limit(entry: Mapping[str, Any], name: str) -> str:
        limit = entry[f"max_{name}"]
        return f"{entry[name]:,}" if limit is None else f"{entry[name]:,} of {limit:,}"

    rows = [
        (
            entry["name"],
            "revoked" if entry["is_revoked"] else "active",
            "any" if entry["max_priority"] is None else f"up to {entry['max_priority']}",
            against_limit(entry, "waiting_rows"),
            against_limit(entry, "stored_bytes"),
            *(f"{entry[name]:,}" for name in ("rows", "requests", "input_tokens", "output_tokens")),
        )
        for entry in entries
    ]
    used = ("ROWS", "REQUESTS", "TOKENS IN", "TOKENS OUT")
    return table([("KEY", "STATE", "PRIORITY", "WAITING ROWS", "STORED BYTES", *used), *rows])


def _hints(batch: Batch) -> Iterator[str]:
    if batch.status != "completed":
        return
    if ErrorCode.INCOMPLETE_JSON in batch.failures:
        yield f"answers were cut off; raise their limit with `ovbatch retry {batch.id} --max-tokens N`"
    # A classifier takes no question and no --calibrate, and an accuracy of 1 shows that the one label is right.
    if batch.endpoint == CLASSIFY.url or (batch.accuracy and batch.accuracy.value == 1):
        return
    for question, counts in batch.label_counts.items():
        for label, rows in counts.items():
            if rows == sum(counts.values()) >= _MIN_ROWS_FOR_LABEL_HINT:
                yield f'every row\'s {question} is "{label}"; if that is wrong, try --calibrate or another question'


def _state(worker: WorkerStatus) -> str:
    problem = worker.registration.problem
    if not worker.is_alive:
        return f"silent after: {problem}" if problem else "silent"
    return problem or (f"working on {', '.join(worker.rows_held)}" if worker.rows_held else "idle")


def _token_balance(batch: Batch, rest: int) -> tuple[str, str]:
    """Explains `rest`: the tokens in and out, less those computed and those saved."""
    if rest < 0:
        return "repeated", f"{-rest:,} of these count again, as for each of a prompt's n choices"
    copies = ", and the rows that were copied" if batch.reused_rows or batch.repeated_rows else ""
    # A language model that reranks always shares a prefix, and a cross-encoder never does.
    is_cross_encoder = batch.endpoint in (RERANK.url, SCORE.url) and not batch.usage.input_tokens_details.cached_tokens
    if is_cross_encoder or batch.endpoint in (EMBEDDINGS.url, CLASSIFY.url):
        return "skipped", f"{rest:,} tokens of the rows that were copied"
    return "skipped", f"{rest:,} tokens: the end of each sequence, which no later token reads{copies}"


def _summary_lines(batch: Batch) -> Iterator[tuple[str, str]]:
    counts, usage = batch.request_counts, batch.usage
    yield "model", f"{batch.model} ({batch.precision})"
    if batch.priority:
        yield "priority", str(batch.priority)
    parts = {
        "failed": counts.failed,
        "truncated": batch.truncated_rows,
        "to go": counts.total - batch.finished_rows,
    }
    others = "".join(f", {count:,} {name}" for name, count in parts.items() if count)
    yield "rows", f"{counts.completed:,} of {counts.total:,} succeeded{others}"
    if batch.has_unread_input:
        yield "input", "was not read to its end" if batch.status.is_final else "is still being read"
    if batch.table:
        yield "table", batch.table
    if batch.failures:
        yield "failures", ", ".join(f"{count:,} {code}" for code, count in batch.failures.items())
    if batch.reused_rows or batch.repeated_rows:
        yield "copied", f"{batch.reused_rows:,} rows from an earlier job, {batch.repeated_rows:,} from identical rows"
    if batch.auto:
        yield from auto_lines(batch.auto)
    for heading, content in metric_lines(batch):
        yield from zip_longest(
            [heading], [content] if isinstance(content, str) else table(content).split("\n"), fillvalue=""
        )
    if usage.total_tokens:
        yield "tokens", f"{usage.input_tokens:,} in, {usage.output_tokens:,} out"
        about = "about " * batch.computed_tokens_is_estimate
        saved = usage.input_tokens_details.cached_tokens
        again = batch.auto.recomputed_tokens if batch.auto else 0
        once = batch.computed_tokens - again
        share = saved / max(saved + once, 1)
        saving = f"; prefix sharing saved {about}{saved:,} ({share:.0%})" if saved else ""
        yield "computed", f"{about}{once:,} tokens" + f", and {again:,} again in float32" * bool(again) + saving
        if rest := usage.total_tokens - once - saved:
            yield _token_balance(batch, rest)
    if batch.waiting_reason:
        yield "waits", batch.waiting_reason
    if batch.activity:
        yield "now", batch.activity
    if batch.seconds_left:
        yield "left", f"about {duration(batch.seconds_left)}"
    for error in batch.errors.data if batch.errors else ():
        yield "error", error.message
