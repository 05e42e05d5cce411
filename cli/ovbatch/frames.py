"""The frames that `Client.map` takes: what a job reads of one, and how the results are added to it."""

import datetime
import logging
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any, TypeAlias

import pyarrow as pa

from ovbatch.connections.submission import Submission
from ovbatch_core.domain.jobs import Job
from ovbatch_core.errors import UsageError
from ovbatch_core.protocol import kinds, sampling
from ovbatch_core.protocol.flat_results import FIRST_FIELDS, LAST_FIELDS, FlatRecords
from ovbatch_core.readers.mapping.columns import INPUTS, Columns, Layout, folded
from ovbatch_core.readers.mapping.warnings import column_warnings

log = logging.getLogger(__name__)

Input: TypeAlias = pa.Table | Iterable[Mapping[str, Any]]


class Frame(ABC):
    """The user's columns never come back from the job, so they keep their types, also those that Arrow lacks."""

    def __init__(self, data: Any, limit: int | None) -> None:
        self.data = data if limit is None or limit >= len(data) else self._head(data, limit)
        self.names = [str(name) for name in self._column_names()]

    @staticmethod
    def _head(data: Any, rows: int) -> Any:
        return data.head(rows)

    def _column_names(self) -> Iterable[Any]:
        return self.data.columns  # type: ignore[no-any-return]

    @abstractmethod
    def select(self, names: list[str]) -> Input: ...

    @abstractmethod
    def with_columns(self, results: pa.Table) -> Any:
        """A new frame. The results are joined by place."""

    def has_column(self, name: str) -> bool:
        return name in self.names


class _Pandas(Frame):
    def select(self, names: list[str]) -> Input:
        """Not through Arrow, which would give each dict the keys of all the others, and refuses mixed values."""
        columns = (self.data.iloc[:, self.names.index(name)] for name in names)
        cells = (map(_cell, column.array, column.isna()) for column in columns)
        return (dict(zip(names, row, strict=True)) for row in zip(*cells, strict=True))

    def with_columns(self, results: pa.Table) -> Any:
        pandas, joined = sys.modules["pandas"], self.data.copy()
        nullable = {pa.int64(): pandas.Int64Dtype(), pa.bool_(): pandas.BooleanDtype()}
        for name, column in results.to_pandas(types_mapper=nullable.get, integer_object_nulls=True).items():
            joined[name] = column.array
        return joined

    def has_column(self, name: str) -> bool:
        return name in self.data.columns.get_level_values(0)


def _cell(value: Any, is_missing: bool) -> Any:
    if is_missing:
        return None
    return str(value) if isinstance(value, datetime.date | datetime.timedelta | Decimal) else value


class _Polars(Frame):
    def select(self, names: list[str]) -> Input:
        chosen = self.data[names]
        # To Arrow, an Object column is the objects' addresses.
        return chosen.iter_rows(named=True) if sys.modules["polars"].Object in chosen.dtypes else chosen.to_arrow()

    def with_columns(self, results: pa.Table) -> Any:
        return self.data.hstack(sys.modules["polars"].from_arrow(results))


class _Arrow(Frame):
    @staticmethod
    def _head(data: Any, rows: int) -> Any:
        return data.slice(0, rows)

    def _column_names(self) -> Iterable[Any]:
        return self.data.column_names  # type: ignore[no-any-return]

    def select(self, names: list[str]) -> Input:
        return self.data.select(names)

    def with_columns(self, results: pa.Table) -> Any:
        joined = self.data
        for name in results.column_names:
            joined = joined.append_column(name, results[name])
        return joined


class _Dataset(_Arrow):
    @staticmethod
    def _head(data: Any, rows: int) -> Any:
        return data.take(rows)

    def select(self, names: list[str]) -> Input:
        # Its `data` has the rows as they were before any shuffle, filter or select.
        return self.data.with_format("arrow", columns=names)[:]

    def with_columns(self, results: pa.Table) -> Any:
        joined = self.data
        for name in results.column_names:
            joined = joined.add_column(name, results[name])
        return joined


_FRAMES: dict[tuple[str, str], type[Frame]] = {
    ("pandas", "DataFrame"): _Pandas,
    ("polars", "DataFrame"): _Polars,
    ("pyarrow", "Table"): _Arrow,
    ("datasets", "Dataset"): _Dataset,
}


def frame_of(data: Any, limit: int | None) -> Frame:
    """Whoever has a frame has imported its library, so none is imported here."""
    for (library, name), kind in _FRAMES.items():
        if isinstance(data, getattr(sys.modules.get(library), name, ())):
            return kind(data, limit)
    expected = ", ".join(map(".".join, _FRAMES))
    raise UsageError(f"map takes one of {expected}, and this is a {type(data).__name__}")


def columns_to_read(names: Sequence[str], submission: Submission) -> list[str]:
    """The others stay here, so that a column of images is neither stored nor uploaded."""
    options, layout = submission.options, _layout(names, submission)
    # A job carries these, and yet looks at them.
    graded = (folded(name) for name in (options.gold_column, options.group_by) if name)
    looked_at = {"model", *INPUTS, *sampling.REFUSED, *graded, *(folded(nested.parent) for nested in layout.nested)}
    read = [name for name in names if name not in layout.carried or folded(name) in looked_at]
    if repeated := [name for name in read if read.count(name) > 1]:
        raise UsageError(f"two columns are named {repeated[0]!r}; rename one")
    for warning in set(column_warnings(layout)) - set(column_warnings(_layout(read, submission))):
        log.warning("%s", warning)
    return read


def _layout(names: Sequence[str], submission: Submission) -> Layout:
    columns = Columns(submission.reading)
    if not columns.finds_input_in(names):
        raise UsageError(columns.explain_missing_input(names))
    return columns.layout(names)


def result_columns(table: pa.Table, read: Sequence[str]) -> pa.Table:
    """A job's table without the rows' numbers and ids, which come first, and the carried columns, which come last."""
    names = table.column_names
    answers = names[len(FIRST_FIELDS) : names.index([*LAST_FIELDS][-1]) + 1]
    return table.select(answers + ["response"] * ("response" in names and "response" not in [*read, *answers]))


def no_results(names: Sequence[str], submission: Submission) -> pa.Table:
    """For a frame with no rows: the columns that are known without a model and without an answer."""
    options, layout = submission.new_job().options, _layout(names, submission)
    kind = layout.target or kinds.kind_of(dict.fromkeys(layout.used))
    is_known = kind != "text" or options.questions or options.text_kind or options.chunk
    job = Job.unstored("plain", (kind,) if kind and is_known else (), options)
    return pa.schema(FlatRecords(job).answer_types | LAST_FIELDS).empty_table()
