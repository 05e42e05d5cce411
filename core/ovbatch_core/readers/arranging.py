"""Puts each record's columns under the names that requests know, and makes its input where flags describe it."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

from ovbatch_core.errors import ErrorCode, RowError, UsageError
from ovbatch_core.readers import MAX_COLUMNS, Reading, Record, Warn
from ovbatch_core.readers.columns import Columns, Layout
from ovbatch_core.readers.names import IDS
from ovbatch_core.rows import Fields, plain_requests, shapes
from ovbatch_core.rows.shapes import shape_of
from ovbatch_core.rows.values import shown

# With no input in so many rows, the rest of a large file is not worth the wait.
_ROWS_WITHOUT_INPUT = 1000


class Arranger:
    def __init__(self, reading: Reading, warn: Warn) -> None:
        self._reading = reading
        self._columns = Columns(reading)
        self._warn = lru_cache(maxsize=None)(warn)  # says each thing once
        self._layout = lru_cache(maxsize=64)(self._new_layout)
        self._is_as_it_stands = not (reading.text_column or reading.id_column or reading.template or reading.system)
        self._names: set[str] = set()
        self._typed: tuple[Any, Any] = (None, None)  # the last batch, and the same with its columns renamed

    def arranged(self, records: Iterable[Record]) -> Iterator[Record]:
        found, lack = False, None
        for count, record in enumerate(records, 1):
            names = tuple(record.fields)
            try:
                layout = self._layout(names)
            except UsageError as refusal:
                raise UsageError(f"line {record.line}: {refusal}") from None
            if layout:
                found = True
                yield self._rearranged(record, layout)
                continue
            if record.error is None and not (self._is_as_it_stands and shapes.shape_of(record.fields)):
                error = RowError(ErrorCode.INVALID_ROW, self._columns.lack(names))
                record, lack = record._replace(error=error), lack or f"line {record.line}: {error}"
            elif record.error is None:
                found = True
            if lack and not found and count >= _ROWS_WITHOUT_INPUT:
                break
            yield record
        if lack and not found:
            raise UsageError(lack)

    def _new_layout(self, names: tuple[str, ...]) -> Layout | None:
        self._names.update(names)
        if len(self._names) > MAX_COLUMNS:
            raise UsageError(f"there are more columns than the limit of {MAX_COLUMNS:,}")
        if not self._columns.finds_input_in(names):
            return None
        layout = self._columns.layout(names)
        for doubt in layout.doubts:
            self._warn(doubt)
        return layout

    def _rearranged(self, record: Record, layout: Layout) -> Record:
        if layout.target is None and layout.keeps_names:
            self._note_second_text(record.fields)
            return record
        error, given = record.error, record.fields
        # Like `prompt`, a column that is the input as it stands is not carried through. A template's columns are.
        spent = [] if self._columns.template else [name for name in layout.sources if layout.names[name] not in IDS]
        fields = {layout.names[name]: value for name, value in given.items() if name not in spent}
        if layout.target is None:
            self._note_second_text(fields)
        else:
            values = [given[name] for name in layout.sources]
            fields[layout.target] = self._input(values, layout.target)
            if error is None and all(value in (None, "") for value in values):
                error = RowError(
                    ErrorCode.EMPTY_INPUT, f"there is nothing in {' or '.join(map(shown, layout.sources))}"
                )
        return Record(record.line, fields, error, record.typed and self._retyped(record.typed, layout, spent))

    def _input(self, values: list[Any], target: str) -> Any:
        content = self._columns.template.filled(values) if self._columns.template else values[0]
        if target != "messages":
            return content
        messages = content if isinstance(content, list) else [{"role": "user", "content": content}]
        roles = [message.get("role") for message in messages[:1] if isinstance(message, dict)]
        if self._reading.system is None or roles in (["system"], ["developer"], []):
            return messages
        return [{"role": "system", "content": self._reading.system}, *messages]

    def _retyped(self, typed: tuple[Any, int], layout: Layout, spent: list[str]) -> tuple[Any, int]:
        batch, index = typed
        if self._typed[0] is not batch:
            kept = [name for name in batch.schema.names if name not in spent]
            self._typed = (batch, batch.select(kept).rename_columns([layout.names[name] for name in kept]))
        return self._typed[1], index

    def _note_second_text(self, fields: Fields) -> None:
        if fields.get("text") and (kind := plain_requests.kind_of(fields)) != "text" and shape_of(fields) == "plain":
            self._warn(f'"{kind}" is the input and "text" is only carried through; to use it, pass --text-column text')
