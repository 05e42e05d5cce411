"""Results as JSON Lines, in the shape that the input had."""

from typing import BinaryIO

from ovbatch_core.domain.rows import Fields
from ovbatch_core.jobs.export import Export
from ovbatch_core.json_codec import dump_json
from ovbatch_core.protocol.flat_results import output_line
from ovbatch_core.writers.flatten import flat_records

# Legal inside a JSON string, but Python's splitlines() and some editors end a line at each.
_LINE_BREAKS = {character.encode(): b"\\u%04x" % ord(character) for character in "\x85\u2028\u2029"}


def write_jsonl(export: Export, stream: BinaryIO) -> None:
    job, flat = export.job, flat_records(export)
    for window in export.windows():
        for row, result in window:
            if job.shape == "openai":
                line = output_line(job, row, result) | flat.properties(row, result) | flat.carried(row)
            else:
                line = flat.record(row, result)
            stream.write(json_line(line))


def json_line(record: Fields) -> bytes:
    text = dump_json(record)
    if not text.isascii():
        for character, escape in _LINE_BREAKS.items():
            text = text.replace(character, escape)
    return text + b"\n"
