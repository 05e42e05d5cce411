"""Puts each record's columns under the names that requests know, and makes its input where flags describe it."""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from typing import Any

from ovbatch_core.domain.read_options import ReadOptions, Warn
from ovbatch_core.domain.rows import MAX_COLUMNS, Record
from ovbatch_core.errors import ErrorCode, RowError, UsageError
from ovbatch_core.protocol import messages, shapes
from ovbatch_core.protocol.fields import (
    parse_prompt,
    parse_text,
    quote_value,
)
from ovbatch_core.readers.mapping.columns import IDS, Columns, Layout
from ovbatch_core.readers.mapping.nested import NestedValues
from ovbatch_core.readers.mapping.warnings import column_warnings, may_draw_warnings, row_warnings

# With no input in so many rows, the rest of a large file is not worth the wait.
_ROWS_WITHOUT_INPUT = 1000
_MAX_ROW_WARNINGS = 20


class ColumnMapper:
    def __init__(self, options: ReadOptions, warn: Warn) -> None:
        self._options = options
        self._columns = Columns(options)
        self._warn = lru_cache(maxsize=None)(warn)  # says each thing once
        self._steps = lru_cache(maxsize=64)(self._new_steps)
        named = (options.text_column, options.id_column, options.choices_column, options.query_column)
        chosen = (options.document_column, options.template, options.system, options.kind == "label")
        self._has_no_column_flags = not any((*named, *chosen))
        self._has_document_lists = False
        self._names: dict[str, None] = {}  # an ordered set
        self._nested = NestedValues()
        self._row_warnings: set[str] = set()
        self._typed: tuple[Any, Any] = (None, None)  # the last batch, and the same with its columns renamed

    def map_records(self, records: Iterable[Record]) -> Iterator[Record]:
        found, first_error = False, None
        for count, record in enumerate(records, 1):
            names = tuple(record.fields)
            try:
                steps = self._steps(names)
            except UsageError as refusal:
                raise UsageError(f"{record.place}: {refusal}") from None
            if count == _ROWS_WITHOUT_INPUT:
                self._nested.refuse_if_never_found(self._names, only_required=True)
            if steps is not None:
                found = True
                for step in steps:
                    record = step(record)
                yield record
                continue
            if record.error is None and not (self._has_no_column_flags and shapes.shape_of(record.fields)):
                error = RowError(ErrorCode.INVALID_ROW, self._columns.explain_missing_input(names))
                record, first_error = record._replace(error=error), first_error or f"{record.place}: {error}"
            elif record.error is None:
                found = True
                self._with_warnings(record)
            if first_error and not found and count >= _ROWS_WITHOUT_INPUT:
                break
            yield record
        if first_error and not found:
            raise UsageError(first_error)
        self._nested.refuse_if_never_found(self._names)
        if found and (missing := self._columns.explain_missing_copy(list(self._names))):
            raise UsageError(missing)

    def _new_steps(self, names: tuple[str, ...]) -> list[Callable[[Record], Record]] | None:
        """What the records with these columns go through, or None if the input is not among them."""
        self._names |= dict.fromkeys(names)
        if len(self._names) > MAX_COLUMNS:
            raise UsageError(f"there are more columns than the limit of {MAX_COLUMNS:,}")
        if not self._columns.finds_input_in(names):
            return None
        layout = self._columns.layout(names)
        for warning in column_warnings(layout):
            self._warn(warning)
        # Like `prompt`, a column that is itself the input is not carried through. A template's columns are.
        consumed = [] if self._columns.template else [name for name in layout.sources if layout.names[name] not in IDS]
        consumed += [nested.name for nested in layout.nested if layout.names[nested.name] == nested.name]
        mapped_names = {new for old, new in layout.names.items() if old not in consumed} | {layout.target or ""}
        has_documents = self._options.document_column is not None
        is_changed = layout.target or layout.renamed or layout.nested or layout.copies
        steps: list[tuple[Callable[[Record], Record], object]] = [
            (partial(self._nested.added_to, layout=layout), layout.nested),
            (partial(self._mapped, layout, consumed), is_changed or has_documents),
            (self._with_document_list, has_documents),
            (self._with_warnings, may_draw_warnings(mapped_names)),
        ]
        return [step for step, is_needed in steps if is_needed]

    def _mapped(self, layout: Layout, consumed: list[str], record: Record) -> Record:
        error, given = record.error, record.fields
        fields = {layout.names[name]: value for name, value in given.items() if name not in consumed}
        if layout.target is not None:
            cells = [given[name] for name in layout.sources]
            try:
                fields[layout.target] = self._input(cells, layout)
            except RowError as fault:
                fields[layout.target], error = cells[0], error or fault
            if "body" in fields and shapes.shape_of(fields) == "openai":
                flag = "--template" if self._columns.template else "--text-column, --kind or --system"
                message = f'{flag} makes plain rows, and this is OpenAI\'s batch line, whose input is in "body"'
                error = RowError(ErrorCode.INVALID_ROW, message)
        for field, name in layout.copies.items():
            fields[field] = None if name is None else given[name]
        typed = record.typed and self._rename_typed(record.typed, layout, consumed)
        return Record(record.line, fields, error, typed, layout.renamed, record.origin)

    def _with_document_list(self, record: Record) -> Record:
        """The cell tells whether it is one document or a list. An empty one is of the same kind as the row before."""
        cell = record.fields["document"]
        parsed = messages.listed(cell)
        if cell is not None:
            is_list_of_texts = isinstance(parsed, list) and all(isinstance(each, str) for each in parsed)
            self._has_document_lists = is_list_of_texts or isinstance(cell, list)
        if not self._has_document_lists:
            return record
        fields = {name: value for name, value in record.fields.items() if name != "document"} | {"documents": parsed}
        renamed = {**record.renamed, "documents": record.renamed.get("document", "document")}
        return record._replace(fields=fields, renamed=renamed)

    def _input(self, cells: list[Any], layout: Layout) -> Any:
        """A column is checked here, where an error can still give its own name and its own indexes."""
        if not cells[0] and all(cell in (None, "") for cell in cells):
            raise RowError(
                ErrorCode.EMPTY_INPUT, f"there is nothing in {' or '.join(map(quote_value, layout.sources))}"
            )
        name, content = layout.sources[0], cells[0]
        if self._columns.template:
            content = self._columns.template.render(cells)
        elif layout.holds_messages and layout.target == "messages":
            content = messages.listed(content)
        if layout.target != "messages":
            (parse_text if layout.target == "text" else parse_prompt)(name, content)
            return content
        if isinstance(content, list):
            messages.parse_messages(name, content)
        else:
            content = [{"role": "user", "content": messages.content(name, content)}]
        if self._options.system is None or messages.role_of(content[0]) == "system":
            return content
        return [{"role": "system", "content": self._options.system}, *content]

    def _rename_typed(self, typed: tuple[Any, int], layout: Layout, consumed: list[str]) -> tuple[Any, int]:
        batch, index = typed
        if self._typed[0] is not batch:
            kept = [name for name in batch.schema.names if name not in consumed]
            self._typed = (batch, batch.select(kept).rename_columns([layout.names[name] for name in kept]))
        return self._typed[1], index

    def _with_warnings(self, record: Record) -> Record:
        for warning in row_warnings(record.fields, self._columns.template):
            if warning not in self._row_warnings and len(self._row_warnings) < _MAX_ROW_WARNINGS:
                self._row_warnings.add(warning)
                self._warn(f"{record.place}: {warning}")
        return record
