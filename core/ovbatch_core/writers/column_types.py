"""The Arrow types of columns that come from JSON, which has no schema."""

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
        self._kinds: set[type] = set()
        self._magnitude = 0
        self._parts: dict[str | None, ColumnType] = {}  # an object's fields, and under None a list's entries

    def observe(self, values: Sequence[Any]) -> None:
        kinds = set(map(type, values)) - {type(None)}
        self._kinds |= kinds
        if int in kinds:
            self._magnitude = max(self._magnitude, *(abs(value) for value in values if type(value) is int))
        if self._kinds == {list}:
            self._observe_part(None, [entry for value in values for entry in value or ()])
        elif self._kinds == {dict}:
            for name, entries in by_name(filter(None, values)).items():
                self._observe_part(name, entries)

    def settled(self) -> pa.DataType:
        if self._kinds == {list}:
            return pa.list_(self._parts[None].settled())
        if self._kinds == {dict} and self._parts:  # Parquet cannot store an object that has no fields
            return pa.struct({name: part.settled() for name, part in self._parts.items()})
        if self._kinds == {int} and self._magnitude < 2**63:
            return pa.int64()
        if self._kinds in ({float}, {int, float}) and self._magnitude <= _LARGEST_EXACT_INTEGER:
            return pa.float64()
        return pa.bool_() if self._kinds == {bool} else pa.string()

    def _observe_part(self, name: str | None, values: list[Any]) -> None:
        if self._depth == _MAX_DEPTH or (name not in self._parts and len(self._parts) == _MAX_FIELDS):
            self._kinds.add(str)
        else:
            self._parts.setdefault(name, ColumnType(self._depth + 1)).observe(values)


def by_name(records: Iterable[dict[str, Any]]) -> dict[str, list[Any]]:
    """The values that stand under each name."""
    columns = defaultdict(list)
    for record in records:
        for name, value in record.items():
            columns[name].append(value)
    return columns


def fitted(value: Any, kind: pa.DataType) -> Any:
    """The value with JSON text wherever its settled type has text."""
    if value is None:
        return None
    if pa.types.is_struct(kind):
        return {field.name: fitted(value.get(field.name), field.type) for field in kind}
    if pa.types.is_list(kind):
        return [fitted(entry, kind.value_type) for entry in value]
    return as_text(value) if pa.types.is_string(kind) else value


def example_of(schema: Any, root: Any = None, depth: int = 0) -> Any:
    """A value of the JSON schema's types, with None where it names no one type. Observed first, it types a column."""
    if not isinstance(schema, dict) or depth > _MAX_DEPTH:
        return None
    root = root or schema
    if isinstance(reference := schema.get("$ref"), str):
        target = root
        for step in reference.split("/")[1:]:
            target = target.get(step) if isinstance(target, dict) else None
        # A schema that refers to itself has no end, so each reference counts for several levels.
        return example_of(target, root, depth + 4)
    if isinstance(options := schema.get("anyOf", schema.get("oneOf")), list):
        options = [option for option in options if option != {"type": "null"}]
        return example_of(options[0], root, depth + 1) if len(options) == 1 else None
    stated = schema.get("type")
    match [name for name in stated if name != "null"] if isinstance(stated, list) else [stated]:
        case ["object"] if isinstance(properties := schema.get("properties"), dict):
            return {name: example_of(part, root, depth + 1) for name, part in properties.items()}
        case ["array"]:
            return [example_of(schema.get("items"), root, depth + 1)]
        case [str(name)]:
            return _EXAMPLES.get(name)
    return None
