"""Reads one sheet of a workbook as a table, whose header is found as in a CSV file."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from openpyxl.utils.cell import get_column_letter

from ovbatch_core.domain.read_options import ReadOptions, Warn
from ovbatch_core.domain.rows import MAX_COLUMNS, MAX_ROW_CHARACTERS, Record
from ovbatch_core.errors import ErrorCode, RowError, UsageError
from ovbatch_core.json_codec import parse_nested
from ovbatch_core.protocol.fields import quote_value
from ovbatch_core.readers.csv.cell_types import CellType
from ovbatch_core.readers.csv.dialect import LINES_TRIED, Header, check_header, header_among
from ovbatch_core.readers.mapping.columns import STRUCTURED_FIELDS, TEXT_FIELDS, Columns, matching_names, quoted
from ovbatch_core.readers.workbook.sheets import Cell, NoValue, Sheet, SheetRow, open_sheets

_FIRST_WITH_16_DIGITS = 10**15


def read_workbook(path: Path, options: ReadOptions, warn: Warn) -> Iterator[Record]:
    with open_sheets(path) as sheets:
        tables = (_Table(sheet, options) for sheet in _candidates(sheets, options.sheet))
        yield from _choose([table for table in tables if table.top_rows], warn).records(warn)


def _candidates(sheets: list[Sheet], wanted: str | None) -> list[Sheet]:
    if wanted is None:
        return [sheet for sheet in sheets if sheet.is_visible]
    names = [sheet.name for sheet in sheets]
    if not (found := matching_names(wanted, names)):
        raise UsageError(f"--sheet names {quote_value(wanted)}, but the sheets are {quoted(names)}")
    return [sheet for sheet in sheets if sheet.name in found]


def _choose(tables: list["_Table"], warn: Warn) -> "_Table":
    """The only one that has the needed columns."""
    fitting = [table for table in tables if table.has_input]
    if not tables:
        raise UsageError("its sheet has no rows")
    if len(tables) > 1 and len(fitting) != 1:
        names = quoted([table.sheet.name for table in fitting or tables])
        found = "all have" if fitting else "lack"
        raise UsageError(f"the sheets {names} {found} the columns that are needed; choose one with --sheet")
    (chosen,) = fitting or tables
    if others := [table.sheet.name for table in tables if table is not chosen]:
        warn(f"the sheet {quote_value(chosen.sheet.name)} is read, and not {quoted(others)}; choose with --sheet")
    return chosen


class _Table:
    def __init__(self, sheet: Sheet, options: ReadOptions) -> None:
        self.sheet = sheet
        self._columns = Columns(options)
        self.top_rows = self._as_headers(list(islice(sheet.rows(), LINES_TRIED)))
        given = options.columns and Header(list(options.columns), "", 0, 0)
        self._header = given or header_among(self.top_rows, self._columns)
        self.has_input = self._header is not None
        self._warnings: set[tuple[str, int]] = set()

    def records(self, warn: Warn) -> Iterator[Record]:
        header = self._header or max(self.top_rows, key=lambda row: sum(map(bool, row.cells)))
        remedy = "if that is no header, name the columns with --columns"
        check_header(header, self._columns, self._place(header.first_line or 1), remedy)
        if self.top_rows[0].first_line < header.first_line:
            warn(f"{self._place(header.first_line)} is the header; what stands above it is left out")
        names = replace(header, cells=header.cells + [""] * (MAX_COLUMNS - len(header.cells))).names()
        titles = {column: cell for column, cell in enumerate(header.cells, 1) if cell.strip()}
        named = [names[column - 1] for column in titles]
        roles = self._columns.roles(named)
        roles |= {nested.parent: "place" for nested in self._columns.nested_in(named) if nested.is_required}
        empty = {name: "" if roles.get(name) == "context" else None for name in named}
        for row in self._rows_below(header.first_line):
            if row.cells == titles:
                self._warn_once(warn, row, "a row that repeats the header is left out")
                continue
            self._check(row, warn)
            fields, error = dict[str, Any](empty), None
            for column, cell in row.cells.items():
                name = names[column - 1]
                if not isinstance(cell, NoValue):
                    fields[name] = _for_role(cell, roles.get(name))
                    continue
                fault = f"{quote_value(name)} in {get_column_letter(column)}{row.number} holds {cell.reason}"
                if name in roles:
                    error = error or RowError(ErrorCode.INVALID_VALUE, fault)
                else:
                    self._warn_once(warn, row, "such cells count as empty", column, f"{fault}; ")
            yield Record(row.number, fields, error, origin=self._place(row.number))

    def _rows_below(self, header: int) -> Iterator[SheetRow]:
        """A cell that is merged over several rows counts in each."""
        merged, spans = self.sheet.merged_down(), dict[int, tuple[int, Cell]]()
        for row in self.sheet.rows():
            if row.number > header:
                spans = {column: span for column, span in spans.items() if row.number <= span[0]}
                for column, last_row in merged.get(row.number, {}).items():
                    if column in row.cells:
                        spans[column] = last_row, row.cells[column]
                yield row._replace(cells=row.cells | {column: cell for column, (_, cell) in spans.items()})

    def _check(self, row: SheetRow, warn: Warn) -> None:
        self._check_size(row)
        if row.is_hidden:
            self._warn_once(warn, row, "rows that are hidden or filtered out are read too")
        for column, cell in row.cells.items():
            if isinstance(cell, int) and abs(cell) >= _FIRST_WITH_16_DIGITS:
                warning = "Excel keeps only 15 digits of a number, so a longer id must be typed as text"
                self._warn_once(warn, row, warning, column, f"{get_column_letter(column)}{row.number} holds {cell}; ")

    def _check_size(self, row: SheetRow) -> None:
        if max(row.cells) > MAX_COLUMNS:
            raise UsageError(f"{self._place(row.number)}: there are more columns than the limit of {MAX_COLUMNS:,}")
        if sum(len(cell) for cell in row.cells.values() if isinstance(cell, str)) > MAX_ROW_CHARACTERS:
            raise UsageError(f"{self._place(row.number)} is longer than the limit of {MAX_ROW_CHARACTERS:,} characters")

    def _as_headers(self, rows: list[SheetRow]) -> list[Header]:
        for row in rows:
            self._check_size(row)
        columns = range(1, max((max(row.cells) for row in rows), default=0) + 1)
        return [Header([_text(row.cells.get(at, "")) for at in columns], "", row.number, row.number) for row in rows]

    def _warn_once(self, warn: Warn, row: SheetRow, warning: str, column: int = 0, instance: str = "") -> None:
        if (warning, column) not in self._warnings:
            self._warnings.add((warning, column))
            warn(f"{self._place(row.number)}: {instance}{warning}")

    def _place(self, row: int) -> str:
        return f"sheet {quote_value(self.sheet.name)}, row {row}"


def _for_role(cell: str | float, role: str | None) -> Any:
    """A carried cell keeps its type. For a request, a number can be a text, and a text can be a number or a list."""
    if role in TEXT_FIELDS or (role == "place" and isinstance(cell, bool)):
        return _text(cell)
    if role in (None, "place") or not isinstance(cell, str):
        return cell
    if role in STRUCTURED_FIELDS:
        return parse_nested(cell)
    (cell_type := CellType()).observe(cell)
    return cell_type.converter()(cell)


def _text(cell: Cell) -> str:
    return "" if isinstance(cell, NoValue) else str(cell).upper() if isinstance(cell, bool) else str(cell)
