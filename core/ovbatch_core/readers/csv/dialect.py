"""Finds a table's delimiter and its header, which is the first line that names the columns that are needed."""

import csv
import io
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, islice

from ovbatch_core.domain.read_options import ReadOptions
from ovbatch_core.errors import UsageError
from ovbatch_core.protocol.fields import quote_value
from ovbatch_core.readers.mapping.columns import IDS, Columns, folded
from ovbatch_core.readers.text import decoding_error

_DELIMITERS = ",\t;|"
LINES_TRIED = 50


@dataclass(frozen=True)
class Header:
    cells: list[str]
    delimiter: str
    first_line: int
    last_line: int  # 0 where the user gave the names

    @property
    def has_space_after_delimiter(self) -> bool:
        return len(self.cells) > 1 and all(cell.startswith(" ") for cell in self.cells[1:])

    @property
    def as_row(self) -> list[str]:
        """The cells that the reader gives for a line that repeats the header."""
        if not self.has_space_after_delimiter:
            return self.cells
        return [self.cells[0], *map(_name, self.cells[1:])]

    def names(self) -> list[str]:
        """Unique and not empty, so that no column is lost."""
        given = [_name(cell) or f"column_{position}" for position, cell in enumerate(self.cells, 1)]
        names: dict[str, None] = {}
        taken, numbers = set(given), {name: count(2) for name in given}
        for name in given:
            numbered = (f"{name}_{number}" for number in numbers[name])
            names[next(other for other in numbered if other not in taken) if name in names else name] = None
        return list(names)


def find_header(head: str, default: str, options: ReadOptions) -> Header:
    """`default` is the delimiter that the file's name suggests."""
    delimiters = options.delimiter or default + _DELIMITERS.replace(default, "")
    tables = [list(islice(_rows(head, delimiter), LINES_TRIED)) for delimiter in delimiters]
    if options.columns:
        width = len(options.columns)
        best = max(range(len(tables)), key=lambda at: sum(len(row.cells) == width for row in tables[at]))
        return Header(list(options.columns), delimiters[best], 0, 0)
    columns = Columns(options)
    found = [header for rows in tables if (header := header_among(rows, columns))]
    if not found:
        rows = max(tables, key=lambda rows: _usual_width(rows)[::-1] if _usual_width(rows)[0] > 1 else (0, 0))
        if not rows:
            raise UsageError("it has no rows")
        found = [next(row for row in rows if len(row.cells) == _usual_width(rows)[0])]
    header = min(found, key=lambda header: (_filled_cells(header) == 1, header.first_line))
    remedy = "if that line is a row, name the columns with --columns; if it is split wrongly, pass --delimiter"
    check_header(header, columns, f"line {header.first_line}", remedy)
    return header


def header_among(rows: list[Header], columns: Columns) -> Header | None:
    candidates = [row for row in rows if columns.finds_input_in(row.names())]
    if not candidates:
        return None
    # A heading "Order" can stand above the column "Order.Text".
    candidates = [row for row in candidates if not columns.nested_in(row.names())] or candidates
    # A title can be the word "Text" too.
    width = _usual_width(rows)[0]
    header = next((row for row in candidates if _filled_cells(row) > 1 and len(row.cells) >= width > 1), candidates[0])
    # After a row with as many cells, a row with only one known name is data: a value can be "text" too.
    is_below_data = any(_filled_cells(row) >= _filled_cells(header) > 1 for row in rows[: rows.index(header)])
    return None if is_below_data and sum(map(columns.knows, header.cells)) < 2 else header


def check_header(header: Header, columns: Columns, place: str, remedy: str) -> None:
    names = header.names()
    if error := decoding_error("".join(names)):
        raise UsageError(f"{place}: {error}")
    if not columns.finds_input_in(names):
        lack = columns.explain_missing_input(names)
        raise UsageError(f"{place}: {lack}" + f"; {remedy}" * (not lack.endswith("?")))
    for name, times in Counter(map(_name, header.cells)).items():
        if times > 1 and columns.knows(name) and not columns.knows(f"{name}_2"):
            flag = "--id-column" if folded(name) in IDS else "--text-column"
            remedy = f"rename one of them, or take the second with {flag} {name}_2"
            raise UsageError(f"{place}: {times} columns are named {quote_value(name)}; {remedy}")


def _rows(head: str, delimiter: str) -> Iterator[Header]:
    # Before Python 3.11 the csv module refuses NUL.
    reader = csv.reader(io.StringIO(head.replace("\0", " "), newline=""), delimiter=delimiter)
    last_line = 0
    with suppress(csv.Error):
        for cells in reader:
            row = Header(cells, delimiter, last_line + 1, reader.line_num)
            last_line = reader.line_num
            if _filled_cells(row):
                yield row


def _usual_width(rows: list[Header]) -> tuple[int, int]:
    """The commonest number of cells, and how many rows have it."""
    return Counter(len(row.cells) for row in rows).most_common(1)[0] if rows else (0, 0)


def _filled_cells(row: Header) -> int:
    return sum(bool(cell.strip()) for cell in row.cells)


def _name(cell: str) -> str:
    name = cell.strip()
    return name[1:-1].strip() if cell.startswith(" ") and len(name) > 1 and name[0] == name[-1] == '"' else name
