"""What a summary says of `--precision auto`: what it did, or what it would gain."""

from collections.abc import Iterator

from ovbatch_core.domain.auto import AutoCounts
from ovbatch_core.protocol.openai.batch import Batch
from ovbatch_core.protocol.openai.endpoints import EMBEDDINGS
from ovbatch_worker.engines.device import Device
from ovbatch_worker.engines.draft import fastest_precision

_LONG_RUN_SECONDS = 120
_REASONS = {
    "no_faster_arithmetic": "as the device has no faster arithmetic",
    "no_decision": "whose answer is a text or a number, and no decision",
    "small_job": "as so small a job is faster that way",
    "calibration": "of the sample for --calibrate",
    "too_close": "once many drafts had proved too close to keep",
    "memory": "as the memory does not hold the model twice",
    "fault": "after a fault",
}


def auto_lines(counts: AutoCounts) -> Iterator[tuple[str, str]]:
    if drafted := counts.drafted.total():
        yield "drafted", ", ".join(f"{rows:,} rows in {precision}" for precision, rows in counts.drafted.items())
        causes = f"{counts.close:,} close, {counts.sampled:,} to measure the drift, {counts.audited:,} audited"
        yield "recomputed", f"{counts.recomputed:,} of them ({counts.recomputed / drafted:.0%}) in float32: {causes}"
        yield "corrected", f"{counts.corrected:,} of those; the largest drift in a score was {counts.largest_drift:.2g}"
    if counts.missed:
        found = f"found a changed decision in {counts.missed:,} of {counts.audited:,} rows, and widened the threshold"
        yield "audit", f"{found}; rows recorded before then may hold others, which --precision exact would not"
    for reason, rows in counts.exact_only.most_common():
        yield "float32 only", f"{rows:,} rows, {_REASONS.get(reason, reason)}"


def auto_hint(batch: Batch, seconds: float, device: Device | None) -> str | None:
    """After a long exact job of decisions, which ran on `device`."""
    has_decisions = not (batch.usage.output_tokens or batch.perplexity or batch.endpoint == EMBEDDINGS.url)
    if batch.precision != "exact" or batch.status != "completed" or seconds < _LONG_RUN_SECONDS or not has_decisions:
        return None
    if not (device and (draft := fastest_precision(device))):
        return None
    arithmetic = device.arithmetic(draft) if draft == "half" else draft
    return (
        f"--precision auto would draft choices, labels and rankings in {arithmetic}, and use float32 only for the "
        "close ones. In bf16, that has made long jobs 1.1 to 1.4 times as fast"
    )
