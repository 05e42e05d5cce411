"""Takes two jobs from their connection through pairing and a metric, to a report and the rows that changed."""

from collections.abc import Iterator
from contextlib import closing

from ovbatch.comparison.metrics import METRICS, Metric, metric_of
from ovbatch.comparison.pairing import Pairing, name_of
from ovbatch.comparison.report import ComparedJob, Comparison
from ovbatch.connections.base import Connection
from ovbatch_core.domain.rows import Fields
from ovbatch_core.errors import OvbatchError
from ovbatch_core.protocol.openai.batch import Batch
from ovbatch_core.scratch import scratch_folder
from ovbatch_core.writers.destination import Output
from ovbatch_core.writers.outcomes import RowOutcome
from ovbatch_core.writers.records import RecordWriter

_FAILURES_NAMED = 5
_FIRST_COLUMNS = {"row": 0, "custom_id": "", "second_row": 0}
_LAST_COLUMNS = {"first_error_code": "", "second_error_code": ""}


def compare_jobs(jobs: Connection, first_id: str, second_id: str, output: Output | None = None) -> Comparison:
    """`output` gets the rows that changed, and those that failed in either job."""
    batches = [_completed(jobs, job_id, output) for job_id in (first_id, second_id)]
    with closing(Pairing()) as pairing, closing(RecordWriter()) as changes:
        pairing.load(_outcomes(jobs, first_id), _outcomes(jobs, second_id))
        comparison, metric = _measure(pairing, batches, changes)
        if output:
            example = _FIRST_COLUMNS | metric.columns | _LAST_COLUMNS
            output.write_with(lambda stream: changes.write(stream, output.format, example))
    return comparison


def _completed(jobs: Connection, job_id: str, output: Output | None) -> Batch:
    batch = jobs.status(job_id)
    if batch.status != "completed":
        remedy = f"ovbatch retry {job_id}" if batch.status.is_final else f"ovbatch status {job_id} --watch"
        raise OvbatchError(f"{job_id} is {batch.status.value}, and must be completed to be compared; run `{remedy}`")
    if output:
        output.refuse_if_input(batch.input_name)
    return batch


def _outcomes(jobs: Connection, job_id: str) -> Iterator[bytes]:
    with scratch_folder() as folder:
        output = Output(path := folder / "outcomes.jsonl")
        output.format = "outcomes"
        jobs.write_results(job_id, output)
        with path.open("rb") as lines:
            yield from lines


def _measure(pairing: Pairing, batches: list[Batch], changes: RecordWriter) -> tuple[Comparison, Metric]:
    sides = [ComparedJob(id=batch.id, model=batch.model, precision=batch.precision) for batch in batches]
    metric = _best_metric(pairing)
    rows = failed = different_inputs = 0
    for first, second in pairing:
        rows += 1
        different_inputs += first.input != second.input
        if first.error_code or second.error_code:
            failed += 1
            changes.add(_record(first, second, dict.fromkeys(metric.columns)))
            for side, outcome in zip(sides, (first, second), strict=True):
                _count_failure(side, outcome)
        elif metric_of(first, second) is type(metric) and (values := metric.add(first, second)):
            changes.add(_record(first, second, values))
    figures = metric.figures()
    for name, side in zip(("first", "second"), sides, strict=True):
        figures[name] = side.model_dump() | figures.get(name, {})
    comparison = Comparison(
        metric=metric.name,
        rows=rows,
        compared=metric.pairs,
        changed=metric.changed,
        failed=failed,
        unmeasured=rows - failed - metric.pairs,
        paired_by_place=pairing.by_place,
        different_inputs=different_inputs,
        **figures,
    )
    return comparison, metric


def _best_metric(pairing: Pairing) -> Metric:
    fitting = {metric_of(first, second) for first, second in pairing if not (first.error_code or second.error_code)}
    if not fitting:
        raise OvbatchError("no row succeeded in both jobs; `ovbatch status JOB` says why the rows failed")
    return min(fitting, key=METRICS.index)()


def _count_failure(side: ComparedJob, outcome: RowOutcome) -> None:
    if outcome.error_code:
        side.failed += 1
        if side.failed <= _FAILURES_NAMED:
            side.failed_examples.append(f"{name_of(outcome)}: {outcome.error_code}")


def _record(first: RowOutcome, second: RowOutcome, values: Fields) -> Fields:
    """With the row as the first job had it."""
    record = {"row": first.row, "custom_id": first.custom_id or second.custom_id, "second_row": second.row, **values}
    record |= {"first_error_code": first.error_code, "second_error_code": second.error_code}
    taken = set(record)
    for name, value in (*first.input.items(), *first.carried.items()):
        while name.lower() in taken:
            name = f"input_{name}"
        taken.add(name.lower())
        record[name] = value
    return record
