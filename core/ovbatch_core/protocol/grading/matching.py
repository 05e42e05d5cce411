"""The ways to compare a generated answer with its gold."""

import math
from collections.abc import Callable
from decimal import Decimal
from functools import lru_cache, partial
from typing import Any, NamedTuple

import regex

from ovbatch_core.errors import UsageError
from ovbatch_core.json_codec import as_text, parse_nested
from ovbatch_core.protocol.fields import quote_value
from ovbatch_core.protocol.grading.gold import cell_text, is_blank

PATTERN_SECONDS = 0.5  # of processor time, for one answer
_MAX_REPEATS = 1_000_000  # compiling a pattern writes its counted repeats out

# A hyphen after a word or a number, as in "3-4", is no sign. A comma is a separator only before three digits.
_NUMBER = regex.compile(
    r"(?:(?<![\w)])([-−])\p{Sc}?)?((?:\d{1,3}(?:,\d{3})++(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)([eE][-+]?\d{1,3}\b)?"
)
# Only in scripts that put spaces between words.
_WORD = r"[\p{Latin}\p{Cyrillic}\p{Greek}\d]"
_WORD_EDGE = rf"(?!(?<={_WORD}){_WORD}|(?<=\d)[.,]\d|(?<=\d[.,])\d)"


class Match(NamedTuple):
    golds: Callable[[Any], list[Any]]  # the right answers that a cell holds; none if it is of no use
    # From the answer, those golds and their column's name: what it took for the answer, and whether that is right.
    compare: Callable[[str, list[Any], str], tuple[str | None, bool]]


@lru_cache(maxsize=16)
def parse_match(how: str) -> Match:
    if how.startswith("regex:") and (pattern := how.removeprefix("regex:")):
        return Match(_texts, partial(_by_pattern, _compile(pattern)))
    if how not in _NAMED:
        raise UsageError(f"--match is {quote_value(how)}; it must be {', '.join(_NAMED)} or regex:PATTERN")
    return _NAMED[how]


def last_number(text: str) -> str | None:
    """Without its currency and its thousands separators."""
    found = _NUMBER.findall(text)
    if not found:
        return None
    sign, digits, exponent = found[-1]
    return f"{'-' * bool(sign)}{digits.replace(',', '')}{exponent}"


def _compile(pattern: str) -> Any:
    if math.prod(int(count) or 1 for count in regex.findall(r"\{\s*(\d{1,12})", pattern)) > _MAX_REPEATS:
        raise UsageError(f"the counted repeats of --match's pattern multiply to more than {_MAX_REPEATS:,}; use +")
    try:
        return regex.compile(pattern)
    except (regex.error, RecursionError, ValueError, KeyError) as error:
        raise UsageError(f"--match has no valid regular expression: {error}") from None


def _texts(gold: Any) -> list[str]:
    """A list holds several right answers. A table's reader has lost the letter case of a boolean."""
    if isinstance(gold, bool):
        return [str(gold), str(gold).lower(), str(gold).upper()]
    listed = parse_nested(gold) if isinstance(gold, str) else gold
    # A table's cell holds a list as JSON, but a text such as "[0, 1]" is one answer.
    is_list = isinstance(listed, list) and (listed is gold or all(isinstance(entry, str) for entry in listed))
    entries = [entry for entry in ([*listed, listed] if is_list else [gold]) if not is_blank(entry)]
    return [text for entry in entries for text in (cell_text(entry), as_text(entry).strip())]


def _numbers(gold: Any) -> list[Decimal]:
    """GSM8K puts the result of a worked solution after ####."""
    return [Decimal(number) for text in _texts(gold) if (number := last_number(text.rpartition("####")[2]))]


def _stated(answer: str, column: str) -> str:
    """Of a JSON object, the property that is named as the gold column, or "answer", or the only one."""
    if not answer.lstrip().startswith(("{", '"')) or not isinstance(parsed := parse_nested(f"[{answer}]"), list):
        return answer.strip()
    value = parsed[0] if len(parsed) == 1 else answer
    if isinstance(value, dict):
        only = list(value) if len(value) == 1 else []
        value = next((value[name] for name in (column, "answer", *only) if name in value), answer)
    return cell_text(value)


def _exact(answer: str, golds: list[str], column: str) -> tuple[str, bool]:
    whole = answer.strip()
    if isinstance(value := parse_nested(whole), dict | list) and value in map(parse_nested, golds):
        return whole, True
    stated = _stated(answer, column)
    return stated, stated in golds or whole in golds


def _contains(answer: str, golds: list[str], column: str) -> tuple[str | None, bool]:
    wanted = "|".join(map(regex.escape, golds))
    found = regex.search(f"(?fi){_WORD_EDGE}(?:{wanted}){_WORD_EDGE}", _stated(answer, column)) if golds else None
    return found and found[0], bool(found)


def _number(answer: str, golds: list[Decimal], column: str) -> tuple[str | None, bool]:
    number = last_number(_stated(answer, column).rpartition("####")[2])
    return number, number is not None and Decimal(number) in golds


def _by_pattern(pattern: Any, answer: str, golds: list[str], _column: str) -> tuple[str | None, bool]:
    """The first match, or the first of its groups that took part. Raises TimeoutError."""
    found = pattern.search(answer, timeout=PATTERN_SECONDS)
    stated = found and next((group for group in found.groups() if group is not None), found[0]).strip()
    return stated, stated in golds


_NAMED = {"exact": Match(_texts, _exact), "contains": Match(_texts, _contains), "number": Match(_numbers, _number)}
