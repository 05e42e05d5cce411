"""Puts each record's columns under the names that requests know, and makes its input where flags describe it."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

from ovbatch_core.domain.read_options import ReadOptions, Warn
from ovbatch_core.domain.rows import MAX_COLUMNS, Record
from ovbatch_core.errors import ErrorCode, RowError, UsageError
from ovbatch_core.protocol import fields as values
from ovbatch_core.protocol import messages, shapes
from ovbatch_core.protocol.fields import quote_value
from ovbatch_core.readers.columns import IDS, Columns, Layout
from ovbatch_core.readers.warnings import row_doubts

# With no input in so many rows, the rest of a large file is not worth the wait.
_ROWS_WITHOUT_INPUT = 1000
_MAX_ROW_DOUBTS = 20


class ColumnMapper:
    def __init__(self, reading: ReadOptions, warn: Warn) -> None:
        self._reading = reading
        self._columns = Columns(reading)
        self._warn = lru_cache(maxsize=None)(warn)  # says each thing once
        self._layout = lru_cache(maxsize=64)(self._new_layout)
        self._is_as_it_stands = not (reading.text_column or reading.id_column or reading.template or reading.system)
        self._names: set[str] = set()
        self._doubts: set[str] = set()
        self._typed: tuple[Any, Any] = (None, None)  # the last batch, and the same with its columns renamed

    def map_records(self, records: Iterable[Record]) -> Iterator[Record]:
        found, lack = False, None
        for count, record in enumerate(records, 1):
            names = tuple(record.fields)
            try:
                layout = self._layout(names)
            except UsageError as refusal:
                raise UsageError(f"line {record.line}: {refusal}") from None
            if layout:
                found = True
                yield self._noted(self._mapped(record, layout))
                continue
            if record.error is None and not (self._is_as_it_stands and shapes.shape_of(record.fields)):
                error = RowError(ErrorCode.INVALID_ROW, self._columns.lack(names))
                record, lack = record._replace(error=error), lack or f"line {record.line}: {error}"
            elif record.error is None:
                found = True
                self._noted(record)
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

    def _mapped(self, record: Record, layout: Layout) -> Record:
        if layout.target is None and not layout.renamed:
            return record
        error, given = record.error, record.fields
        # Like `prompt`, a column that is the input as it stands is not carried through. A template's columns are.
        spent = [] if self._columns.template else [name for name in layout.sources if layout.names[name] not in IDS]
        fields = {layout.names[name]: value for name, value in given.items() if name not in spent}
        if layout.target is not None:
            cells = [given[name] for name in layout.sources]
            try:
                fields[layout.target] = self._input(cells, layout)
            except RowError as fault:
                fields[layout.target], error = cells[0], error or fault
            if shapes.shape_of(fields) == "openai":
                flag = "--template" if self._columns.template else "--text-column, --kind or --system"
                message = f'{flag} makes plain rows, and this is OpenAI\'s batch line, whose input is in "body"'
                error = RowError(ErrorCode.INVALID_ROW, message)
        typed = record.typed and self._retyped(record.typed, layout, spent)
        return Record(record.line, fields, error, typed, layout.renamed)

    def _input(self, cells: list[Any], layout: Layout) -> Any:
        """A column is checked here, where an error can still give its own name and its own indexes."""
        if all(cell in (None, "") for cell in cells):
            raise RowError(
                ErrorCode.EMPTY_INPUT, f"there is nothing in {' or '.join(map(quote_value, layout.sources))}"
            )
        name, content = layout.sources[0], cells[0]
        if self._columns.template:
            content = self._columns.template.filled(cells)
        elif layout.holds_messages and layout.target == "messages":
            content = messages.listed(content)
        if layout.target != "messages":
            (values.text if layout.target == "text" else values.prompt)(name, content)
            return content
        if isinstance(content, list):
            messages.parse(name, content)
        else:
            content = [{"role": "user", "content": messages.content(name, content)}]
        if self._reading.system is None or messages.role_of(content[0]) == "system":
            return content
        return [{"role": "system", "content": self._reading.system}, *content]

    def _retyped(self, typed: tuple[Any, int], layout: Layout, spent: list[str]) -> tuple[Any, int]:
        batch, index = typed
        if self._typed[0] is not batch:
            kept = [name for name in batch.schema.names if name not in spent]
            self._typed = (batch, batch.select(kept).rename_columns([layout.names[name] for name in kept]))
        return self._typed[1], index

    def _noted(self, record: Record) -> Record:
        for doubt in row_doubts(record.fields):
            if doubt not in self._doubts and len(self._doubts) < _MAX_ROW_DOUBTS:
                self._doubts.add(doubt)
                self._warn(f"line {record.line}: {doubt}")
        return record
