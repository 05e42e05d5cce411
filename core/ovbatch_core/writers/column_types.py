"""Infers Arrow types for columns that come from JSON, which has no schema."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import pyarrow as pa

from ovbatch_core.json_codec import as_text

_LARGEST_EXACT_INTEGER = 2**53  # in a float64
# An object with more keys than this is a mapping, not a record; and Parquet's readers bound a schema's depth.
_MAX_FIELDS = 256
_MAX_DEPTH = 12

_EXAMPLES = {"string": "", "integer": 0, "number": 0.0, "boolean": False}


class ColumnType:
    """Finds one type that holds all of a column's values exactly. Where none does, it is text."""

    def __init__(self, depth: int = 0) -> None:
        self._depth = depth
        self._types: set[type] = set()
        self._magnitude = 0
        self._children: dict[str | None, ColumnType] = {}  # an object's fields, and under None a list's entries

    def observe(self, values: Sequence[Any]) -> None:
        types = set(map(type, values)) - {type(None)}
        self._types |= types
        if int in types:
            integers = [value for value in values if type(value) is int]
            self._magnitude = max(self._magnitude, max(integers), -min(integers))
        if self._types == {list}:
            self._observe_child(None, [entry for value in values for entry in value or ()])
        elif self._types == {dict}:
            for name, entries in to_columns(filter(None, values)).items():
                self._observe_child(name, entries)

    def arrow_type(self) -> pa.DataType:
        if self._types == {list}:
            return pa.list_(self._children[None].arrow_type())
        if self._types == {dict} and self._children:  # Parquet cannot store an object that has no fields
            return pa.struct({name: part.arrow_type() for name, part in self._children.items()})
        if self._types == {int} and self._magnitude < 2**63:
            return pa.int64()
        if self._types in ({float}, {int, float}) and self._magnitude <= _LARGEST_EXACT_INTEGER:
            return pa.float64()
        return pa.bool_() if self._types == {bool} else pa.string()

    def _observe_child(self, name: str | None, values: list[Any]) -> None:
        if self._depth == _MAX_DEPTH or (name not in self._children and len(self._children) == _MAX_FIELDS):
            self._types.add(str)
        else:
            self._children.setdefault(name, ColumnType(self._depth + 1)).observe(values)


def to_columns(records: Iterable[dict[str, Any]]) -> dict[str, list[Any]]:
    """Turns records into columns."""
    columns = defaultdict(list)
    for record in records:
        for name, value in record.items():
            columns[name].append(value)
    return columns


def coerce_to_type(value: Any, dtype: pa.DataType) -> Any:
    """The value with JSON text wherever its inferred type is a string."""
    if value is None:
        return None
    if pa.types.is_struct(dtype):
        return {field.name: coerce_to_type(value.get(field.name), field.type) for field in dtype}
    if pa.types.is_list(dtype):
        return [coerce_to_type(entry, dtype.value_type) for entry in value]
    return as_text(value) if pa.types.is_string(dtype) else value


def sample_of_schema(schema: Any, root: Any = None, depth: int = 0) -> Any:
    """A sample value for ColumnType.observe, from a JSON schema. It has None where no single type is named."""
    if not isinstance(schema, dict) or depth > _MAX_DEPTH:
        return None
    root = root or schema
    if isinstance(reference := schema.get("$ref"), str):
        target = root
        for step in reference.split("/")[1:]:
            target = target.get(step) if isinstance(target, dict) else None
        # A schema that refers to itself has no end, so each reference counts for several levels.
        return sample_of_schema(target, root, depth + 4)
    if isinstance(options := schema.get("anyOf", schema.get("oneOf", schema.get("allOf"))), list):
        options = [option for option in options if option != {"type": "null"}]
        if len(options) == 1 and "properties" not in schema:
            return sample_of_schema(options[0], root, depth + 1)
    if "type" not in schema and "properties" not in schema:
        values = schema["enum"] if isinstance(schema.get("enum"), list) else [schema.get("const")]
        return next((value for value in values if value is not None), None)
    stated = schema.get("type", "object")
    match [name for name in stated if name != "null"] if isinstance(stated, list) else [stated]:
        case ["object"] if isinstance(properties := schema.get("properties"), dict):
            return {name: sample_of_schema(part, root, depth + 1) for name, part in properties.items()}
        case ["array"]:
            return [sample_of_schema(schema.get("items"), root, depth + 1)]
        case [str(name)]:
            return _EXAMPLES.get(name)
    return None
