"""CSV and TSV. The file is read twice: to learn its quoting and its columns' types, and then for its rows."""

import csv
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

from ovbatch_core.domain.read_options import ReadOptions, Warn
from ovbatch_core.domain.rows import MAX_COLUMNS, MAX_ROW_CHARACTERS, Record
from ovbatch_core.errors import ErrorCode, RowError, UsageError
from ovbatch_core.json_codec import storable, structure
from ovbatch_core.protocol.fields import quote_value
from ovbatch_core.readers.columns import TEXTS, Columns
from ovbatch_core.readers.csv.cell_types import CellType, Convert
from ovbatch_core.readers.csv.dialect import Header, find_header
from ovbatch_core.readers.text import TextFile, stray_byte, too_long

_STRUCTURES = {
    *("messages", "choices", "body"),
    *("stop", "stop_token_ids", "logit_bias", "response_format", "chat_template_kwargs"),
}
# Stands in for NUL, which the csv module refuses before Python 3.11. Decoded text never holds a high surrogate.
_NUL = "\ud800"


class _QuoteError(UsageError):
    pass


@dataclass
class _Survey:
    types: list[CellType]
    notes: dict[str, int] = field(default_factory=dict)  # each with the first line that gave cause for it


def read_delimited(file: TextFile, usual_delimiter: str, reading: ReadOptions, warn: Warn) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_CHARACTERS))
    header = find_header(file.head(), usual_delimiter, reading)
    if len(header.cells) > MAX_COLUMNS:
        raise UsageError(f"line {header.first_line}: there are more columns than the limit of {MAX_COLUMNS:,}")
    quotes = reading.quotes
    try:
        survey = _survey(_rows(file, header, quotes), header, reading.limit)
    except _QuoteError as error:
        if header.delimiter != "\t":
            raise UsageError(f"{error}; mend it, or pass --no-quotes if quotes are only text in this file") from None
        # Many TSV files know no quoting, and simply have no tab or line break in a cell.
        warn(f"{error}, so every quote in the file is read as text")
        quotes = False
        survey = _survey(_rows(file, header, quotes), header, reading.limit)
    if any(line.strip(f'{header.delimiter}" \t\r\n') for line in islice(file.lines(), max(header.first_line - 1, 0))):
        warn(f"line {header.first_line} is the header; what stands above it is left out")
    for note, line in survey.notes.items():
        warn(f"line {line}: {note}")
    converters = _converters(header, survey, Columns(reading))
    width = len(header.cells)
    for line, _, cells in _rows(file, header, quotes):
        if cells != header.cells:
            cells += [""] * (width - len(cells))
            fields = {name: convert(cells[at]) if cells[at] else empty for at, name, convert, empty in converters}
            fault = stray_byte("".join(cells)) or (_surplus(cells, header) if len(cells) > width else None)
            yield Record(line, storable(fields) if fault else fields, fault)


def _rows(file: TextFile, header: Header, quotes: bool) -> Iterator[tuple[int, int, list[str]]]:
    """The first line, the last line and the cells of each row that is not blank."""
    first_line, size, has_nul = header.last_line + 1, 0, False

    def lines() -> Iterator[str]:
        nonlocal size, has_nul
        ending = ""
        for number, line in enumerate(file.lines(), 1):
            if number <= max(header.last_line, 1):
                ending = line[len(line.rstrip("\r\n")) :]
            if number > header.last_line:
                if (size := size + len(line)) > MAX_ROW_CHARACTERS + 2:
                    raise too_long(first_line) if number == first_line else _unclosed(first_line)
                if "\0" in line:
                    line, has_nul = line.replace("\0", _NUL), True
                # The file's own kind of line end is a plain line break inside quotes too.
                yield f"{line[: -len(ending)]}\n" if "\r" in ending and line.endswith(ending) else line

    reader = csv.reader(
        lines(),
        delimiter=header.delimiter,
        quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
        skipinitialspace=header.has_space_after_delimiter,
        strict=True,
    )
    try:
        for cells in reader:
            last_line = header.last_line + reader.line_num
            # A table of one column writes an empty cell as "", and a blank line has no cell at all.
            if "".join(cells).strip() or cells == [""]:
                yield first_line, last_line, [cell.replace(_NUL, "\0") for cell in cells] if has_nul else cells
            first_line, size, has_nul = last_line + 1, 0, False
    except csv.Error:
        raise _unclosed(first_line) from None


def _unclosed(line: int) -> _QuoteError:
    return _QuoteError(f"line {line}: a cell begins with a quote and does not end with one")


def _survey(rows: Iterator[tuple[int, int, list[str]]], header: Header, limit: int | None) -> _Survey:
    survey, width, counted = _Survey([CellType() for _ in header.cells]), len(header.cells), 0
    named = max((place for place, cell in enumerate(header.cells, 1) if cell.strip()), default=0)
    for first_line, last_line, cells in rows:
        if cells == header.cells:
            survey.notes.setdefault("a line that repeats the header is left out", first_line)
            continue
        if len(cells) < named:
            survey.notes.setdefault("a row has fewer cells than the header; the last count as empty", first_line)
        if last_line > first_line and width > 1 and _looks_like_rows(cells, header):
            note = "a quoted cell spans lines that look like rows; if they are, pass --no-quotes"
            survey.notes.setdefault(note, first_line)
        for kind, cell in zip(survey.types, cells, strict=False):
            if cell and not kind.is_text:
                kind.observe(cell)
        if (counted := counted + 1) == limit:
            break
    return survey


def _looks_like_rows(cells: list[str], header: Header) -> bool:
    lines = header.delimiter.join(cells).split("\n")
    return len(lines) > 1 and all(line.count(header.delimiter) == len(header.cells) - 1 for line in lines)


def _converters(header: Header, survey: _Survey, columns: Columns) -> list[tuple[int, str, Convert, str | None]]:
    """For each column its place, its name, how to read a cell, and what an empty one stands for."""
    names = header.names()
    roles = columns.roles(names)
    converters: list[tuple[int, str, Convert, str | None]] = []
    for place, (name, kind) in enumerate(zip(names, survey.types, strict=True)):
        role = roles.get(name)
        if header.cells[place].strip() or not kind.is_empty:
            convert = (
                structure if role in _STRUCTURES else str if role in TEXTS else kind.settled(as_spelt=role == "place")
            )
            converters.append((place, name, convert, "" if role == "context" else None))
    return converters


def _surplus(cells: list[str], header: Header) -> RowError | None:
    if not "".join(cells[len(header.cells) :]).strip():
        return None
    counts = f"the row has {len(cells):,} cells and the header {len(header.cells):,}"
    return RowError(
        ErrorCode.INVALID_ROW, f"{counts}; put quotes around a cell that holds {quote_value(header.delimiter)}"
    )
