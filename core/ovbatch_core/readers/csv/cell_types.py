"""The types of a CSV file's columns. A cell is text unless its whole column can be something else with no loss."""

import math
import re
from collections.abc import Callable
from typing import Any

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_CELLS_REMEMBERED = 256
_TRUTHS = {"true": True, "false": False}

Convert = Callable[[str], Any]


class CellType:
    """Watches all of a column's cells before the first is converted, so a late `007` keeps the column text."""

    def __init__(self) -> None:
        self.is_text = False
        self.is_empty = True
        self._seen: set[str] = set()
        self._possible: dict[Convert, Callable[[str], object]] = {
            int: _INTEGER.fullmatch,
            float: _is_float,
            _number: lambda cell: _is_float(cell) or (_INTEGER.fullmatch(cell) and abs(int(cell)) <= 2**53),
            _truth: lambda cell: cell.lower() in _TRUTHS,
        }

    def observe(self, cell: str) -> None:
        self.is_empty = False
        if cell not in self._seen:
            self._possible = {convert: fits for convert, fits in self._possible.items() if fits(cell)}
            self.is_text = not self._possible
            if len(self._seen) < _CELLS_REMEMBERED:
                self._seen.add(cell)

    def settled(self, *, as_spelt: bool = False) -> Convert:
        """`as_spelt` is for a cell that goes into a prompt, where 1 must not become 1.0, nor TRUE true."""
        convert = next(iter(self._possible), str)
        return str if as_spelt and convert not in (int, float) else convert


def _is_float(cell: str) -> bool:
    """Spelt as it would be written again: 1.10 may be a version, and 1e5 a code."""
    try:
        number = float(cell)
    except ValueError:
        return False
    return math.isfinite(number) and repr(number) == cell


def _number(cell: str) -> float:
    return float(cell)


def _truth(cell: str) -> bool:
    return _TRUTHS[cell.lower()]
