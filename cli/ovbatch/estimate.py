"""Predicts a job's time, tokens and output from samples of its rows, which run as jobs of their own."""

import logging
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from ovbatch.connections.base import Connection, OnProgress
from ovbatch.connections.submission import Submission
from ovbatch_core.domain.requests import Request
from ovbatch_core.domain.rows import Fields
from ovbatch_core.errors import ErrorCode, NotFoundError, OvbatchError, UsageError
from ovbatch_core.jobs.preview.examples import Example
from ovbatch_core.jobs.preview.sample import Workload, draw_sample
from ovbatch_core.jobs.validation import RowValidator
from ovbatch_core.json_codec import dump_json
from ovbatch_core.protocol.openai.batch import Batch
from ovbatch_core.readers.mapping.mapper import ColumnMapper
from ovbatch_core.scratch import scratch_folder
from ovbatch_core.writers.destination import Output

log = logging.getLogger(__name__)

_WARM_UP_ROWS = 4
# The rows of each sample, and the seconds that make it the last. It takes two to tell a fixed cost from a row's.
_SAMPLES = {8: 30.0, 32: 5.0, 128: 5.0, 512: 5.0, 2048: 0.0}


@dataclass(frozen=True, kw_only=True)
class JobEstimate:
    rows: int
    sampled_rows: int
    reading_seconds: float
    loading_seconds: float
    work_seconds: tuple[float, float]  # if the job's batches are always full, and if no fuller than the sample's
    input_tokens: int
    output_tokens: int
    computed_tokens: int
    output_format: str
    output_bytes: int
    refused_rows: dict[str, int]  # by error code, of the whole input
    sample_failures: dict[str, int]  # by error code
    failure_share: float  # both together
    examples: list[Example]


@dataclass(frozen=True)
class _Trial:
    batch: Batch
    seconds: float
    output_bytes: int
    examples: list[Example]


def estimate_job(
    jobs: Connection, submission: Submission, output_format: str = "jsonl", on_progress: OnProgress = lambda _: None
) -> JobEstimate:
    options, start = submission.new_job().options, time.monotonic()
    validator = RowValidator(submission.model, options)
    with submission.open() as source:
        records = source.records(raw=True)
        mapper = ColumnMapper(submission.reading, log.warning)
        sample, whole = draw_sample(records, mapper, validator, options, sum(_SAMPLES) + _WARM_UP_ROWS)
    reading_seconds = time.monotonic() - start
    validator.final_shape(submission.name, tuple(ErrorCode) if submission.strict or not sample else ())
    if validator.model is None:
        raise UsageError(f"the rows of {submission.name} name no model; pass --model")
    for warning in validator.warnings():
        log.warning("%s", warning)
    log.info("Running samples of %s.", submission.name)

    as_jsonl = submission.reading.model_copy(update={"format": "jsonl", "encoding": None})
    trial = replace(submission, model=validator.model, reading=as_jsonl)
    one_token = replace(trial, options=options.model_copy(update={"overrides": {"max_tokens": 1}}))
    warm_up = _try(jobs, one_token, sample[-_WARM_UP_ROWS:], output_format, on_progress)
    trials, used = list[_Trial](), 0
    for size, enough_seconds in _SAMPLES.items():
        trials.append(_try(jobs, trial, sample[used : used + size], output_format, on_progress))
        used = min(used + size, len(sample))
        if used == len(sample) or trials[-1].seconds >= enough_seconds:
            break

    timed, cached = Workload(), Workload()
    timed.add_window([request for _, request in sample[:used]], options)
    cached.add_window([request for _, request in sample[:used] + sample[-_WARM_UP_ROWS:]], options)
    batches = [each.batch for each in trials]
    generated = sum(batch.usage.output_tokens for batch in batches) / used
    # Scattered rows share fewer prefixes than the job's, so the prompts are scaled by what is not shared.
    prompts = sum(map(_computed_input, [warm_up.batch, *batches])) * whole.unshared_tokens / cached.unshared_tokens
    computed = prompts + sum(map(_computed_output, batches)) * whole.distinct_rows / timed.distinct_rows
    failures = sum((Counter(batch.failures) for batch in batches), Counter[str]())
    inputs = sum(batch.usage.input_tokens for batch in batches) * whole.input_tokens / timed.input_tokens
    sizes = [(each.batch.request_counts.total, each.output_bytes) for each in trials]
    return JobEstimate(
        rows=validator.total,
        sampled_rows=used,
        reading_seconds=reading_seconds,
        loading_seconds=warm_up.seconds,
        work_seconds=_extrapolate([(each.batch.computed_tokens, each.seconds) for each in trials], computed),
        input_tokens=round(inputs),
        output_tokens=round(generated * whole.rows),
        computed_tokens=round(computed),
        output_format=output_format,
        output_bytes=round(_extrapolate(sizes, validator.total)[0]),
        refused_rows=dict(validator.failures),
        sample_failures=dict(failures),
        failure_share=(validator.failures.total() + failures.total() / used * whole.rows) / validator.total,
        examples=max(trials, key=lambda each: each.batch.request_counts.total).examples,
    )


def _try(
    jobs: Connection,
    submission: Submission,
    rows: Sequence[tuple[Fields, Request]],
    output_format: str,
    on_progress: OnProgress,
) -> _Trial:
    with scratch_folder() as folder:
        path, output = folder / "sample for --estimate", folder / f"results.{output_format}"
        destination = Output(output)
        path.write_bytes(b"".join(dump_json(fields) + b"\n" for fields, _ in rows))
        # The whole input has drawn its warnings, with the right lines.
        batch = jobs.submit(replace(submission, path=path), warn=lambda _: None)
        try:
            jobs.would_run_locally(batch)  # downloads and converts the model, which the job will not do again
            start = time.monotonic()
            batch = jobs.finish(batch.id, on_progress)
            seconds = time.monotonic() - start
            if batch.status != "completed":
                causes = "".join(f": {error.message}" for error in (batch.errors.data if batch.errors else ()))
                raise OvbatchError(f"the sample's job is {batch.status.value}{causes}")
            jobs.write_results(batch.id, destination)
            return _Trial(batch, seconds, output.stat().st_size, jobs.examples(batch.id))
        finally:
            with suppress(NotFoundError):
                jobs.delete(batch.id)


def _computed_output(batch: Batch) -> float:
    """Rows that were copied count in the usage, and cost nothing."""
    copied = (batch.reused_rows + batch.repeated_rows) / max(batch.request_counts.completed, 1)
    return min(batch.usage.output_tokens * (1 - copied), batch.computed_tokens)


def _computed_input(batch: Batch) -> float:
    return batch.computed_tokens - _computed_output(batch)


def _extrapolate(points: Sequence[tuple[float, float]], amount: float) -> tuple[float, float]:
    """The cost of an amount: with the samples' fixed cost paid once, and in proportion to the largest sample."""
    (small, small_cost), (large, large_cost) = min(points), max(points)
    if not large:
        return large_cost, large_cost
    in_proportion = large_cost * amount / large
    if small == large or small_cost >= large_cost:
        return in_proportion, in_proportion
    slope = (large_cost - small_cost) / (large - small)
    return min(large_cost + (amount - large) * slope, in_proportion), in_proportion
