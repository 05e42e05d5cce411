import json
import sqlite3
from contextlib import closing
from datetime import date, datetime, timezone
from decimal import Decimal

import numpy as np
import psycopg
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ovbatch_core.errors import OvbatchError, UsageError
from ovbatch_core.writers.sql.upsert import TableOutput
from tests.core.readers.test_parquet import typed_table
from tests.support.job_fixture import answer_in_pieces, vector_of


def query(url, statement):
    is_file = url.startswith("sqlite")
    connection = sqlite3.connect(url.removeprefix("sqlite:///")) if is_file else psycopg.connect(url)
    with closing(connection), connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


def numbers(cell):
    return (np.frombuffer(cell, "<f4") if isinstance(cell, bytes) else np.float32(json.loads(cell))).tolist()


def test_rows_are_upserted_on_their_id_and_other_columns_stay(job_fixture, url):
    first = job_fixture.run([{"id": "007", "text": "a", "year": 1999}, {"id": "b", "text": "b", "year": 2000}])
    job_fixture.export(first, TableOutput("docs", url))
    query(url, "ALTER TABLE docs ADD COLUMN mine integer DEFAULT 5")
    second = job_fixture.run([{"id": "b", "text": "edited", "year": 2001, "new": "x"}, {"id": "c", "text": ""}])
    job_fixture.export(second, TableOutput("docs", url))
    rows = query(url, 'SELECT custom_id, year, mine, "new", error_code, embedding FROM docs ORDER BY 1')
    assert [(*row[:-1], row[-1] and numbers(row[-1])) for row in rows] == [
        ("007", 1999, 5, None, None, vector_of("a").tolist()),
        ("b", 2001, 5, "x", None, vector_of("edited").tolist()),
        ("c", None, 5, None, "empty_input", None),
    ]


def test_loading_twice_adds_nothing_and_a_shared_id_is_reported(job_fixture, url, caplog):
    job = job_fixture.run([{"text": "no id"}, {"id": 1, "text": ""}, {"id": 1, "text": "a"}, {"id": 1, "text": "b"}])
    for _ in range(2):
        job_fixture.export(job, TableOutput("docs", url))
    assert query(url, 'SELECT custom_id, "row" FROM docs ORDER BY 2') == [(f"{job.id}/0", 0), ("1", 2)]
    assert "2 rows are left out" in caplog.text


def test_a_later_load_with_only_nulls_in_a_column_fits_the_table(job_fixture, url):
    for year in (1999, None):
        job_fixture.export(job_fixture.run([{"id": str(year), "text": "a", "year": year}]), TableOutput("docs", url))
    assert query(url, "SELECT year FROM docs ORDER BY custom_id") == [(1999,), (None,)]


def test_names_and_values_stay_text(job_fixture, url):
    name, text = 'a"; DROP TABLE docs; %s ?', "it's\t\\N\n\\."
    job_fixture.export(job_fixture.run([{"id": text, "prompt": text, name: text}]), TableOutput(name, url))
    quoted = '"a""; DROP TABLE docs; %s ?"'
    assert query(url, f"SELECT custom_id, completion, {quoted} FROM {quoted}") == [(text, text, text)]


def test_a_column_is_found_again_under_the_name_that_the_database_gave_it(job_fixture, url):
    """Postgres cuts a name at 63 bytes, here inside a letter, and SQLite ignores its case."""
    question = "How satisfied are you with the service that you got in our café today?"
    again = question.upper().replace("É", "é") if url.startswith("sqlite") else question
    for name, value in ((question, "very"), (again, "not at all")):
        job_fixture.export(job_fixture.run([{"id": "a", "text": "a", name: value}]), TableOutput("survey", url))
    assert query(url, f'SELECT "{question}" FROM survey') == [("not at all",)]


def test_a_tensor_is_loaded_as_json(job_fixture, url):
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(4).reshape(1, 2, 2))
    pq.write_table(pa.table({"text": ["a"], "pixels": tensors}), path := job_fixture.folder / "rows.parquet")
    job_fixture.export(job_fixture.run(path), TableOutput("images", url))
    assert query(url, "SELECT pixels FROM images") == [("[0,1,2,3]",)]


def test_each_piece_is_a_row_and_an_edited_text_loses_its_old_pieces(job_fixture, url):
    for rows in ([{"id": "a", "text": "x y z"}, {"id": "b", "text": ""}], [{"id": "a", "text": "one two"}]):
        job_fixture.export(job_fixture.run(rows, answer_in_pieces, options={"chunk": 8}), TableOutput("pieces", url))
    rows = query(url, "SELECT custom_id, chunk, chunk_start, chunk_end, embedding FROM pieces ORDER BY 1, 2")
    assert [(*row[:-1], row[-1] and numbers(row[-1])) for row in rows] == [
        ("a", 0, 0, 3, vector_of("one").tolist()),
        ("a", 1, 4, 7, vector_of("two").tolist()),
        ("b", 0, None, None, None),
    ]


def test_a_schema_can_be_chosen_in_the_url(job_fixture, postgres_url):
    query(postgres_url, "CREATE SCHEMA search")
    job_fixture.export(
        job_fixture.run([{"prompt": "a"}]), TableOutput("texts", f"{postgres_url}?options=-c%20search_path%3Dsearch")
    )
    assert query(postgres_url, "SELECT completion FROM search.texts") == [("a",)]


def test_a_table_that_is_not_for_results_is_left_as_it_is(job_fixture, url):
    query(url, "CREATE TABLE jobs (id text)")
    with pytest.raises(UsageError, match="has no column custom_id"):
        TableOutput("jobs", url)
    query(url, "CREATE TABLE loose (custom_id text)")
    with pytest.raises(OvbatchError, match="give the table a unique index on custom_id"):
        job_fixture.export(job_fixture.run([{"text": "a"}]), TableOutput("loose", url))
    query(url, "INSERT INTO loose VALUES ('still one column')")
    assert query(url, "SELECT * FROM loose") == [("still one column",)]


def test_every_type_of_a_parquet_input_is_loaded(job_fixture, url):
    pq.write_table(typed_table(2), path := job_fixture.folder / "in.parquet")
    job_fixture.export(job_fixture.run(path, reading={"text_column": "body"}), TableOutput("docs", url))
    first, second = query(url, 'SELECT small, raw, price, day, seen, pairs FROM docs ORDER BY "row"')
    assert (first[:2], second) == ((7, b"\xff\0"), (None,) * 6)
    if url.startswith("postgres"):
        assert first[2:] == (Decimal("1.50"), date(2024, 2, 29), datetime(1970, 1, 1, tzinfo=timezone.utc), {"k": 1})


@pytest.mark.parametrize("failing", [[], [{"text": ""}]])
def test_pgvector_finds_the_nearest_row(job_fixture, postgres_url, failing):
    if not query(postgres_url, "SELECT 1 FROM pg_available_extensions WHERE name = 'vector'"):
        pytest.skip("needs conda-forge's pgvector")
    job = job_fixture.run([{"id": text, "text": text} for text in "abc"] + failing)
    job_fixture.export(job, TableOutput("public.docs", postgres_url))
    kind = "SELECT format_type(atttypid, atttypmod) FROM pg_attribute WHERE attrelid = 'docs'::regclass AND attnum = 3"
    assert query(postgres_url, kind) == [("vector(4)",)]
    nearest = f"SELECT custom_id FROM docs ORDER BY embedding <-> '{vector_of('b').tolist()}' LIMIT 1"
    assert query(postgres_url, nearest) == [("b",)]


@pytest.mark.parametrize("kind", ["vector(4)", "halfvec(4)", "real[]", "double precision[]", "jsonb", "text"])
def test_vectors_reach_their_rows_in_a_column_of_any_type(job_fixture, postgres_url, kind, monkeypatch):
    monkeypatch.setattr("ovbatch_core.writers.sql.upsert._BATCH_ROWS", 2)
    query(postgres_url, f"CREATE EXTENSION vector; CREATE TABLE docs (custom_id text UNIQUE, embedding {kind})")
    job = job_fixture.run([{"id": text, "text": text} for text in ["a", "", "b", "c", "d"]])
    job_fixture.export(job, TableOutput("docs", postgres_url))
    cells = dict(query(postgres_url, "SELECT custom_id, translate(embedding::text, '{}', '[]') FROM docs"))
    assert cells.pop("") is None
    expected = {text: vector_of(text).astype("f2" if "half" in kind else "f4").tolist() for text in "abcd"}
    assert {text: numbers(cell) for text, cell in cells.items()} == expected


def test_without_pgvector_a_vector_is_an_array(job_fixture, postgres_url):
    query(postgres_url, "CREATE ROLE guest LOGIN; GRANT CREATE ON SCHEMA public TO guest")
    job_fixture.export(
        job_fixture.run([{"text": "a"}]), TableOutput("docs", postgres_url.replace("postgres@", "guest@"))
    )
    ((kind, vector),) = query(postgres_url, "SELECT pg_typeof(embedding)::text, embedding FROM docs")
    assert (kind, np.float32(vector).tolist()) == ("real[]", vector_of("a").tolist())


def test_postgres_gets_a_replacement_for_nul_and_says_so(job_fixture, postgres_url, caplog):
    job_fixture.export(
        job_fixture.run([{"prompt": "a\0b", "tags": ["\0", "\\u0000"]}]), TableOutput("docs", postgres_url)
    )
    assert query(postgres_url, "SELECT completion, tags FROM docs") == [("a\ufffdb", ["\ufffd", "\\u0000"])]
    assert "cannot hold NUL" in caplog.text


def test_the_command_loads_into_its_own_database_by_default(job_fixture, cli):
    job = job_fixture.run([{"id": "a", "prompt": "hello"}])
    assert "Loaded 1 rows" in cli("results", job.id, "--to-table", "answers").stderr
    assert query(f"sqlite:///{cli.folder}/home/ovbatch.db", "SELECT completion FROM answers") == [("hello",)]


def test_a_refusal_shows_no_password(postgres_url):
    with pytest.raises(OvbatchError, match="does not exist") as refusal:
        TableOutput("docs", postgres_url.replace("postgres@", "postgres:hunter2@") + "_missing")
    assert "hunter2" not in str(refusal.value)
