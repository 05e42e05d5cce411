"""Infers the types of CSV columns. A column stays text unless all its cells convert with no loss."""

import math
import re
from collections.abc import Callable
from typing import Any

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_MAX_CACHED_CELLS = 256

Convert = Callable[[str], Any]


class CellType:
    """Observes all of a column's cells before the first is converted, so a late `007` keeps the column text."""

    def __init__(self) -> None:
        self.is_text = False
        self.is_empty = True
        self._seen: set[str] = set()
        self._candidates: dict[Convert, Callable[[str], object]] = {
            int: _INTEGER.fullmatch,
            float: _is_float,
            _number: lambda cell: _is_float(cell) or (_INTEGER.fullmatch(cell) and abs(int(cell)) <= 2**53),
            _boolean: lambda cell: cell.lower() in ("true", "false"),
        }

    def observe(self, cell: str) -> None:
        self.is_empty = False
        if cell not in self._seen:
            self._candidates = {convert: fits for convert, fits in self._candidates.items() if fits(cell)}
            self.is_text = not self._candidates
            if len(self._seen) < _MAX_CACHED_CELLS:
                self._seen.add(cell)

    def converter(self, *, verbatim: bool = False) -> Convert:
        """`verbatim` is for a cell that goes into a prompt, where 1 must not become 1.0, nor TRUE true."""
        convert = next(iter(self._candidates), str)
        return str if verbatim and convert not in (int, float) else convert


def _is_float(cell: str) -> bool:
    """Only if it round-trips: 1.10 may be a version, and 1e5 a code."""
    try:
        number = float(cell)
    except ValueError:
        return False
    return math.isfinite(number) and repr(number) == cell


def _number(cell: str) -> float:
    """For a column that mixes integers and floats."""
    return float(cell)


def _boolean(cell: str) -> bool:
    return cell.lower() == "true"
