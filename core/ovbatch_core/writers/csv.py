"""Results as CSV that is safe to open in a spreadsheet."""

import re
from collections.abc import Iterable
from typing import Any, BinaryIO

from ovbatch_core.jobs.export import Export
from ovbatch_core.json_codec import as_text
from ovbatch_core.writers.arrow import ResultTables

_FORMULA = re.compile(r"[\t\r]|[\s\0]*[=+\-@＝＋－＠]")
_SIGNED_NUMBER = re.compile(r"[+-][0-9]+(\.[0-9]+)?")


def write_csv(export: Export, stream: BinaryIO) -> None:
    tables = ResultTables(export)
    names = tables.schema.names
    stream.write(csv_line(names))
    for window in export.windows():
        for record in tables.records(window):
            stream.write(csv_line(map(record.get, names)))


def csv_line(values: Iterable[Any]) -> bytes:
    return f"{','.join(map(_cell, values))}\n".encode()


def _cell(value: Any) -> str:
    """All text is quoted: so an empty text differs from a null, and no other separator can split a cell."""
    if value is None:
        return ""
    text = as_text(value)
    if isinstance(value, int | float):
        return text
    if _FORMULA.match(text) and not _SIGNED_NUMBER.fullmatch(text):
        text = f"'{text}"
    return '"' + text.replace('"', '""') + '"'
