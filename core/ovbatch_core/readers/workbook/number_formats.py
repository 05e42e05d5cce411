"""Gives back what was typed into a cell that Excel stores as a number with a format: a date, a code or a percentage."""

import re
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import partial

from openpyxl.styles.numbers import is_date_format, is_timedelta_format
from openpyxl.utils.datetime import from_excel

# A format's parts: text in quotes, an escaped character, padding, a colour or a locale, or one character.
_PART = re.compile(r'"(?P<quoted>[^"]*)"|\\(?P<escaped>.)|[_*].|\[[^\]]*\]|(?P<symbol>.)', re.DOTALL)
_DIGITS_OF_A_CODE = re.compile(r"[ (+]*00[0 ()/+-]*")
# openpyxl takes any unquoted d, m, h, y or s for a date's, as in 0.00 USD. But a time can have zeros too: hh:mm:00.
_SHOWS_A_NUMBER = re.compile(r"[0#?]|general")
_BEGINS_AS_A_DATE = re.compile(r"[^0#?]*(yy|[dmh][-/:.][dms]|\b(hh?:|ss?[.,])0)")

Format = Callable[[float], str | float]


def parse_format(code: str, epoch: datetime) -> Format:
    """A format that only rounds a number or gives it a unit is ignored, so that no digit is lost."""
    parts = list(_PART.finditer(code.partition(";")[0]))
    symbols = "".join(part["symbol"] or "" for part in parts).lower()
    if is_timedelta_format(code):
        return partial(_duration, has_seconds="s" in symbols)
    if is_date_format(code) and (_BEGINS_AS_A_DATE.match(symbols) or not _SHOWS_A_NUMBER.search(symbols)):
        return partial(_date, epoch=epoch, symbols=symbols)
    if "%" in symbols:
        return _percentage
    if _DIGITS_OF_A_CODE.fullmatch(symbols):
        return partial(_code, parts=parts)
    return _number


def spell_moment(moment: datetime | date | time | timedelta, symbols: str = "") -> str:
    """In ISO's order, with the time and the seconds where they are not zero or the format shows them."""
    if isinstance(moment, timedelta):
        return _duration(moment / timedelta(days=1), has_seconds=True)
    if isinstance(moment, datetime):
        has_time = moment.time() != time() or "h" in symbols or "s" in symbols
        return f"{moment.date()} {spell_moment(moment.time(), symbols)}" if has_time else str(moment.date())
    if isinstance(moment, time):
        has_seconds = moment.second or "s" in symbols
        return moment.isoformat("milliseconds" if moment.microsecond else "seconds" if has_seconds else "minutes")
    return str(moment)


def _number(number: float) -> float:
    """A long whole number is stored with an exponent, as 1.23456789012345E+17."""
    is_whole = isinstance(number, float) and number.is_integer() and abs(number) < 1e30
    return int(Decimal(repr(number))) if is_whole else number


def _date(days: float, epoch: datetime, symbols: str) -> str | float:
    try:
        moment = from_excel(days, epoch)
    except OverflowError:
        return _number(days)  # Excel shows ####, and the number is all that there is
    if isinstance(moment, time) and epoch.year == 1904 and ("d" in symbols or "y" in symbols):
        moment = datetime.combine(epoch, moment)  # its day 0 is a real day
    return spell_moment(moment, symbols)


def _duration(days: float, has_seconds: bool) -> str:
    minutes, milliseconds = divmod(round(abs(days) * 86_400_000), 60_000)
    seconds = f":{milliseconds / 1000:06.3f}".removesuffix(".000") if has_seconds or milliseconds else ""
    return f"{'-' * (days < 0)}{minutes // 60}:{minutes % 60:02}{seconds}"


def _percentage(share: float) -> str:
    return f"{Decimal(f'{share:.15g}').scaleb(2):f}%"  # Excel's own 15 digits


def _code(number: float, parts: list[re.Match[str]]) -> str | float:
    """For a format such as 000, 00000-0000 or "INV-"0000."""
    if not isinstance(whole := _number(number), int) or whole < 0:
        return whole
    places = sum(part["symbol"] == "0" for part in parts)
    text = str(whole).zfill(places)
    surplus = len(text) - places
    digits = iter([text[: surplus + 1], *text[surplus + 1 :]])
    return "".join(next(digits) if part["symbol"] == "0" else "".join(part.groups("")) for part in parts)
