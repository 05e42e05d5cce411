"""Input past each limit is refused by the installed command, which may not take more than 1 GB for it."""

import os
import re
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ovbatch_core.errors import UsageError
from tests.support.command_line import PROGRAM
from tests.support.job_fixture import jsonl, packed

MEBIBYTE = 2**20
CAPPED = ["sh", "-c", f'ulimit -d {10**9 // 1024} && exec "$@"', "sh", PROGRAM]


def bomb(start, filler, codec, mebibytes):
    return packed(start, codec) + packed(filler * (MEBIBYTE // len(filler)), codec) * mebibytes


def parquet(**columns):
    stream = pa.BufferOutputStream()
    pq.write_table(pa.table(columns), stream, compression="zstd", store_schema=False, write_statistics=False)
    return stream.getvalue().to_pybytes()


def repeated(text, times):
    return pa.DictionaryArray.from_arrays([0] * times, [text])


ROW_LIMIT = "longer than the limit of 16,000,000 characters"
SIZE_LIMIT = "unpacks to more than 256 MiB and 500 times its size"
COLUMN_LIMIT = "more columns than the limit of 2,000"
PAST_A_LIMIT = {
    "line.jsonl.gz": (lambda: bomb(b'{"text": "', b"a", "gzip", 200), ROW_LIMIT),
    "entry.json.gz": (lambda: bomb(b'[{"text": [', b"{},", "gzip", 200), ROW_LIMIT),
    "quote.csv.gz": (lambda: bomb(b'text\n"', b"a" * 63 + b"\n", "gzip", 200), "does not end with one"),
    "cell.parquet": (lambda: parquet(text=["a" * 17_000_000]), ROW_LIMIT),
    "bomb.jsonl.zst": (lambda: bomb(b"\n", b'{"text": "a"}\n', "zstd", 20_000), SIZE_LIMIT),
    "bomb.txt.gz": (lambda: bomb(b"\n", b"\n", "gzip", 5_000), SIZE_LIMIT),
    "bomb.parquet": (lambda: parquet(text=repeated("a" * 4_000_000, 5000)), SIZE_LIMIT),
    "wide.csv": (lambda: b"text" + b",x" * 100_000, COLUMN_LIMIT),
    "rows.jsonl": (
        lambda: (
            jsonl([{"prompt": "a", "n": 10**9}, {"context": "a", "choices": ["b"] * 10**6}]).encode()
            + b"[" * 15_000_000
        ),
        "less than or equal to 128.*the limit is 2,048.*more than 100 deep",
    ),
}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts mapped memory as data")
@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_input_past_a_limit_is_refused_under_a_memory_cap(job_fixture, cli, name):
    make, message = PAST_A_LIMIT[name]
    line = [*CAPPED, "submit", job_fixture.save(name, make()), "--model", "none", "--strict"]
    done = subprocess.run(line, capture_output=True, text=True, env=os.environ | cli.environment)
    assert done.returncode == 2, done.stderr
    assert re.search(message, done.stderr, re.DOTALL)


def test_input_at_the_limits_is_read(job_fixture):
    text = "a" * (16_000_000 - len('{"text": ""}'))
    nested = "[" * 99 + "]" * 99
    rows = job_fixture.rows("rows.jsonl", f'{{"text": "{text}"}}\r\n{{"text": "a", "x": {nested}}}')
    assert rows[0]["text"] == text
    job = job_fixture.run([{"prompt": "a", "n": 128, "x": rows[1]["x"]}, {"context": "a", "choices": ["b"] * 2048}])
    assert pq.read_table(job_fixture.export(job, "out.parquet"))["error_code"].to_pylist() == [None, None]


def test_rows_that_each_bring_a_new_column_are_refused(job_fixture):
    with pytest.raises(UsageError, match=f"line 2000: .*{COLUMN_LIMIT}"):
        job_fixture.rows("rows.jsonl", [{"text": "a", f"key {number}": 1} for number in range(3000)])
