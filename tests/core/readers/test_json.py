import codecs
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ovbatch_core.errors import UsageError
from ovbatch_core.readers import json as json_stream
from tests.support.job_fixture import jsonl, packed

ROWS = [{"id": "007", "text": "Grüße 🙂"}, {"id": 2, "text": "two\nlines", "tags": ["a"]}]
CLEAN = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        *(CLEAN.encode(name) for name in ("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be")),
        *(CLEAN.replace("}\n", "}" + end) for end in ("\r\n", "\r", "\n\n \t\n", "\n\ufeff")),
        CLEAN.rstrip(),
        CLEAN + "\x1a",
        CLEAN.replace('"text"', '" Text "').replace('"id"', '"ID"'),
        json.dumps(ROWS),
        json.dumps(ROWS, indent=2),
        *(packed(CLEAN.encode(), codec) for codec in ("gzip", "zstd")),
        *(b"".join(packed(line, codec) for line in CLEAN.encode().splitlines(True)) for codec in ("gzip", "zstd")),
    ],
    ids=lambda _: "",
)
@pytest.mark.parametrize("name", ["rows.jsonl", "rows.json", "standard input"])
def test_json_reads_the_same_however_it_was_saved(job_fixture, name, content):
    assert job_fixture.rows(name, content) == ROWS


def test_only_a_line_end_ends_a_row_and_blank_lines_count(job_fixture):
    records = job_fixture.records("rows.jsonl", '\n{"text": "a\u2028b\x85c\\u0000"}\r\n\r\n{"text": "d"}')
    assert [(record.line, record.fields["text"]) for record in records] == [(2, "a\u2028b\x85c\0"), (4, "d")]


@pytest.mark.parametrize(
    ("line", "code", "cause"),
    [
        (b"```json", "invalid_json", 'not JSON: "```json"'),
        (b"[4, 5]", "invalid_row", "must be a JSON object"),
        (b'{"text": "cut of', "invalid_json", "column 10: unterminated string"),
        (b'{"text": "a"}{"text": "b"}', "invalid_json", "--input-format json"),
        (b'{"text": "half \\ud83c"}', "invalid_text", '"text" holds \\ud83c, a lone surrogate'),
        (b'{"text": "caf\xe9"}', "invalid_text", "0xe9 is not UTF-8; name the file's encoding, as in --encoding"),
        (b'{"text": "a", "n": ' + b"9" * 5000 + b"}", "invalid_json", "thousands of digits"),
        (b'{"text": "a", "x": ' + b"[" * 100 + b"]" * 100 + b"}", "invalid_json", "more than 100 deep"),
        (b"[" * 100_000, "invalid_json", "more than 100 deep"),
        (b'{"body": "a"}', "invalid_row", "--text-column"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_costs_that_line_only(job_fixture, line, code, cause):
    first, bad, last = job_fixture.records("rows.jsonl", b'{"text": "a"}\n' + line + b'\n{"text": "b"}\n')
    assert (first.error, last.error, bad.line, bad.error.code) == (None, None, 2, code)
    assert cause in bad.error.message


def test_a_bad_first_line_costs_that_line_only(job_fixture):
    for first in ("[1, 2]", '[{"a": 1}]', '{"text": "cut', '{"text":'):
        records = job_fixture.records("rows.jsonl", first + "\n" + jsonl([{"text": "a"}, {"text": "b"}]))
        assert [bool(record.error) for record in records] == [True, False, False]


def test_numbers_keep_their_value_and_nan_is_null(job_fixture):
    (row,) = job_fixture.rows(
        "rows.jsonl", '{"text": "a", "hash": 123456789012345678901234567890, "x": NaN, "y": 1e999}'
    )
    assert row == {"text": "a", "hash": 123456789012345678901234567890, "x": None, "y": None}


def test_pretty_printed_objects_in_jsonl_name_the_flag_that_reads_them(job_fixture):
    content = "\n".join(json.dumps(row, indent=2) for row in ROWS)
    with pytest.raises(UsageError, match=r"span several lines.*--input-format json"):
        job_fixture.rows("rows.jsonl", content)
    assert job_fixture.rows("rows.jsonl", content, format="json") == ROWS


def test_a_legacy_encoding_is_read_once_it_is_named(job_fixture):
    assert job_fixture.rows("rows.jsonl", '{"text": "café €"}'.encode("cp1252"), encoding="cp1252") == [
        {"text": "café €"}
    ]
    with pytest.raises(UsageError, match="--encoding gzip is unknown"):
        job_fixture.rows("rows.jsonl", CLEAN, encoding="gzip")


def test_an_array_gives_each_row_its_line(job_fixture):
    records = job_fixture.records("rows.json", '[\n {"text":\n "a"},\n 5,\n {"text": "b"},\n]')
    assert [(record.line, bool(record.error)) for record in records] == [(2, False), (4, True), (5, False)]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('[{"text": "a"},\n{"text": "b"}', "line 2: the array has no end"),
        ('[{"text": "a"}\n{"text": "b"}]', "line 2: not valid JSON: a comma is missing"),
        ('[{"text": "a"},\n\n{"text": b}]', "line 3: not valid JSON: expecting value"),
        ('```json\n[{"text": "a"}]\n```', 'line 1: not valid JSON: expecting value at "```json"$'),
    ],
)
def test_a_broken_array_is_refused_at_its_line(job_fixture, content, cause):
    with pytest.raises(UsageError, match=cause):
        job_fixture.records("rows.json", content, format="json")


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=60)
@given(st.lists(VALUES, min_size=1, max_size=4), st.integers(1, 40), st.sampled_from([None, 1]))
def test_an_array_reads_the_same_wherever_its_chunks_are_cut(job_fixture, monkeypatch, values, chunk, indent):
    monkeypatch.setattr(json_stream, "_CHUNK_CHARACTERS", chunk)
    rows = [{"text": "a", "value": value} for value in values]
    assert job_fixture.rows("rows.json", json.dumps(rows, indent=indent)) == rows


@pytest.mark.parametrize("codec", ["gzip", "zstd"])
def test_a_packed_file_that_is_cut_off_is_refused(job_fixture, codec):
    with pytest.raises(UsageError, match=f"{codec} data is damaged or cut off"):
        job_fixture.rows("rows.jsonl", packed(jsonl({"text": str(n)} for n in range(500)).encode(), codec)[:-20])
