"""Finds the values that flags name with dots, as in `doc.body` or `answers.0.text`, inside a row's columns."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ovbatch_core.domain.rows import Record
from ovbatch_core.errors import ErrorCode, RowError, UsageError
from ovbatch_core.json_codec import parse_nested
from ovbatch_core.protocol.fields import quote_value
from ovbatch_core.readers.mapping.columns import (
    Layout,
    NestedColumn,
    closest_name,
    folded,
    matching_names,
    quoted,
    splits,
)


class _Missing(NamedTuple):
    """Where a path ends early."""

    holder: str  # the dotted name of the last value that was found
    value: Any
    rest: str

    def __str__(self) -> str:
        holder = quote_value(self.holder)
        if isinstance(self.value, list):
            return f"{holder} is a list of {len(self.value):,}, whose entries are numbered from 0"
        if not isinstance(self.value, dict):
            return f"{holder} is no object"
        close = closest_name(self.rest, self.value)
        hint = f"; did you mean {quote_value(f'{self.holder}.{close}')}?" if close else ""
        return f"{holder} has {quoted(list(self.value)) or 'nothing'}{hint}"


class NestedValues:
    """A row that lacks a value is treated as one that lacks a column, and so is a file in which all rows do."""

    def __init__(self) -> None:
        self._found: set[str] = set()
        self._first_faults: dict[NestedColumn, str] = {}

    def added_to(self, record: Record, layout: Layout) -> Record:
        """The record with each nested value as a column, under its dotted name."""
        fields, error = dict(record.fields), record.error
        for nested in layout.nested:
            value = _follow(nested.parent, fields[nested.parent], nested.path)
            fields[nested.name] = None if isinstance(value, _Missing) else value
            if not isinstance(value, _Missing):
                if fields[nested.parent] is not None:
                    self._found.add(nested.name)
            elif nested.is_required or nested not in self._first_faults:
                message = f"{nested.flag} names the column {quote_value(nested.name)}, but {value}"
                self._first_faults.setdefault(nested, f"{record.place}: {message}")
                if nested.is_required:
                    error = error or RowError(ErrorCode.INVALID_ROW, message)
        return record._replace(fields=fields, error=error)

    def refuse_if_never_found(self, columns: dict[str, None], *, only_required: bool = False) -> None:
        """`columns` are those of all rows so far, since some may have the dotted name as a column of their own."""
        for nested, fault in self._first_faults.items():
            is_found = nested.name in self._found or folded(nested.name) in map(folded, columns)
            if not is_found and (nested.is_required or not only_required):
                raise UsageError(fault)


def _follow(holder: str, value: Any, path: str) -> Any:
    """Text that holds JSON counts as that JSON, as in a CSV cell or a database's column. All below a null is null."""
    if isinstance(value, str):
        value = parse_nested(value)
    if value is None:
        return None
    for key, rest in [(path, None), *splits(path)]:
        for entry in _entries(value, key):
            return entry if rest is None else _follow(f"{holder}.{key}", entry, rest)
    return _Missing(holder, value, path)


def _entries(value: Any, key: str) -> Iterator[Any]:
    """The entry under the key, if there is exactly one."""
    if isinstance(value, dict):
        if len(names := matching_names(key, value)) == 1:
            yield value[names[0]]
    elif isinstance(value, list) and key.isascii() and key.isdigit() and len(key) < 10 and int(key) < len(value):
        yield value[int(key)]
