import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ovbatch_core.domain.rows import GOLD, GROUP
from ovbatch_core.errors import UsageError
from tests.support.job_fixture import vector_of

ROWS = [
    {"meta": {"key": "007", "title": "Lamp", "tags": ["home", "light"]}, "doc": {"body": "It glows."}},
    {"meta": {"key": "008", "title": None, "tags": ["work"]}, "doc": {"body": "It stands."}},
]


def as_parquet(table):
    pq.write_table(table, stream := io.BytesIO())
    return stream.getvalue()


def as_json_texts(rows):
    return {name: [json.dumps(row[name]) for row in rows] for name in rows[0]}


def as_csv(rows):
    columns = as_json_texts(rows)
    csv.writer(stream := io.StringIO()).writerows([columns, *zip(*columns.values(), strict=True)])
    return stream.getvalue()


def as_json_type(rows):
    return as_parquet(pa.table({name: pa.array(texts, pa.json_()) for name, texts in as_json_texts(rows).items()}))


FILES = {
    "a.jsonl": ROWS,
    "a.csv": as_csv(ROWS),
    "structs.parquet": as_parquet(pa.Table.from_pylist(ROWS)),
    "json.parquet": as_json_type(ROWS),
}


@pytest.mark.parametrize("name", FILES)
def test_a_dotted_name_reaches_into_a_column_which_is_carried_whole(job_fixture, name):
    reading = {"text_column": "doc.body", "id_column": "Meta.Key"}
    results = job_fixture.results(job_fixture.run(job_fixture.save(name, FILES[name]), reading=reading))
    for result, row in zip(results, ROWS, strict=True):
        assert result["custom_id"] == row["meta"]["key"]
        assert result["embedding"] == pytest.approx(vector_of(row["doc"]["body"]))
        assert list(result)[-3:] == ["error_message", "meta", "doc"]
        assert result["doc"] in (row["doc"], json.dumps(row["doc"]))


@pytest.mark.parametrize("name", FILES)
def test_a_template_takes_nested_values_and_entries_of_lists(job_fixture, name):
    rows = job_fixture.rows(name, FILES[name], template="{meta.title} ({meta.tags.0}): {doc.body} {meta.title}")
    assert [row["prompt"] for row in rows] == ["Lamp (home): It glows. Lamp", " (work): It stands. "]
    assert list(rows[0]) == ["meta", "doc", "prompt"]


def test_choices_a_gold_and_a_group_can_be_nested(job_fixture):
    choices, about = {"text": ["Ice", "Fire"], "label": ["A", "B"]}, {"answer": "B", "topic": "heat"}
    rows = [{"context": "Hot?", "choices": choices, "about": each} for each in (about, {}, None)]
    flags = {"choices_column": "choices.text", "gold_column": "about.answer", "group_by": "about.topic"}
    graded, *ungraded = job_fixture.rows("a.jsonl", rows, **flags)
    assert graded == rows[0] | {"choices": ["Ice", "Fire"], "input_choices": choices, GOLD: "B", GROUP: "heat"}
    assert [(row[GOLD], row[GROUP]) for row in ungraded] == [(None, None)] * 2


def test_a_query_and_its_documents_can_be_nested(job_fixture):
    row = {"search": {"words": "lamp", "hits": ["a", "b"]}}
    rows = job_fixture.rows("a.jsonl", [row], query_column="search.words", document_column="search.hits")
    assert rows == [row | {"query": "lamp", "documents": ["a", "b"]}]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", [{"a": {"b": {"c": "inner"}}, "a.b.c": "wins"}]),
        ("a.jsonl", [{"a": {"b": {"c": "inner"}}, "A.B.C": "wins"}]),
        ("a.jsonl", [{"a": {"b": {"c": "inner"}}, "a.b": {"c": "wins"}}]),
        ("a.jsonl", [{"a": {"b": {"c": "inner"}, "b.c": "wins"}}]),
        ("a.csv", "a\na.b.c\nwins\n"),
    ],
)
def test_a_name_that_has_the_dot_itself_wins(job_fixture, name, content):
    assert [row["text"] for row in job_fixture.rows(name, content, text_column="a.b.c")] == ["wins"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            {"text_column": "doc.bodyy"},
            '"doc.bodyy", but "doc" has "body"; did you mean "doc.body"',
        ),
        ({"template": "{doc.body}{meta.name}"}, '"meta.name", but "meta" has "key", "title", "tags"'),
        ({"text_column": "meta.tags.2"}, '"meta.tags" is a list of 2, whose entries are numbered from 0'),
        ({"text_column": "doc.body.text"}, '"doc.body" is no object'),
        ({"text_column": "doc.body", "gold_column": "meta.gold"}, '--gold-column names the column "meta.gold"'),
        ({"text_column": "page.body"}, 'names the column "page.body", but the columns are "meta", "doc"'),
    ],
)
def test_a_name_that_no_row_has_refuses_the_file(job_fixture, flags, message):
    with pytest.raises(UsageError, match=f"line 1: .*{message}"):
        job_fixture.rows("a.jsonl", [*ROWS, {"meta": None, "doc": None}], **flags)


def test_a_row_that_lacks_the_value_costs_only_itself(job_fixture):
    docs = ['{"body": "a"}', '{"title": "b"}', None, '{"body": "d"}']
    table = pa.table({"key": [1, 2, 3, 4], "doc": pa.array(docs, pa.json_())})
    path = job_fixture.save("a.parquet", as_parquet(table))
    job = job_fixture.run(path, reading={"text_column": "doc.body", "id_column": "key"})
    written = pq.read_table(job_fixture.export(job, "out.parquet"))
    assert written["error_code"].to_pylist() == [None, "invalid_row", "empty_input", None]
    assert (
        written["error_message"][1].as_py()
        == 'line 2: --text-column names the column "doc.body", but "doc" has "title"'
    )
    assert written["doc"] == table["doc"]
