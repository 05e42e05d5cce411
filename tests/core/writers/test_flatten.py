import csv
import json
from typing import Literal

import pyarrow as pa
import pyarrow.parquet as pq
import pydantic
import pytest

from ovbatch_core.domain.results import Result
from ovbatch_core.errors import UsageError
from ovbatch_core.writers.sql.dialects import open_target
from ovbatch_core.writers.sql.upsert import TableOutput
from tests.support.job_fixture import answer

pytestmark = pytest.mark.usefixtures("small_windows")

ANY_OBJECT = {"type": "json_object"}


class Address(pydantic.BaseModel):
    city: str
    floor: int | None


class Person(pydantic.BaseModel):
    name: str
    height: float
    age: int | None = None
    home: Address | None = None
    tags: list[Literal["a", "b"]] = []
    member: bool = False


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def with_properties(**properties):
    return schema_format({"type": "object", "properties": properties})


def run(job_fixture, rows, response_format=None, answer=answer):
    """A row's prompt is its answer."""
    defaults = {"response_format": response_format} if response_format else {}
    rows = [row | {"prompt": json.dumps(row["prompt"])} if row.get("prompt") else row for row in rows]
    return job_fixture.run(rows, answer, options={"flatten": True, "defaults": defaults})


def table_of(job_fixture, job):
    return pq.read_table(job_fixture.export(job, "out.parquet"))


def test_columns_have_the_types_of_a_pydantic_schema_though_every_row_failed(job_fixture):
    def fail(row):
        return Result(row=row.number, error_code="incomplete_json", error_message="cut")

    job = run(job_fixture, [{"prompt": "x"}], schema_format(Person.model_json_schema()), fail)
    table = table_of(job_fixture, job).select(list(Person.model_fields))
    home = pa.struct({"city": pa.string(), "floor": pa.int64()})
    assert table.schema.types == [pa.string(), pa.float64(), pa.int64(), home, pa.list_(pa.string()), pa.bool_()]
    assert table.to_pylist() == [dict.fromkeys(Person.model_fields)]


def test_every_output_has_the_columns(job_fixture, url):
    people = [
        {"name": "=Ann", "height": 2, "age": 30, "home": {"city": "Oslo", "floor": None}, "tags": [], "member": True},
        {"name": "Bo", "height": 1.5},
    ]
    rows = [{"prompt": people[0]}, {"prompt": ""}, {"prompt": ""}, {"prompt": people[1]}]
    job = run(job_fixture, rows, schema_format(Person.model_json_schema()))
    nulls = dict.fromkeys(Person.model_fields)
    for records in (job_fixture.results(job), table_of(job_fixture, job).to_pylist()):
        assert [{name: each[name] for name in nulls} for each in records] == [
            people[0],
            nulls,
            nulls,
            nulls | people[1],
        ]
    with job_fixture.export(job, "out.csv").open(newline="") as file:
        first = next(csv.DictReader(file))
    assert (first["name"], first["age"], json.loads(first["home"])) == ("'=Ann", "30", people[0]["home"])
    job_fixture.export(job, TableOutput("people", url))
    with open_target(url) as target:
        loaded = target.query('SELECT name, height, age + 1 FROM people ORDER BY "row"')
    assert loaded == [("=Ann", 2, 31), (None, None, None), (None, None, None), ("Bo", 1.5, None)]


def test_no_column_replaces_another(job_fixture, url):
    declared = {"row": 1, "parsed_row": 2, "city": 3, "City": 4, "embedding": 5, "": 6, "error_code": 7}
    made_up = {"source": 8, "input_city": 9, "mood": 10}
    rows = [{"prompt": declared | made_up, "city": 11, "source": 12}]
    job = run(job_fixture, rows, with_properties(**{name: {"type": "integer"} for name in declared}))
    names = [
        "parsed_parsed_row",
        "parsed_row",
        "city",
        "parsed_City",
        "parsed_embedding",
        "parsed_",
        "parsed_error_code",
    ]
    names += ["parsed_source", "parsed_input_city", "mood", "input_city", "source"]
    for (record,) in (job_fixture.results(job), table_of(job_fixture, job).to_pylist()):
        assert [record[name] for name in ("row", *names)] == list(range(13))
        assert record["error_code"] is None
    job_fixture.export(job, TableOutput("clashes", url))
    with open_target(url) as target:
        columns = ", ".join(f'"{name}"' for name in names)
        assert target.query(f"SELECT {columns} FROM clashes") == [tuple(range(1, 13))]


def test_a_typed_input_column_keeps_its_values_beside_a_property_of_its_name(job_fixture):
    day = pa.array([1], pa.date32())
    pq.write_table(pa.table({"prompt": ['{"day": "Monday"}'], "day": day}), path := job_fixture.folder / "in.parquet")
    options = {"flatten": True, "defaults": {"response_format": with_properties(day={"type": "string"})}}
    table = table_of(job_fixture, job_fixture.run(path, options=options))
    assert (table["day"].to_pylist(), table["input_day"].combine_chunks()) == (["Monday"], day)


def test_rows_bring_their_own_schemas_or_none(job_fixture):
    rows = [
        {"prompt": {"a": 1}, "response_format": with_properties(a={"type": "number"}, unset={"enum": [None, 3]})},
        {"prompt": {"a": "not asked for as JSON"}},
        {"prompt": [1, 2], "response_format": schema_format({"type": "array"})},
        {"prompt": {"mixed": 1}, "response_format": ANY_OBJECT},
        {"prompt": {"mixed": "one"}, "response_format": ANY_OBJECT},
    ]
    job = run(job_fixture, rows)
    table = table_of(job_fixture, job).select(["a", "unset", "mixed"])
    assert table.schema.types == [pa.float64(), pa.int64(), pa.string()]
    assert table.to_pydict() == {"a": [1, *[None] * 4], "unset": [None] * 5, "mixed": [*[None] * 3, "1", "one"]}
    records = job_fixture.results(job)
    assert [record["mixed"] for record in records] == [None, None, None, 1, "one"]
    assert records[2]["parsed"] == [1, 2]


def test_openai_lines_get_the_columns_beside_their_response(job_fixture):
    bodies = [{"prompt": text, "response_format": ANY_OBJECT} for text in ('{"id": 7, "n": 1}', '{"id": 8, "n')]
    lines = [{"custom_id": str(n), "method": "POST", "url": "/v1/completions", "body": b} for n, b in enumerate(bodies)]
    job = run(job_fixture, lines)
    for records in (job_fixture.results(job), table_of(job_fixture, job).to_pylist()):
        assert [(record["parsed_id"], record["n"]) for record in records] == [(7, 1), (None, None)]
    assert job_fixture.results(job)[0]["id"].startswith("batch_req_")


def test_keys_without_end_stay_in_parsed(job_fixture, caplog):
    keys = {f"key{number}": number for number in range(300)}
    (record,) = job_fixture.results(run(job_fixture, [{"prompt": keys}], ANY_OBJECT))
    assert (record["key255"], "key256" in record, record["parsed"]) == (255, False, keys)
    assert "only the first 256" in caplog.text


def test_a_job_with_no_json_answers_is_refused(job_fixture):
    with pytest.raises(UsageError, match="--flatten needs JSON answers"):
        run(job_fixture, [{"prompt": "x"}])
