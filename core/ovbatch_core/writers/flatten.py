"""Gives each property of a job's JSON answers a column of its own."""

import json
import logging
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from ovbatch_core.domain.jobs import Job
from ovbatch_core.domain.results import Result
from ovbatch_core.domain.rows import Fields, Row
from ovbatch_core.errors import RowError
from ovbatch_core.jobs.export import Answered, Export
from ovbatch_core.json_codec import escape_surrogates
from ovbatch_core.protocol import shapes
from ovbatch_core.protocol.flat_results import FlatRecords
from ovbatch_core.protocol.kinds.columns import parsed_json
from ovbatch_core.writers.column_types import ColumnType, sample_of_schema, to_columns

log = logging.getLogger(__name__)

# Answers can have keys without end, and a table of Postgres has at most 1,600 columns.
_MAX_UNDECLARED = 256
# Writers take columns of these names for vectors and their model, and Postgres takes no empty name.
_RESERVED = ("embedding", "embeddings", "chunks", "ovbatch_model", "")


def flat_records(export: Export) -> FlatRecords:
    return (
        _RecordsWithProperties(export.job, export.windows()) if export.job.options.flatten else FlatRecords(export.job)
    )


def declared_records(job: Job) -> FlatRecords:
    """With only the properties that the job's own schema names."""
    return _RecordsWithProperties(job, ()) if job.options.flatten else FlatRecords(job)


class _RecordsWithProperties(FlatRecords):
    """Reads the results once beforehand, so that a property has one name and one type in all records."""

    def __init__(self, job: Job, windows: Iterable[Answered]) -> None:
        super().__init__(job)
        declared, undeclared, carried = self._survey(windows)
        self._names: dict[str, str] = {}  # of the column, by property
        self._add_columns(declared, {*self.result_fields, *_RESERVED})
        self.result_fields.update(map(str.lower, self._names.values()))
        # A key that the model made up must not displace a column of the user's.
        carried |= {self.carried_name(name, carried) for name in carried}
        self._add_columns(undeclared, {*self.result_fields, *_RESERVED, *map(str.lower, carried)})

    def answer(self, row: Row, result: Result) -> Fields:
        return super().answer(row, result) | self.properties(row, result)

    def properties(self, row: Row, result: Result) -> Fields:
        values = self._object(row, result)
        return {column: values.get(name) for name, column in self._names.items()}

    def _survey(self, windows: Iterable[Answered]) -> tuple[dict[str, ColumnType], dict[str, ColumnType], set[str]]:
        """The properties that a schema names, those that only answers have, and the names of the carried columns."""
        types = defaultdict[str, ColumnType](ColumnType)
        declared, carried, is_cut = set[str](), set[str](), False

        def declare(schema: Any) -> None:
            for name, value in _as_object(escape_surrogates(sample_of_schema(schema))).items():
                declared.add(name)
                types[name].observe([value])

        declare(self.json_schema)
        for answered in windows:
            for schema in dict.fromkeys(self._schema(row) for row, _ in answered):
                declare(schema and json.loads(schema))
            for name, values in to_columns(self._object(row, result) for row, result in answered).items():
                if name in types or len(types) - len(declared) < _MAX_UNDECLARED:
                    types[name].observe(values)
                else:
                    is_cut = True
            carried.update(*(shapes.other_columns(self._job.shape, row.fields) for row, _ in answered))
        if is_cut:
            log.warning("Of the properties that no schema names, only the first %d get a column.", _MAX_UNDECLARED)
        return {name: types.pop(name) for name in list(types) if name in declared}, types, carried

    def _add_columns(self, types: dict[str, ColumnType], taken: set[str]) -> None:
        for name, kind in types.items():
            column = name
            while column.lower() in taken or (column != name and column in types):
                column = f"parsed_{column}"
            taken.add(column.lower())
            self._names[name], self.answer_types[column] = column, kind.arrow_type()

    def _schema(self, row: Row) -> str | None:
        try:
            return shapes.parse_request(self._job.shape, row.fields, self._job.options).json_schema
        except RowError:
            return None

    def _object(self, row: Row, result: Result) -> Fields:
        if self._job.shape == "plain":
            return _as_object(super().answer(row, result).get("parsed"))
        is_json = result.generations and self._schema(row)
        return _as_object(parsed_json(result.generations[0].text)) if is_json else {}


def _as_object(value: Any) -> Fields:
    return value if isinstance(value, dict) else {}
