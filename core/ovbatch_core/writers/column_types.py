"""The Arrow types of the columns that are carried over from JSON, which has no schema."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from ovbatch_core.rows import Fields

_LARGEST_EXACT_INTEGER = 2**53  # in a float64


class ColumnTypes:
    """Finds for each column one type that holds all its values exactly. Where none does, it is text."""

    def __init__(self) -> None:
        self._types: dict[str, pa.DataType] = {}
        self._with_large_integers: set[str] = set()

    def observe(self, records: Sequence[Fields]) -> None:
        for name in dict.fromkeys(name for record in records for name in record):
            values = [record.get(name) for record in records]
            if _holds_large_integer(values):
                self._with_large_integers.add(name)
            self._types[name] = _common_type(self._types.get(name, pa.null()), values)

    def settled(self) -> dict[str, pa.DataType]:
        return {name: kind if self._is_faithful(name, kind) else pa.string() for name, kind in self._types.items()}

    def _is_faithful(self, name: str, kind: pa.DataType) -> bool:
        parts = _parts(kind)
        rounds = name in self._with_large_integers and pa.float64() in parts
        # Parquet cannot store an object that has no fields.
        return not rounds and pa.struct([]) not in parts and kind != pa.null()


def _common_type(known: pa.DataType, values: list[Any]) -> pa.DataType:
    try:
        schemas = [pa.schema({"value": known}), pa.schema({"value": _exact_type(values)})]
        return pa.unify_schemas(schemas, promote_options="permissive").field("value").type
    except (pa.ArrowException, OverflowError):
        return pa.string()


def _exact_type(values: list[Any]) -> pa.DataType:
    kinds = {type(value) for value in values}
    # Arrow would take true for 1.0 among floats.
    return pa.string() if {bool, float} <= kinds else pa.array(values).type


def _parts(kind: pa.DataType) -> list[pa.DataType]:
    return [kind, *(part for index in range(kind.num_fields) for part in _parts(kind.field(index).type))]


def _holds_large_integer(value: Any) -> bool:
    if isinstance(value, list | dict):
        return any(map(_holds_large_integer, value.values() if isinstance(value, dict) else value))
    return type(value) is int and abs(value) > _LARGEST_EXACT_INTEGER
