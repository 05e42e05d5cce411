"""Results as flat, typed Arrow tables, all with one schema."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from ovbatch_core.domain.rows import Fields
from ovbatch_core.jobs.export import Answered, Export
from ovbatch_core.protocol.flat_results import FIRST_FIELDS, LAST_FIELDS, output_line
from ovbatch_core.protocol.kinds.columns import VECTOR
from ovbatch_core.writers.column_types import ColumnType, coerce_to_type, sample_of_schema, to_columns
from ovbatch_core.writers.flatten import flat_records

VECTOR_FIELDS = ("embedding", "embeddings", "chunks")

_WIDTH = b"ovbatch.width"


@dataclasses.dataclass
class Survey:
    """What a schema needs to know of the rows."""

    carried: defaultdict[str, ColumnType] = dataclasses.field(default_factory=lambda: defaultdict(ColumnType))
    input_names: set[str] = dataclasses.field(default_factory=set)
    answer_fields: set[str] = dataclasses.field(default_factory=set)
    parsed: ColumnType = dataclasses.field(default_factory=ColumnType)
    widths: set[int] = dataclasses.field(default_factory=set)
    has_gaps: bool = False  # some row has no embedding


class ResultTables:
    """A table's schema comes before its rows, so the results are read once to infer it and once to fill it."""

    def __init__(self, export: Export, whole_input: Survey | None = None) -> None:
        """With `whole_input`, a part of a job gives its carried columns the types that all of it would."""
        self._export = export
        self._flat = flat_records(export)
        self._typed: dict[str, str] = {}  # the input's name for each column that it gave a type
        survey = self._survey()
        if whole_input:
            survey.carried, survey.input_names = whole_input.carried, whole_input.input_names
        self.schema = self._infer_schema(survey)

    def __iter__(self) -> Iterator[pa.Table]:
        for window, answered in enumerate(self._export.windows()):
            if not answered:
                continue
            records = self.records(answered)
            columns = {name: [record.get(name) for record in records] for name in self.schema.names}
            yield self._table(window, columns)

    def records(self, answered: Answered) -> list[Fields]:
        records = [self._flat.record(row, result) for row, result in answered]
        if self._export.job.shape == "openai":
            for record, (row, result) in zip(records, answered, strict=True):
                record["response"] = output_line(self._export.job, row, result)["response"]["body"]
        return records

    def _survey(self) -> Survey:
        survey = Survey()
        survey.parsed.observe([sample_of_schema(self._flat.json_schema)])
        for answered in self._export.windows():
            for name, values in to_columns(self._flat.carried(row) for row, _ in answered).items():
                survey.carried[name].observe(values)
            survey.input_names.update(*(row.fields for row, _ in answered[:1]))
            given = to_columns(self._flat.answer(row, result) for row, result in answered)
            survey.answer_fields.update(given)
            survey.parsed.observe(given.get("parsed", ()))
            survey.widths.update(len(vector) // 4 for _, result in answered for vector in result.vectors)
            survey.has_gaps |= sum(vector is not None for vector in given.get("embedding", ())) < len(answered)
        return survey

    def _infer_schema(self, survey: Survey) -> pa.Schema:
        job, carried, widths = self._export.job, survey.carried, survey.widths
        # Only rows that ask for different `dimensions` keep the vectors from having one fixed size.
        expected = job.options.defaults.get("dimensions") or job.embedding_width or -1
        width = -1 if len(widths) > 1 else next(iter(widths), expected)
        optional = {name: kind for name, kind in self._flat.optional_types.items() if name in survey.answer_fields}
        answers = {name: _with_width(kind, width) for name, kind in (self._flat.answer_types | optional).items()}
        if "parsed" in answers:
            answers["parsed"] = survey.parsed.arrow_type()
        response = {"response": pa.string()} if job.shape == "openai" else {}
        columns = FIRST_FIELDS | answers | LAST_FIELDS | response
        columns |= {name: kind.arrow_type() for name, kind in carried.items()}
        columns |= self._stated_types(survey.input_names, set(carried))
        fields = {name: pa.field(name, kind) for name, kind in columns.items()}
        if survey.has_gaps and "embedding" in answers:
            # pyarrow 25, the last for Python 3.10, cannot read a column of fixed-size lists that holds a null.
            fields["embedding"] = pa.field("embedding", VECTOR, metadata={_WIDTH: str(max(width, 0))})
        return pa.schema(fields.values(), metadata=self._export.provenance())

    def _stated_types(self, input_names: set[str], carried: set[str]) -> dict[str, pa.DataType]:
        stated = self._export.typed_schema()
        names = {self._flat.carried_name(name, input_names): name for name in stated.names}
        self._typed = {free: name for free, name in names.items() if free in carried}
        return {free: stated.field(name).type for free, name in self._typed.items()}

    def _table(self, window: int, columns: dict[str, Any]) -> pa.Table:
        """Of lists of values, and of arrays that have their type already."""
        if self._typed:
            typed = self._export.typed_columns(window, columns["row"])
            columns = columns | {name: typed[own] for name, own in self._typed.items()}
        return pa.table([self._column(field, columns[field.name]) for field in self.schema], schema=self.schema)

    def _column(self, field: pa.Field, values: Any) -> pa.Array:
        if not isinstance(values, list):
            return values
        if field.name in VECTOR_FIELDS and field.name in self._flat.result_fields:
            return _vectors(values, field.type)
        kind = field.type
        if kind.num_fields or pa.types.is_string(kind):
            values = [value if type(value) is str else coerce_to_type(value, kind) for value in values]
        return pa.array(values, kind)


def empty_table(schema: pa.Schema) -> pa.Table:
    """The schema's own `empty_table` raises for a column of tensors."""
    return pa.table([pa.nulls(0, field.type) for field in schema], schema=schema)


def vector_width(field: pa.Field) -> int:
    """Zero where the vectors have no one width."""
    return int(getattr(field.type, "list_size", 0) or (field.metadata or {}).get(_WIDTH, 0))


def _with_width(kind: pa.DataType, width: int) -> pa.DataType:
    """The type with a fixed length for the vectors in it."""
    if kind == VECTOR:
        return pa.list_(pa.float32(), width)
    if pa.types.is_struct(kind):
        return pa.struct({field.name: _with_width(field.type, width) for field in kind})
    return pa.list_(_with_width(kind.value_type, width)) if pa.types.is_list(kind) else kind


def _vectors(values: list[Any], kind: pa.DataType) -> pa.Array:
    if not pa.types.is_fixed_size_list(kind):
        return pa.array(values, kind)
    return pa.FixedSizeListArray.from_arrays(pa.array(np.concatenate(values)), type=kind)
