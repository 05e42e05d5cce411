"""The types of a CSV file's columns. A cell is text unless its whole column can be something else with no loss."""

import ast
import math
import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ovbatch_core.json_text import DECODER, dump_json
from ovbatch_core.readers import MAX_NESTING
from ovbatch_core.readers.jsonl import is_deeper

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_TRUTHS = {"true": True, "false": False}
# Python's own parser needs a few hundred times a literal's length in memory.
_MAX_LITERAL_CHARACTERS = 200_000

Convert = Callable[[str], Any]


class CellType:
    """Watches all of a column's cells before the first is converted, so a late `007` keeps the column text."""

    def __init__(self) -> None:
        self.is_text = False
        self.is_empty = True
        self._possible: dict[Convert, Callable[[str], object]] = {
            int: _INTEGER.fullmatch,
            float: _is_number,
            _truth: lambda cell: cell.lower() in _TRUTHS,
        }

    def observe(self, cell: str) -> None:
        self.is_empty = False
        if not next(iter(self._possible.values()))(cell) or len(self._possible) > 1:
            self._possible = {convert: fits for convert, fits in self._possible.items() if fits(cell)}
            self.is_text = not self._possible

    def settled(self) -> Convert:
        return next(iter(self._possible), str)


def structure(cell: str) -> Any:
    """A list or an object, as JSON or as pandas writes one. Anything else is left for the row's own checks."""
    text = cell.strip()
    if text.startswith(("[", "{")):
        for parse in (DECODER.decode, _python_literal):
            with suppress(ValueError, SyntaxError, TypeError, AttributeError, RecursionError, MemoryError):
                value = parse(text)
                dump_json(value)
                if not is_deeper(value, MAX_NESTING - 1):
                    return value
    return cell


def _python_literal(text: str) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        value = ast.literal_eval(text[:_MAX_LITERAL_CHARACTERS])
    # NumPy writes ['a' 'b'], which Python would read as ['ab'].
    if repr(value) != text:
        raise ValueError(text)
    return DECODER.decode(dump_json(value).decode())


def _is_number(cell: str) -> bool:
    """Spelt as it would be written again: 1.10 may be a version, and 1e5 a code."""
    try:
        number = float(cell)
    except ValueError:
        return False
    return math.isfinite(number) and (repr(number) == cell or (abs(number) < 2**53 and bool(_INTEGER.fullmatch(cell))))


def _truth(cell: str) -> bool:
    return _TRUTHS[cell.lower()]
