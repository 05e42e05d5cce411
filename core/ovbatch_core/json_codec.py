"""JSON as ovbatch reads and writes it: UTF-8, compact, finite, and with each float32 in its shortest form."""

import ast
import json
import math
import warnings
from contextlib import suppress
from typing import Any

import orjson

MAX_NESTING = 100
# Python's own parser needs a few hundred times a literal's length in memory.
_MAX_LITERAL_CHARACTERS = 200_000
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)


def _finite(text: str) -> float | None:
    """pandas and Python write a missing number as NaN, which is not JSON, so it must not reach the output."""
    number = float(text)
    return number if math.isfinite(number) else None


# Not orjson, which reads an integer of more than 64 bits as a float.
DECODER = json.JSONDecoder(parse_constant=_finite, parse_float=_finite)


def may_hold_long_integer(text: bytes) -> bool:
    """Where it does not, orjson reads the same values as DECODER."""
    return b"0" * 19 in text.translate(_DIGITS_AS_ZEROS)


def dump_json(value: Any) -> bytes:
    """Raises UnicodeEncodeError for text that holds half of a surrogate pair."""
    try:
        return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)
    except TypeError:
        # orjson stops at 64-bit integers, and an id or a hash in a user's column can be wider.
        text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=lambda array: array.tolist())
        return text.encode()


def as_text(value: Any) -> str:
    """Text as it is, and any other value as JSON."""
    return value if isinstance(value, str) else dump_json(value).decode()


def escape_surrogates(value: Any) -> Any:
    """The value with each lone surrogate as a backslash escape, so that it can be stored and shown."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {escape_surrogates(name): escape_surrogates(entry) for name, entry in value.items()}
    return [escape_surrogates(entry) for entry in value] if isinstance(value, list) else value


def parse_nested(cell: str) -> Any:
    """Parses a list or an object, written as JSON or as pandas does. Anything else is left for row validation."""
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


def is_deeper(value: Any, levels: int) -> bool:
    nested = [value] if isinstance(value, dict | list) else []
    for _ in range(levels):
        entries = (entry for outer in nested for entry in (outer.values() if isinstance(outer, dict) else outer))
        nested = [entry for entry in entries if isinstance(entry, dict | list)]
    return bool(nested)
