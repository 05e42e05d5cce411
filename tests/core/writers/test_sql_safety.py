"""A load never harms the user's table."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from ovbatch_core.errors import OvbatchError, UsageError
from ovbatch_core.writers.sql.upsert import TableOutput
from tests.core.writers.test_sql import numbers, query
from tests.support import made_up_results
from tests.support.job_fixture import answer, answer_in_pieces, vector_of

FAILS = ""


class Docs:
    """The table `docs`, loaded with or without --chunk. A text of one word gives the same vector in both."""

    def __init__(self, job_fixture, url, in_chunks, monkeypatch):
        self.job_fixture, self.url, self.in_chunks, self.monkeypatch = job_fixture, url, in_chunks, monkeypatch
        self.vector_type = "blob" if url.startswith("sqlite") else "real[]"

    def __call__(self, statement):
        return query(self.url, statement)

    def create(self, columns):
        chunk, key = ("chunk integer DEFAULT 0,", "custom_id, chunk") if self.in_chunks else ("", "custom_id")
        self(f"CREATE TABLE docs (custom_id text, {chunk} {columns}, UNIQUE ({key}))")

    def job(self, rows, fingerprint="first", width=4, model="model"):
        def embed(row):
            result = (answer_in_pieces if self.in_chunks else answer)(row)
            vectors = [np.frombuffer(vector, "<f4")[:width] for vector in result.vectors]
            sign = 1 if fingerprint == "first" else -1
            return replace(result, vectors=tuple((sign * vector).tobytes() for vector in vectors))

        self.monkeypatch.setattr(made_up_results, "FINGERPRINT", fingerprint)
        rows = [{"id": key, "text": text} for key, text in rows.items()] if isinstance(rows, dict) else rows
        return self.job_fixture.run(rows, embed, model=model, options={"chunk": 8} if self.in_chunks else {})

    def load(self, rows, mix_models=False, kept_columns=(), **model):
        output = TableOutput("docs", self.url, mix_models=mix_models, kept_columns=kept_columns)
        self.job_fixture.export(self.job(rows, **model), output)

    def refuses(self, words, rows, error=UsageError, **choices):
        before = self("SELECT * FROM docs ORDER BY custom_id")
        with pytest.raises(error, match=words):
            self.load(rows, **choices)
        assert self("SELECT * FROM docs ORDER BY custom_id") == before

    def vectors(self):
        rows = self("SELECT custom_id, embedding FROM docs")
        return {key: cell if cell is None or isinstance(cell, list) else numbers(cell) for key, cell in rows}


@pytest.fixture(params=["whole", "chunks"])
def docs(request, job_fixture, url, monkeypatch):
    return Docs(job_fixture, url, request.param == "chunks", monkeypatch)


@pytest.fixture
def pieces(job_fixture, url, monkeypatch):
    return Docs(job_fixture, url, True, monkeypatch)


def test_the_users_columns_keep_their_values_also_where_they_take_no_null(docs, caplog):
    docs.create("owner text NOT NULL, stars integer DEFAULT 0")
    docs("INSERT INTO docs (custom_id, owner, stars) VALUES ('a', 'ann', 5), ('b', 'bo', 3)")
    for text in ("one", "two"):
        docs.load({"a": text, "b": FAILS, "new": FAILS})
    rows = docs("SELECT custom_id, owner, stars, error_code FROM docs ORDER BY 1")
    assert rows == [("a", "ann", 5, None), ("b", "bo", 3, "empty_input")]
    assert docs.vectors() == {"a": vector_of("two").tolist(), "b": None}
    assert "1 rows failed in the job, and are left out" in caplog.text
    docs.refuses("owner", {"a": "three", "new": "four"}, OvbatchError)


def test_a_carried_column_changes_only_where_the_input_gives_a_value(docs, caplog):
    caplog.set_level("INFO")
    docs.create("tag text NOT NULL DEFAULT 'none'")
    docs("INSERT INTO docs (custom_id, tag) VALUES ('a', 'mine'), ('b', 'mine')")
    rows = [{"id": "a", "text": "x", "tag": "given"}, {"id": "b", "text": "x"}, {"id": "c", "text": "x"}]
    docs.load(rows, kept_columns=["tag"])
    assert docs("SELECT tag FROM docs ORDER BY custom_id") == [("mine",), ("mine",), ("none",)]
    docs.load([*rows, {"id": "d", "text": "x"}])
    assert docs("SELECT tag FROM docs ORDER BY custom_id") == [("given",), ("mine",), ("none",), ("none",)]
    assert "changed the values of 'tag' (1 rows)" in caplog.text
    docs.refuses("not 'tags'", rows, kept_columns=["tags"])


@pytest.mark.parametrize("name", ["row", "error_message"])
def test_a_column_of_the_users_with_a_results_name_is_refused(docs, name):
    docs.create(f'"{name}" text')
    docs(f"""INSERT INTO docs (custom_id, "{name}") VALUES ('a', 'mine')""")
    docs.refuses(f"values of its own in the column {name}", {"a": "x"})


def test_so_is_one_that_the_user_added_between_loads(job_fixture, url):
    job_fixture.export(job_fixture.run([{"id": "a", "text": "x"}]), TableOutput("docs", url))
    query(url, "ALTER TABLE docs ADD COLUMN completion text DEFAULT 'mine'")
    with pytest.raises(UsageError, match="in the column completion"):
        job_fixture.export(job_fixture.run([{"id": "a", "prompt": "x"}]), TableOutput("docs", url))


def test_two_such_columns_are_the_users_too(job_fixture, url):
    job_fixture.export(job_fixture.run([{"id": "a", "text": "x"}]), TableOutput("docs", url))
    query(url, "ALTER TABLE docs ADD COLUMN best integer DEFAULT 1")
    query(url, "ALTER TABLE docs ADD COLUMN choice_logprobs text")
    scored = job_fixture.run([{"id": "a", "context": "x", "choices": ["y", "z"]}])
    with pytest.raises(UsageError, match="in the column best"):
        job_fixture.export(scored, TableOutput("docs", url))


def test_only_the_chunks_that_a_text_has_lost_take_their_dependants_along(pieces):
    pieces.load({"a": "x y z", "b": "x y"})
    key = "FOREIGN KEY (custom_id, chunk) REFERENCES docs (custom_id, chunk) ON DELETE CASCADE"
    pieces(f"CREATE TABLE notes (custom_id text, chunk bigint, {key})")
    pieces("INSERT INTO notes SELECT custom_id, chunk FROM docs")
    pieces.load({"a": "u v", "b": FAILS})
    for table in ("docs", "notes"):
        assert pieces(f"SELECT custom_id, chunk FROM {table} ORDER BY 1, 2") == [("a", 0), ("a", 1), ("b", 0), ("b", 1)]


def test_a_failed_row_leaves_the_earlier_one_and_is_counted(docs, caplog):
    docs.load([{"id": "a", "text": "x", "year": 1}, {"id": "b", "text": FAILS}])
    before = docs("SELECT * FROM docs WHERE custom_id = 'a'")
    docs.load([{"id": "b", "text": "y"}, {"id": "a", "text": FAILS, "year": 2}])
    assert docs("SELECT * FROM docs WHERE custom_id = 'a'") == before
    assert docs.vectors() == {"a": vector_of("x").tolist(), "b": vector_of("y").tolist()}
    assert docs("SELECT error_code FROM docs") == [(None,), (None,)]
    assert "1 rows failed in the job, and keep their earlier values" in caplog.text


def test_a_failed_row_is_left_out_of_a_table_that_needs_a_vector(docs):
    docs.create(f"embedding {docs.vector_type} NOT NULL")
    docs.load({"a": "x", "b": FAILS})
    assert list(docs.vectors()) == ["a"]


@pytest.mark.parametrize("other", [{"fingerprint": "second"}, {"width": 2}], ids=["model", "dimensions"])
def test_another_models_vectors_replace_all_or_none(docs, other):
    docs.load({"a": "x", "b": "y z" if docs.in_chunks else "y", "c": FAILS})
    for rows in ({"a": "x"}, {"new": "x"}, {"a": "x", "b": FAILS}):
        docs.refuses(r"of model \(fingerprint first, 4 dimensions\).*--mix-models", rows, **other)
    docs.load({"a": "x", "b": "y"}, **other)
    expected = {key: vector_of(text)[:2] if "width" in other else -vector_of(text) for key, text in ("ax", "by")}
    assert docs.vectors() == {key: vector.tolist() for key, vector in expected.items()} | {"c": None}
    docs.refuses("would keep 1 embedding of", {"a": "x"})


def test_a_flag_allows_a_mixture_and_another_name_is_none(docs):
    docs.load({"a": "x"})
    docs.load([{"id": "b", "text": "x", "ovbatch_model": "stale"}], model="renamed")
    docs.load({"c": "x"}, fingerprint="second", mix_models=True)
    records = docs("SELECT ovbatch_model FROM docs ORDER BY custom_id")
    assert records == [("first/4 model",), ("first/4 renamed",), ("second/4 model",)]


def test_of_two_models_that_load_at_once_one_is_refused(docs):
    jobs = [docs.job({f"{name}{n}": "x" for n in range(300)}, fingerprint=name) for name in ("first", "second")]
    with ThreadPoolExecutor() as pool:
        docs.load({"a": FAILS})
        loads = [pool.submit(docs.job_fixture.export, job, TableOutput("docs", docs.url)) for job in jobs]
    assert {type(load.exception()) for load in loads} == {UsageError, type(None)}
    assert docs("SELECT COUNT(embedding), COUNT(DISTINCT ovbatch_model) FROM docs") == [(300, 1)]


def test_a_table_with_no_record_takes_the_same_model_and_no_other_that_shows(docs, caplog):
    docs.load({key: key for key in "abcd"})
    docs("ALTER TABLE docs DROP COLUMN ovbatch_model")  # as version 1.0 left it
    docs.refuses("4 embeddings of 4 dimensions", {"new": "x"}, width=2)
    docs.refuses("gave the job's rows other vectors", {key: key for key in "abc"}, fingerprint="second")
    docs.load({"a": "a", "b": "b", "c": "edited", "new": "x"})
    assert "1 vectors in the table have no record" in caplog.text
    docs.refuses("stood beside those of model", dict.fromkeys(["a", "b", "c", "new"], "x"), fingerprint="second")
    docs.load({"d": "edited"})
    assert docs("SELECT DISTINCT ovbatch_model FROM docs") == [("first/4 model",)]


def test_pgvector_keeps_its_index_when_all_vectors_get_another_width(job_fixture, postgres_url, monkeypatch):
    if not query(postgres_url, "SELECT 1 FROM pg_available_extensions WHERE name = 'vector'"):
        pytest.skip("needs conda-forge's pgvector")
    docs = Docs(job_fixture, postgres_url, False, monkeypatch)
    docs.load({"a": "x", "b": "y"})
    docs("CREATE INDEX near ON docs USING hnsw (embedding vector_l2_ops)")
    docs.refuses("expected 4 dimensions, not 2", {"a": "x"}, OvbatchError, width=2, mix_models=True)
    docs.load({"a": "x", "b": "y"}, width=2)
    nearest = f"SELECT custom_id FROM docs ORDER BY embedding <-> '{vector_of('y')[:2].tolist()}' LIMIT 1"
    assert (docs(nearest), docs("SELECT to_regclass('near')::text")) == ([("b",)], [("near",)])
