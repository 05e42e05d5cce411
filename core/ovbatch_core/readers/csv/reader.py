"""Reads CSV and TSV in two passes: the first finds the quoting and the column types, the second yields rows."""

import csv
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path

from ovbatch_core.domain.read_options import ReadOptions, Warn
from ovbatch_core.domain.rows import MAX_COLUMNS, MAX_ROW_CHARACTERS, Fields, Record
from ovbatch_core.errors import ErrorCode, RowError, UsageError
from ovbatch_core.json_codec import escape_surrogates, parse_nested
from ovbatch_core.protocol.fields import quote_value
from ovbatch_core.readers.csv.cell_types import CellType, Convert
from ovbatch_core.readers.csv.dialect import Header, find_header
from ovbatch_core.readers.mapping.columns import STRUCTURED_FIELDS, TEXT_FIELDS, Columns
from ovbatch_core.readers.text import TextFile, decoding_error, row_too_long

# Stands in for NUL, which the csv module refuses before Python 3.11. Decoded text never holds a high surrogate.
_NUL = "\ud800"

_Row = tuple[int, int, list[str]]  # its first line, its last line and its cells
# A column's index, its name, how to read a cell, and what an empty one stands for.
_Converter = tuple[int, str, Convert, str | None]


class _QuoteError(UsageError):
    pass


@dataclass
class _FirstPass:
    types: list[CellType]
    warnings: dict[str, int] = field(default_factory=dict)  # each with the first line that it applies to


def read_tsv(path: Path, options: ReadOptions, warn: Warn) -> Iterator[Record]:
    return read_csv(path, options, warn, default_delimiter="\t")


def read_csv(path: Path, options: ReadOptions, warn: Warn, default_delimiter: str = ",") -> Iterator[Record]:
    file = TextFile(path, options.encoding)
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_CHARACTERS))
    header = find_header(file.head(), default_delimiter, options)
    if len(header.cells) > MAX_COLUMNS:
        raise UsageError(f"line {header.first_line}: there are more columns than the limit of {MAX_COLUMNS:,}")
    quotes = options.quotes
    try:
        first_pass = _first_pass(_rows(file, header, quotes), header, options.limit)
    except _QuoteError as error:
        if header.delimiter != "\t":
            raise UsageError(f"{error}; mend it, or pass --no-quotes if quotes are only text in this file") from None
        # Many TSV files use no quoting, and simply have no tab or line break in a cell.
        warn(f"{error}, so every quote in the file is read as text")
        quotes = False
        first_pass = _first_pass(_rows(file, header, quotes), header, options.limit)
    if any(line.strip(f'{header.delimiter}" \t\r\n') for line in islice(file.lines(), max(header.first_line - 1, 0))):
        warn(f"line {header.first_line} is the header; what stands above it is left out")
    for warning, line in first_pass.warnings.items():
        warn(f"line {line}: {warning}")
    yield from _records(_rows(file, header, quotes), header, _converters(header, first_pass, Columns(options)))


def _records(rows: Iterator[_Row], header: Header, converters: list[_Converter]) -> Iterator[Record]:
    width, names = len(header.cells), [name for _, name, _, _ in converters]
    not_text = [(name, convert) for _, name, convert, _ in converters if convert is not str]
    repeated_header = header.as_row
    for line, _, cells in rows:
        if cells == repeated_header:
            continue
        text = "".join(cells)
        if len(cells) == width == len(names) and all(cells) and (text.isascii() or not decoding_error(text)):
            fields: Fields = dict(zip(names, cells))  # noqa: B905 (the keyword doubles its time)
            for name, convert in not_text:
                fields[name] = convert(fields[name])
            yield Record(line, fields)
            continue
        cells += [""] * (width - len(cells))
        fields = {name: convert(cells[at]) if cells[at] else empty for at, name, convert, empty in converters}
        row_error = decoding_error(text) or _extra_cells_error(cells, header)
        yield Record(line, escape_surrogates(fields) if row_error else fields, row_error)


def _rows(file: TextFile, header: Header, quotes: bool) -> Iterator[_Row]:
    """Those that are not blank."""
    first_line, size, has_nul, ending = header.last_line + 1, 0, False, ""

    def lines_one_by_one(block: list[str], before: int) -> Iterator[str]:
        nonlocal size, has_nul, ending
        for number, line in enumerate(block, before + 1):
            if number <= max(header.last_line, 1):
                ending = line[len(line.rstrip("\r\n")) :]
            if number > header.last_line:
                if (size := size + len(line)) > MAX_ROW_CHARACTERS + 2:
                    raise row_too_long(first_line) if number == first_line else _unclosed(first_line)
                if "\0" in line:
                    line, has_nul = line.replace("\0", _NUL), True
                yield from _with_plain_breaks([line], ending)

    def blocks() -> Iterator[Iterable[str]]:
        nonlocal size
        before = 0
        for block in file.blocks():
            text = "".join(block)
            if before <= header.last_line or size + len(text) > MAX_ROW_CHARACTERS or "\0" in text:
                yield lines_one_by_one(block, before)
            else:
                yield _with_plain_breaks(block, ending)
                size += sum(map(len, block[max(first_line - before - 1, 0) :]))  # of the row that has not ended
            before += len(block)

    reader = csv.reader(
        chain.from_iterable(blocks()),
        delimiter=header.delimiter,
        quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
        skipinitialspace=header.has_space_after_delimiter,
        strict=True,
    )
    try:
        for cells in reader:
            last_line = header.last_line + reader.line_num
            # A table of one column writes an empty cell as "", and a blank line has no cell at all.
            if (cells and cells[0].strip()) or "".join(cells).strip() or cells == [""]:
                yield first_line, last_line, [cell.replace(_NUL, "\0") for cell in cells] if has_nul else cells
            first_line, size, has_nul = last_line + 1, 0, False
    except csv.Error:
        raise _unclosed(first_line) from None


def _with_plain_breaks(lines: list[str], ending: str) -> list[str]:
    """Inside quotes, the file's own line ending is read as a plain line break."""
    if "\r" not in ending:
        return lines
    return [f"{line[: -len(ending)]}\n" if line.endswith(ending) else line for line in lines]


def _unclosed(line: int) -> _QuoteError:
    return _QuoteError(f"line {line}: a cell begins with a quote and does not end with one")


def _first_pass(rows: Iterator[_Row], header: Header, limit: int | None) -> _FirstPass:
    first_pass, width, counted = _FirstPass([CellType() for _ in header.cells]), len(header.cells), 0
    named = max((index for index, cell in enumerate(header.cells, 1) if cell.strip()), default=0)
    undecided, repeated_header = list(enumerate(first_pass.types)), header.as_row
    for first_line, last_line, cells in rows:
        if cells == repeated_header:
            first_pass.warnings.setdefault("a line that repeats the header is left out", first_line)
            continue
        if len(cells) < named:
            first_pass.warnings.setdefault("a row has fewer cells than the header; the last count as empty", first_line)
        if last_line > first_line and width > 1 and _looks_like_rows(cells, header):
            warning = "a quoted cell spans lines that look like rows; if they are, pass --no-quotes"
            first_pass.warnings.setdefault(warning, first_line)
        for index, cell_type in undecided:
            if index < len(cells) and cells[index]:
                cell_type.observe(cells[index])
                if cell_type.is_text:
                    undecided = [column for column in undecided if column[0] != index]
        if (counted := counted + 1) == limit:
            break
    return first_pass


def _looks_like_rows(cells: list[str], header: Header) -> bool:
    lines = header.delimiter.join(cells).split("\n")
    return len(lines) > 1 and all(line.count(header.delimiter) == len(header.cells) - 1 for line in lines)


def _converters(header: Header, first_pass: _FirstPass, columns: Columns) -> list[_Converter]:
    names = header.names()
    roles = columns.roles(names)
    converters: list[_Converter] = []
    for index, (name, cell_type) in enumerate(zip(names, first_pass.types, strict=True)):
        role = roles.get(name)
        if header.cells[index].strip() or not cell_type.is_empty:
            inferred = str if role in TEXT_FIELDS else cell_type.converter(verbatim=role == "place")
            convert = parse_nested if role in STRUCTURED_FIELDS else inferred
            converters.append((index, name, convert, "" if role == "context" else None))
    return converters


def _extra_cells_error(cells: list[str], header: Header) -> RowError | None:
    if len(cells) == len(header.cells) or not "".join(cells[len(header.cells) :]).strip():
        return None
    counts = f"the row has {len(cells):,} cells and the header {len(header.cells):,}"
    return RowError(
        ErrorCode.INVALID_ROW, f"{counts}; put quotes around a cell that holds {quote_value(header.delimiter)}"
    )
