"""Results as JSON Lines, in the shape that the input had."""

from typing import BinaryIO

from ovbatch_core.jobs.export import Export
from ovbatch_core.json_codec import dump_json
from ovbatch_core.protocol.flat_results import FlatRecords, output_line

# Legal inside a JSON string, but Python's splitlines() and some editors end a line at each.
_LINE_BREAKS = {character.encode(): b"\\u%04x" % ord(character) for character in "\x85\u2028\u2029"}


def write_jsonl(export: Export, stream: BinaryIO) -> None:
    job, flat = export.job, FlatRecords(export.job)
    for window in export.windows():
        for row, result in window:
            if job.shape == "openai":
                line = output_line(job, row, result) | flat.carried(row)
            else:
                line = flat.record(row, result)
            stream.write(_one_line(dump_json(line)))


def _one_line(text: bytes) -> bytes:
    if not text.isascii():
        for character, escape in _LINE_BREAKS.items():
            text = text.replace(character, escape)
    return text + b"\n"
