"""Any rows, written by another library in any format, come back once each, in order, and intact."""

import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.job_fixture import jsonl, packed, vector_of

AWKWARD = st.text(st.sampled_from(list("a07 ,;|\t\"'\n\\{[=é\u2028\x85🙂")), max_size=8)
# A letter at the end, since in a CSV file an empty cell is null and a column of digits is numbers.
TEXT = (AWKWARD | st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff"))).map("{}x".format)
ROW = st.fixed_dictionaries(
    {
        "id": TEXT | st.from_regex(r"[0-9]{1,4}", fullmatch=True),
        "text": TEXT,
        "note": st.none() | TEXT,
        "count": st.none() | st.integers(-(10**17), 10**17),
        "ratio": st.floats(allow_nan=False, allow_infinity=False),
        "flag": st.booleans(),
    }
)


def as_table(rows, delimiter):
    writer = csv.DictWriter(text := io.StringIO(), rows[0], delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()


def as_parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), stream := io.BytesIO(), row_group_size=4)
    return stream.getvalue()


SAVERS = {
    "jsonl": lambda rows: jsonl(rows).encode(),
    "json": lambda rows: json.dumps(rows, indent=1, ensure_ascii=False).encode("utf-16"),
    "csv": lambda rows: as_table(rows, ","),
    "tsv": lambda rows: as_table(rows, "\t"),
    "parquet": as_parquet,
}


@pytest.mark.usefixtures("small_windows")
@pytest.mark.parametrize("form", SAVERS)
@settings(max_examples=15)
@given(rows=st.lists(ROW, min_size=1, max_size=8), codec=st.sampled_from([None, "gzip", "zstd"]))
def test_rows_come_back_intact(job_fixture, form, rows, codec):
    content = SAVERS[form](rows)
    job = job_fixture.run(job_fixture.save(f"rows.{form}", packed(content, codec) if codec else content))
    expected = [
        {"row": number, "custom_id": row["id"], "error_code": None}
        | {name: row[name] for name in ("note", "count", "ratio", "flag")}
        for number, row in enumerate(rows)
    ]
    from_parquet = pq.read_table(job_fixture.export(job, "out.parquet")).to_pylist()
    for results in (job_fixture.results(job), from_parquet):
        assert [{name: result[name] for name in expected[0]} for result in results] == expected
    assert [result["embedding"] for result in from_parquet] == [vector_of(row["text"]).tolist() for row in rows]
    with job_fixture.export(job, "out.csv").open(newline="", encoding="utf-8") as file:
        for result, row in zip(csv.DictReader(file), rows, strict=True):
            assert result["custom_id"] in (row["id"], f"'{row['id']}")
            assert result["note"] in (row["note"] or "", f"'{row['note']}")
            assert float(result["ratio"]) == row["ratio"]


@settings(max_examples=30)
@given(st.lists(TEXT.filter(lambda text: "\n" not in text), min_size=1), st.sampled_from(["\n", "\r\n"]))
def test_lines_of_text_come_back_intact(job_fixture, texts, end):
    assert job_fixture.rows("rows.txt", end.join(texts), format="text") == [{"text": text} for text in texts]
