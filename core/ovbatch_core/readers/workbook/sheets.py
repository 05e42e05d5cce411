"""Opens a workbook with openpyxl, and streams each sheet's cells as text, numbers and booleans."""

import math
import re
import warnings
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeAlias
from xml.parsers import expat

from openpyxl.reader.excel import ExcelReader
from openpyxl.styles.numbers import BUILTIN_FORMATS, BUILTIN_FORMATS_MAX_SIZE
from openpyxl.utils.cell import range_boundaries
from openpyxl.utils.escape import unescape
from openpyxl.worksheet._reader import FORMULA_TAG, ROW_TAG, WorkSheetParser
from openpyxl.xml.constants import SHARED_STRINGS, SHEET_MAIN_NS
from openpyxl.xml.functions import iterparse

from ovbatch_core.errors import UsageError
from ovbatch_core.readers.compression import open_seekable
from ovbatch_core.readers.typed_rows import first_line
from ovbatch_core.readers.workbook.number_formats import Format, parse_format, spell_moment

# All of a workbook's texts are held in memory.
MAX_UNPACKED_BYTES = 256 * 2**20

_NAMESPACE = f"{{{SHEET_MAIN_NS}}}"
# What the standard's Chinese, Japanese and Korean formats show. openpyxl does not know them.
_FORMATS = (
    BUILTIN_FORMATS
    | dict.fromkeys([*range(27, 32), *range(34, 37), *range(50, 59)], "yyyy-mm-dd")
    | {32: "h:mm", 33: "h:mm:ss"}
)
_NOT_CALCULATED = re.compile(rb"fullCalcOnLoad=.(1|true)")
# What openpyxl and the modules under it raise for a file that is not as they expect.
_DAMAGE = (zipfile.BadZipFile, zlib.error, expat.ExpatError, SyntaxError, EOFError, OSError, RuntimeError)
_SURPRISES = (LookupError, ValueError, TypeError, AttributeError, ArithmeticError)


class NoValue(NamedTuple):
    reason: str  # what the cell "holds"


Cell: TypeAlias = str | float | NoValue


class SheetRow(NamedTuple):
    number: int
    cells: dict[int, Cell]  # those that are not empty, by their column from 1
    is_hidden: bool


@contextmanager
def open_sheets(path: Path) -> Iterator[list["Sheet"]]:
    with open_seekable(path) as stream:
        with _refusing_damage():
            package = _Package(stream)
        yield [Sheet(package, sheet) for sheet in package.wb.worksheets]


@contextmanager
def _refusing_damage() -> Iterator[None]:
    try:
        yield
    except (*_DAMAGE, *_SURPRISES) as error:
        cause = first_line(error.__cause__ if isinstance(error.__cause__, Exception) else error)
        raise UsageError(f"it is damaged, or is no Excel workbook ({cause}); save the sheet as CSV") from None


class _Package(ExcelReader):  # type: ignore[misc]
    def __init__(self, stream: BinaryIO) -> None:
        super().__init__(stream, read_only=True, data_only=True, keep_links=False)
        # zipfile gives no more of a member than the size that is stated here.
        if (size := sum(member.file_size for member in self.archive.infolist())) > MAX_UNPACKED_BYTES:
            sizes = (
                f"{math.ceil(size / 2**20):,} MiB, and the limit for a workbook is {MAX_UNPACKED_BYTES // 2**20} MiB"
            )
            raise UsageError(f"it unpacks to {sizes}; save the sheet as CSV")
        if not any(re.fullmatch(r"xl/[^/]+\.xml", name) for name in self.valid_files):
            raise UsageError("it is a zip archive that is no .xlsx workbook; unpack it, or save the sheet as .xlsx")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they are about what openpyxl would lose in saving the workbook
            self.read()
        if not self.wb.worksheets:
            raise UsageError('it has no sheet that can be read; save it as "Excel Workbook", and not as "Strict"')
        self.is_calculated = not _NOT_CALCULATED.search(self.archive.read(self.parser.workbook_part_name))

    def read_strings(self) -> None:
        """openpyxl's own drops every "x005F_", after which an escape cannot be told from text that looks like one."""
        if part := self.package.find(SHARED_STRINGS):
            with self.archive.open(part.PartName[1:]) as stream:
                for _, node in iterparse(stream):
                    if node.tag == f"{_NAMESPACE}si":
                        runs = [node, *node.findall(f"{_NAMESPACE}r")]
                        self.shared_strings.append("".join(run.findtext(f"{_NAMESPACE}t", "") for run in runs))
                        node.clear()


class Sheet:
    def __init__(self, package: _Package, sheet: Any) -> None:
        self.name: str = sheet.title
        self.is_visible = sheet.sheet_state == "visible"
        self._package = package
        self._part = sheet._worksheet_path

    def rows(self) -> Iterator[SheetRow]:
        """Those that show anything. A merged cell's value is in its first cell only."""
        with _refusing_damage(), self._package.archive.open(self._part) as stream:
            parser = _CellParser(self._package)
            for _, node in iterparse(stream):
                if node.tag == ROW_TAG:
                    number, parsed = parser.parse_row(node)
                    cells = {column: cell for column, cell in parsed if cell not in (None, "")}
                    if any(not isinstance(cell, str) or cell.strip() for cell in cells.values()):
                        yield SheetRow(number, cells, node.get("hidden") in ("1", "true"))
                    parser.row_dimensions.clear()
                    node.clear()

    def merged_down(self) -> dict[int, dict[int, int]]:
        """By row and column, the last row of each cell that is merged with those below. They follow the rows."""
        merged = defaultdict[int, dict[int, int]](dict)

        def add(tag: str, attributes: dict[str, str]) -> None:
            if tag.endswith("mergeCell"):
                column, first_row, _, last_row = range_boundaries(attributes["ref"])
                if first_row != last_row:
                    merged[first_row][column] = last_row

        parser = expat.ParserCreate()
        parser.StartElementHandler = add
        with _refusing_damage(), self._package.archive.open(self._part) as stream:
            parser.ParseFile(stream)
        return merged


class _CellParser(WorkSheetParser):  # type: ignore[misc]
    """openpyxl's public rows do not tell an empty cell from a formula that has no saved value."""

    def __init__(self, package: _Package) -> None:
        super().__init__(None, package.shared_strings, data_only=True)
        self._book, self._is_calculated = package.wb, package.is_calculated
        self._format = cache(self._new_format)

    def parse_cell(self, element: Any) -> tuple[int, Cell | None]:
        cell = super().parse_cell(element)
        if element.find(FORMULA_TAG) is not None and self._lacks_result(cell["value"], cell["data_type"]):
            return cell["column"], NoValue("a formula with no saved value (open the workbook in Excel, and save it)")
        return cell["column"], self._typed(cell["value"], cell["data_type"], cell["style_id"] or 0)

    def _lacks_result(self, value: Any, data_type: str) -> bool:
        """Programs that cannot calculate save nothing or 0, and ask Excel to calculate when it opens the workbook."""
        return data_type == "n" and (value is None or (value == 0 and not self._is_calculated))

    def _typed(self, value: Any, data_type: str, style: int) -> Cell | None:
        if value is None or isinstance(value, bool):
            return value
        if data_type == "e":
            return NoValue(f"the error {value}")
        if isinstance(value, str):
            return _unescaped(value) if "_x" in value else value
        if data_type == "d":
            return spell_moment(value)
        return self._format(style)(value) if math.isfinite(value) else NoValue("the error #NUM!")

    def _new_format(self, style: int) -> Format:
        number = self._book._cell_styles[style].numFmtId
        own = number - BUILTIN_FORMATS_MAX_SIZE
        code = self._book._number_formats[own] if own >= 0 else _FORMATS.get(number, "General")
        return parse_format(code, self._book.epoch)


def _unescaped(text: str) -> str:
    """A carriage return is stored as _x000D_, and an emoji can be stored as two halves."""
    return str(unescape(text)).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
