"""Joins a sync's changes with their job's results, as the rows that go into the table."""

from collections.abc import Collection, Iterator
from itertools import chain
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from ovbatch.sync.changes import Changes, Window
from ovbatch.sync.plan import Change, RowPart
from ovbatch_core.domain.jobs import Job, JobOptions
from ovbatch_core.errors import OvbatchError
from ovbatch_core.jobs.validation import RowValidator
from ovbatch_core.protocol.flat_results import LAST_FIELDS
from ovbatch_core.protocol.kinds.columns import INFERRED
from ovbatch_core.writers.arrow import empty_table
from ovbatch_core.writers.column_types import coerce_to_type
from ovbatch_core.writers.flatten import declared_records
from ovbatch_core.writers.sql.merge import REQUEST_HASH, ROW_HASH
from ovbatch_core.writers.sql.vectors import with_model_column
from ovbatch_worker.models.prepared import PreparedModel

_CHUNK_FIELDS = {"chunk": pa.int64(), "chunk_start": pa.int64(), "chunk_end": pa.int64(), "text": pa.string()}
_BATCH_ROWS = 256


class _Source(NamedTuple):
    """What one row of the table is made from."""

    change: int  # its index in the window
    chunk: int = 0
    part: RowPart | None = None  # None for a failure
    result: int | None = None  # its index among the window's results; None where the table has the answer
    error: tuple[str, str] | tuple[None, None] = (None, None)


class TableRows:
    def __init__(
        self,
        changes: Changes,
        results: pq.ParquetFile | None,
        job: Job,
        present: Collection[str],
    ) -> None:
        """`job` is the one that all of the source would make, and `present` are the table's columns."""
        self.failures: list[str] = []  # the first few messages of the job's
        self._changes, self._results = changes, _Results(results)
        self._in_chunks = bool(job.options.chunk)
        flat = declared_records(job)
        flat.result_fields.update(_CHUNK_FIELDS if self._in_chunks else ())
        possible = (
            flat.answer_types | flat.optional_types | ({"response": pa.string()} if job.shape == "openai" else {})
        )
        if self._in_chunks:
            possible = {"embedding": pa.list_(pa.float32())}
        # A column that this job lacks and the table has is part of an answer too: it is copied, or made null.
        answers = {name: pa.field(name, possible[name]) for name in possible if name in present}
        answers |= {field.name: field for field in self._results.schema if field.name in possible}
        self.answers = [name for name in possible if name in answers]
        types = changes.carried_types()
        names = {flat.carried_name(name, types): name for name in types}
        self._carried = {free: name for free, name in names.items() if types[name] or free in present}
        self._schema = pa.schema(
            [
                ("custom_id", pa.string()),
                *(_CHUNK_FIELDS.items() if self._in_chunks else ()),
                *(_storable(answers[name]) for name in self.answers),
                *LAST_FIELDS.items(),
                *((free, types[name] or pa.string()) for free, name in self._carried.items()),
                (REQUEST_HASH, pa.string()),
                (ROW_HASH, pa.string()),
            ]
        )

    @property
    def schema(self) -> pa.Schema:
        return self._with_model(empty_table(self._schema)).schema

    def __iter__(self) -> Iterator[pa.Table]:
        return (self._with_model(self._rows(window)) for window in self._changes)

    def _with_model(self, rows: pa.Table) -> pa.Table:
        provenance = {name.decode(): value.decode() for name, value in (self._results.schema.metadata or {}).items()}
        return with_model_column(rows, provenance) if "embedding" in self.answers else rows

    def _rows(self, window: Window) -> pa.Table:
        results = self._results.take(sum(not part.is_known for change in window.changes for part in change.parts))
        sources = list(self._sources(window.changes, results))
        changes = [window.changes[source.change] for source in sources]
        columns: dict[str, Any] = {}
        if results:
            answered = results.take(pa.array([source.result for source in sources], pa.int64()))
            columns |= {name: answered[name] for name in (*self.answers, *LAST_FIELDS) if name in results.schema.names}
        columns["custom_id"] = [change.custom_id for change in changes]
        columns["error_code"], columns["error_message"] = zip(*(source.error for source in sources), strict=True)
        columns[REQUEST_HASH] = [source.part and source.part.request_hash for source in sources]
        columns[ROW_HASH] = [source.part and change.row_hash for source, change in zip(sources, changes, strict=True)]
        if self._in_chunks:
            columns |= zip(_CHUNK_FIELDS, zip(*map(_chunk_cells, sources), strict=True), strict=True)
        for free, name in self._carried.items():
            kind = self._schema.field(free).type
            if window.typed is not None and name in window.typed.schema.names:
                columns[free] = window.typed[name].take([source.change for source in sources])
            else:
                columns[free] = [coerce_to_type(change.carried.get(name), kind) for change in changes]
        gap = [None] * len(sources)
        return pa.table({field.name: columns.get(field.name, gap) for field in self._schema}, schema=self._schema)

    def _sources(self, changes: list[Change], results: pa.Table | None) -> Iterator[_Source]:
        """A text with one failed chunk fails as a whole, so that the table never has parts of two versions."""
        codes: list[str] = results["error_code"].to_pylist() if results else []
        messages: list[str] = results["error_message"].to_pylist() if results else []
        unread = iter(range(len(codes)))
        for index, change in enumerate(changes):
            found = [None if part.is_known else next(unread) for part in change.parts]
            failed = next((at for at in found if at is not None and codes[at]), None)
            if change.error:
                yield _Source(index, error=(change.error.code.value, f"{change.place}: {change.error.message}"))
            elif failed is not None:
                # The job's message begins with the line of the job's own input.
                message = f"{change.place}: {messages[failed].partition(': ')[2]}"
                self._count_failure(change, message)
                yield _Source(index, error=(codes[failed], message))
            else:
                yield from (
                    _Source(index, chunk, *pair) for chunk, pair in enumerate(zip(change.parts, found, strict=True))
                )

    def _count_failure(self, change: Change, message: str) -> None:
        self._changes.actions.update({change.action: -1, "failed": 1})
        self.failures = [*self.failures, message][:5]


class _Results:
    """Reads a job's results in order, any number at a time."""

    def __init__(self, file: pq.ParquetFile | None) -> None:
        self.schema = file.schema_arrow if file else pa.schema([])
        groups = range(file.num_row_groups if file else 0)
        self._batches = chain.from_iterable(
            file.iter_batches(_BATCH_ROWS, [group], use_threads=False) for group in groups if file
        )
        self._unread, self._taken = empty_table(self.schema), 0

    def take(self, count: int) -> pa.Table | None:
        if not count:
            return None
        while len(self._unread) < count and (batch := next(self._batches, None)) is not None:
            self._unread = pa.concat_tables([self._unread, pa.table(batch)])
        taken, self._unread = self._unread[:count], self._unread[count:]
        if taken["row"].to_pylist() != list(range(self._taken, self._taken + count)):
            raise OvbatchError("the job's results lack rows, so the table is not changed; run the sync again")
        self._taken += count
        return taken


def whole_job(validator: RowValidator, options: JobOptions, model: PreparedModel) -> Job:
    """What is known of the job that all of a source's rows would make, which tells the names of its columns."""
    options = options.model_copy(update={"classifier": model.classifier})
    width = model.width if model.kind == "embedding" else None
    return Job.unstored(validator.shape, tuple(validator.kinds), options, width)


def _storable(field: pa.Field) -> pa.Field:
    return field.with_type(pa.string()) if field.type == INFERRED else field


def _chunk_cells(source: _Source) -> tuple[int, int | None, int | None, str | None]:
    if source.part is None or source.part.span is None:
        return source.chunk, None, None, None
    return source.chunk, *source.part.span, source.part.request["text"]
