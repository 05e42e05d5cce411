import csv
import json

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ovbatch_core.errors import OvbatchError, UsageError
from ovbatch_core.writers.destination import Output
from tests.support.job_fixture import WIDTH, answer_in_pieces, vector_of

pytestmark = pytest.mark.usefixtures("small_windows")

VECTOR = pa.list_(pa.float32(), WIDTH)


def parquet_of(job_fixture, job):
    return pq.read_table(job_fixture.export(job, "out.parquet"))


def csv_of(job_fixture, job):
    with job_fixture.export(job, "out.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(("texts", "kind"), [(["b", "a"], VECTOR), (["b", "", "a", "c"], pa.list_(pa.float32()))])
def test_pandas_polars_and_duckdb_read_the_parquet_also_with_a_failed_row_in_it(job_fixture, texts, kind):
    job = job_fixture.run([{"id": number, "text": text} for number, text in enumerate(texts)])
    path = job_fixture.export(job, "out.parquet")
    expected = [vector_of(text).tolist() if text else None for text in texts]
    assert pq.read_schema(path).field("embedding").type == kind
    assert [None if vector is None else vector.tolist() for vector in pd.read_parquet(path).embedding] == expected
    assert pl.read_parquet(path)["embedding"].to_list() == expected
    assert [vector and list(vector) for (vector,) in duckdb.read_parquet(str(path))["embedding"].fetchall()] == expected
    assert pq.read_schema(path).metadata == {
        b"ovbatch.job": job.id.encode(),
        b"ovbatch.model": b"model",
        b"ovbatch.fingerprint": b"made-up",
        b"ovbatch.precision": b"exact",
        b"ovbatch.arithmetic": b"f32",
    }


def test_a_row_of_another_kind_can_be_the_only_gap_among_embeddings(job_fixture):
    table = parquet_of(job_fixture, job_fixture.run([{"text": "a"}, {"prompt": "b"}]))
    assert table["error_code"].to_pylist() == [None, None]
    assert table["embedding"].to_pylist() == [vector_of("a").tolist(), None]
    field = table.schema.field("embedding")
    assert (field.type, field.metadata[b"ovbatch.width"]) == (pa.list_(pa.float32()), b"4")


def test_vectors_lose_no_bit_in_jsonl_or_csv(job_fixture):
    job = job_fixture.run([{"text": "a"}])
    for vector in (job_fixture.results(job)[0]["embedding"], json.loads(csv_of(job_fixture, job)[0]["embedding"])):
        assert np.array(vector, "<f4").tobytes() == vector_of("a").tobytes()


def test_a_carried_column_never_overwrites_a_result_field_nor_is_it_lost(job_fixture):
    job = job_fixture.run([{"prompt": "a", "completion": "gold", "input_completion": "older", "Row": "r"}])
    expected = {"completion": "a", "input_input_completion": "gold", "input_completion": "older", "input_Row": "r"}
    for (result,) in (job_fixture.results(job), parquet_of(job_fixture, job).to_pylist(), csv_of(job_fixture, job)):
        assert {name: result[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("early", "late", "kind", "values"),
    [
        (1, 2.5, pa.float64(), [1.0, 2.5]),
        (None, True, pa.bool_(), [None, True]),
        (1, "007", pa.string(), ["1", "007"]),
        (True, 0.5, pa.string(), ["true", "0.5"]),
        (2**53 + 1, 0.5, pa.string(), ["9007199254740993", "0.5"]),
        (1, 2**70, pa.string(), ["1", str(2**70)]),
        ({}, {}, pa.string(), ["{}", "{}"]),
        ([], [1], pa.list_(pa.int64()), [[], [1]]),
        ([0.5], [True], pa.list_(pa.string()), [["0.5"], ["true"]]),
        (
            {"a": 1},
            {"b": "x"},
            pa.struct({"a": pa.int64(), "b": pa.string()}),
            [{"a": 1, "b": None}, {"a": None, "b": "x"}],
        ),
        ([1], {"a": 1}, pa.string(), ["[1]", '{"a":1}']),
    ],
)
def test_a_column_whose_type_changes_far_down_gets_one_that_holds_every_value(job_fixture, early, late, kind, values):
    column = parquet_of(job_fixture, job_fixture.run([{"text": "a", "x": value} for value in [early] * 4 + [late]]))[
        "x"
    ]
    assert (column.type, column.to_pylist()[-2:]) == (kind, values)


def test_text_that_a_spreadsheet_would_run_stays_text_in_csv(job_fixture):
    formulas = ["=1+1", "+SUM(A1)", "-2+3", "@cmd", "\t=1", " =1", "\r=1"]
    job = job_fixture.run(
        [{"id": text, "prompt": text, "=name": -1.5, "note": "a;=1"} for text in [*formulas, "-5", "a=b"]]
    )
    results = csv_of(job_fixture, job)
    expected = [*(f"'{text}" for text in formulas), "-5", "a=b"]
    assert [result["completion"] for result in results] == [result["custom_id"] for result in results] == expected
    assert results[0]["'=name"] == "-1.5"
    assert b'"a;=1"' in (job_fixture.folder / "out.csv").read_bytes()
    assert pl.read_csv(job_fixture.folder / "out.csv")["row"].to_list() == list(range(9))


def test_a_result_is_one_line_for_any_reader(job_fixture):
    (result,) = job_fixture.results(job_fixture.run([{"prompt": "a\u2028b\x85c\n"}]))
    assert result["completion"] == "a\u2028b\x85c\n"


def test_mixed_kinds_share_one_table(job_fixture):
    table = parquet_of(
        job_fixture, job_fixture.run([{"prompt": "a"}, {"context": "b", "choices": [" long", " x"], "gold": 1}])
    )
    assert table.select(["completion", "choice_logprobs", "best", "gold"]).to_pylist() == [
        {"completion": "a", "choice_logprobs": None, "best": None, "gold": None},
        {"completion": None, "choice_logprobs": [-5.0, -2.0], "best": 1, "gold": 1},
    ]


def test_openai_rows_keep_their_shape_in_jsonl_and_are_flat_in_parquet(job_fixture):
    job = job_fixture.run([{"custom_id": "a", "url": "/v1/embeddings", "body": {"input": ["x", "y"]}, "error": "mine"}])
    (line,), (record,) = job_fixture.results(job), parquet_of(job_fixture, job).to_pylist()
    assert (line["error"], line["input_error"], line["response"]["status_code"]) == (None, "mine", 200)
    assert json.loads(record["response"]) == line["response"]["body"]
    assert record["embeddings"] == [vector_of("x").tolist(), vector_of("y").tolist()]


def schema_of(definition):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": definition}}}


def test_json_answers_come_back_parsed_and_typed_by_the_schema(job_fixture):
    properties = {
        "size": {"type": "number"},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}},
        "note": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
        "free": {},
    }
    definition = {"type": "object", "properties": properties, "$defs": {"tag": {"type": "integer"}}}
    answers = ['{"size": 3, "tags": [], "free": 1, "more": "\\ud83c"}', ""]
    job = job_fixture.run([{"prompt": text} for text in answers], options={"defaults": schema_of(definition)})
    parsed = {"size": 3, "tags": [], "free": 1, "more": "\\ud83c"}
    assert [result["parsed"] for result in job_fixture.results(job)] == [parsed, None]
    column = parquet_of(job_fixture, job)["parsed"]
    types = {"size": pa.float64(), "tags": pa.list_(pa.int64()), "note": pa.bool_(), "free": pa.int64()}
    assert column.type == pa.struct(types | {"more": pa.string()})
    assert column.to_pylist() == [parsed | {"note": None}, None]


def test_only_the_rows_that_ask_for_json_have_it_parsed(job_fixture):
    job = job_fixture.run([{"prompt": "[1]"}, {"prompt": "[2]", **schema_of({"type": "array"})}])
    assert parquet_of(job_fixture, job)["parsed"].to_pylist() == [None, [2]]


def test_pieces_have_their_spans_and_vectors_in_every_format(job_fixture):
    job = job_fixture.run([{"text": "one two"}, {"text": ""}], answer_in_pieces, options={"chunk": 8})
    path = job_fixture.export(job, "out.parquet")
    assert pq.read_schema(path).field("chunks").type.value_type.field("embedding").type == VECTOR
    for chunks, failed in (
        [result["chunks"] for result in job_fixture.results(job)],
        [json.loads(result["chunks"] or "null") for result in csv_of(job_fixture, job)],
        pd.read_parquet(path).chunks,
        pl.read_parquet(path)["chunks"].to_list(),
        [chunks for (chunks,) in duckdb.read_parquet(str(path))["chunks"].fetchall()],
    ):
        assert failed is None
        assert [(chunk["start"], chunk["end"]) for chunk in chunks] == [(0, 3), (4, 7)]
        assert np.array_equal(np.float32(chunks[1]["embedding"]), vector_of("two"))


def test_a_job_with_no_finished_row_gives_an_empty_table(job_fixture):
    job = job_fixture.submit([{"prompt": "a"}])
    assert (job_fixture.results(job), csv_of(job_fixture, job), parquet_of(job_fixture, job).num_rows) == ([], [], 0)


def test_the_output_is_never_the_input(job_fixture):
    source = job_fixture.save("rows.csv", "text\na\n")
    (job_fixture.folder / "link.csv").symlink_to(source)
    (job_fixture.folder / "twin.csv").hardlink_to(source)
    for name, input_path in [("link.csv", source), ("twin.csv", source), ("new/part.parquet", job_fixture.folder)]:
        with pytest.raises(UsageError, match="is the input"):
            Output(job_fixture.folder / name, inputs=[str(input_path)])


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.csv", "rows.parquet"])
def test_a_file_with_the_name_of_the_input_is_replaced_only_if_it_holds_results(job_fixture, name):
    with pytest.raises(UsageError, match="may be the job's input"):
        Output(job_fixture.save(name, "text\na\n")).refuse_if_input(name)
    Output(job_fixture.export(job_fixture.run([{"text": "a"}]), name)).refuse_if_input(name)


def test_a_write_that_fails_leaves_the_old_file_and_no_draft(job_fixture):
    def write(stream):
        stream.write(b"half")
        raise OSError(28, "No space left on device")

    path = job_fixture.save("out.jsonl", "old")
    with pytest.raises(OvbatchError, match=r"No space left.*results are kept"):
        Output(path).write_with(write)
    assert (path.read_text(), list(job_fixture.folder.glob(".*"))) == ("old", [])
