"""Fuzzes the readers, and what ingest does with their rows. It needs `pip install atheris`.

python -m tests.core.readers.fuzz_readers -max_total_time=180
"""

import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris
import pyarrow as pa
import pyarrow.parquet as pq

with atheris.instrument_imports(include=["ovbatch_core"]):
    from ovbatch_core.domain.jobs import JobOptions
    from ovbatch_core.domain.read_options import ReadOptions
    from ovbatch_core.errors import RowError, UsageError
    from ovbatch_core.jobs.validation import RowValidator
    from ovbatch_core.json_codec import DECODER, dump_json
    from ovbatch_core.readers.detect import read_rows

NAMES = ["rows.jsonl", "rows.json", "rows.csv", "rows.tsv", "rows.txt", "rows.parquet", "standard input"]
READINGS = [
    ReadOptions(),
    ReadOptions(text_column="body", id_column="id"),
    ReadOptions(template="{id}: {body}", system="Be brief."),
    ReadOptions(kind="chat", encoding="shift_jis"),
    ReadOptions(columns=("id", "text"), quotes=False),
]


def seeds():
    table = pa.table({"id": [1], "text": ["a"], "body": [b"b"], "at": pa.array([[1]], pa.list_(pa.timestamp("s")))})
    pq.write_table(table, parquet := pa.BufferOutputStream(), compression="none", store_schema=False)
    rows = (
        '{"id": 1, "prompt": "\\ud83d\\ude42", "body": "b", "n": 2, "stop": ["."], "logit_bias": {"1": 1e1}}',
        '{"context": "a", "choices": ["b", "c"], "gold": NaN}',
        '{"custom_id": "a", "url": "/v1/chat/completions", "body": {"messages": [{"role": "user", "content": "a"}]}}',
    )
    table_text = 'title\nid,Text,body,context,choices,x\r\n007,"a""\nb",é,,"[\'a\', \'b\']",1.5\n2,c,d,e,[1],TRUE\n'
    lines = "\n".join(rows).encode()
    return [
        (0, lines),
        (0, pa.compress(lines, "zstd", asbytes=True)),
        (1, f"[{', '.join(rows)}]".encode()),
        (2, table_text.encode()),
        (3, table_text.replace(",", "\t").encode("utf-16")),
        (4, b"one\ntwo"),
        (5, parquet.getvalue().to_pybytes()),
        (6, table_text.encode()),
    ]


def take_in(path, data):
    """Its first two bytes choose the name and the flags. Only a UsageError may come out, and all text is storable."""
    if len(data) < 2:
        return
    path.write_bytes(data[2:])
    validator, options = RowValidator(None, JobOptions()), JobOptions()
    name, reading = NAMES[data[0] % len(NAMES)], READINGS[data[1] % len(READINGS)]
    with suppress(UsageError):
        for record in read_rows(path, reading, name=name, warn=str.encode):
            assert DECODER.decode(dump_json(record.fields).decode()) == record.fields
            verdict = validator.validate(record)
            verdict.message.encode() if isinstance(verdict, RowError) else verdict.cost(options)


def main():
    with tempfile.TemporaryDirectory() as folder:
        (corpus := Path(folder, "corpus")).mkdir()
        for number, (name, content) in enumerate(seeds()):
            for reading in range(len(READINGS)):
                (corpus / f"{number}-{reading}").write_bytes(bytes([name, reading]) + content)
        atheris.Setup([*sys.argv, str(corpus)], lambda data: take_in(Path(folder, "input"), data))
        atheris.Fuzz()


if __name__ == "__main__":
    main()
