"""Each flag of `ovbatch run` is a keyword of the Python client, and makes the same job."""

import json
import warnings
from enum import Enum
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pydantic
import pytest

import ovbatch
from ovbatch.connections.database import DatabaseConnection
from ovbatch_api.routes.batches import BatchRequest
from ovbatch_core.protocol.sampling import Options

with warnings.catch_warnings():
    warnings.simplefilter("ignore", DeprecationWarning)  # typer imports names that click has deprecated
    import typer.main
    from typer.testing import CliRunner

    from ovbatch.commands import run
    from ovbatch.options.table import TableFlags

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
QUESTIONS = [{"name": "urgent", "instructions": "Is it urgent?"}]
# Every flag stands in one of these, with a value that is not its default.
CALLS = [
    {"text_column": "a", "id_column": "b", "system": "c", "limit": 3, "input_format": "csv", "encoding": "cp1252"},
    {"delimiter": "tab", "columns": "a,b", "no_quotes": True, "kind": "embed", "model": "other", "precision": "int8"},
    {"max_tokens": 0, "temperature": 0.5, "top_p": 0.9, "top_k": 4, "min_p": 0.1, "repetition_penalty": 1.1},
    {"seed": 0, "n": 2, "stop": ["a", "b"], "ignore_eos": True, "presence_penalty": 1, "frequency_penalty": -1},
    {"json_schema": "schema.json", "flatten": True, "thinking": "on", "truncate": "left", "priority": 4},
    {
        "prefix": "a",
        "dimensions": 8,
        "chunk": 9,
        "overlap": 2,
        "stable_chunks": True,
        "strict": True,
        "reuse": "batch_1",
    },
    {"question": "Which?", "labels": "a=first,b=second", "label": ["c=third, or last"], "calibrate": True},
    {"questions": "questions.json", "prompt_name": "query"},
    {"sheet": "a", "query": "select 1", "file_column": "b"},
    {"template": "{a}", "choices_column": "b", "gold_column": "c", "gold_as": "letter", "group_by": "d"},
    {"gold_column": "c", "match": "number"},
    {"query_column": "a", "document_column": "b", "instruction": "Find it"},
    {"tools": "tools.json", "tool_choice": "wave"},
    {"estimate": True, "max_tokens": 3},
    {"device": "gpu", "threads": 1, "cache_gb": 0.5, "base": "a", "trust_remote_code": True},
]


class SubmittedError(Exception):
    pass


@pytest.fixture
def job_of(tmp_path, monkeypatch):
    """What a call would hand to the database, as far as it does not depend on the file."""
    monkeypatch.setenv("OVBATCH_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    (tmp_path / "questions.json").write_text(json.dumps(QUESTIONS))
    (tmp_path / "tools.json").write_text(json.dumps([{"name": "wave"}]))

    def stop(connection, submission, *_, is_estimate=False, **__):
        raise SubmittedError(vars(submission) | {"path": None, "estimate": is_estimate}, connection._worker_options)

    monkeypatch.setattr(DatabaseConnection, "submit", stop)
    monkeypatch.setattr(DatabaseConnection, "submit_or_resume", stop)
    for module in ("ovbatch.client", "ovbatch.estimate"):
        monkeypatch.setattr(f"{module}.estimate_job", partial(stop, is_estimate=True))

    def job_of(call, *arguments, **keywords):
        with pytest.raises(SubmittedError) as stopped:
            call(*arguments, **keywords)
        return stopped.value.args

    return job_of


@pytest.fixture
def client(job_of):
    with ovbatch.Client() as client:
        yield client


def flag_names():
    flags = (flag for parameter in typer.main.get_command(run.app).commands["run"].params for flag in parameter.opts)
    of_the_destination = {"output", *TableFlags.__dataclass_fields__}  # `map` returns the results
    return {flag[2:].replace("-", "_") for flag in flags if flag.startswith("--")} - of_the_destination


def test_no_flag_is_left_out():
    assert flag_names() == set().union(*CALLS)


def test_each_flag_of_a_job_is_a_field_of_a_batch_or_of_its_defaults():
    of_the_caller = {*CALLS[-1], "estimate"}
    otherwise = {"input_format", "no_quotes", "label", "json_schema", "thinking", "dimensions", "instruction"}
    otherwise |= {"tools", "tool_choice"}  # among the defaults of a chat
    assert flag_names() - BatchRequest.model_fields.keys() - Options.model_fields.keys() == of_the_caller | otherwise


@pytest.mark.parametrize("keywords", CALLS, ids=",".join)
def test_keywords_make_the_job_that_the_flags_make(job_of, client, keywords):
    flags = [
        f"--{name.replace('_', '-')}" + ("" if each is True else f"={each}")
        for name, value in keywords.items()
        for each in (value if isinstance(value, list) else [value])
    ]
    expected = job_of(CliRunner().invoke, run.app, ["run", "rows.csv", *flags], catch_exceptions=False)
    table = pa.table({name: ["x"] for name in ("a", "b", "c", "d", "prompt")})
    assert job_of(client.map, table, **keywords) == expected
    assert job_of(client.submit, table, **keywords)[0] == expected[0]


class Mood(str, Enum):
    GOOD = "good"
    BAD = "bad"


class Review(pydantic.BaseModel):
    mood: Mood
    stars: int | None = pydantic.Field(ge=1, le=5)


@pytest.mark.parametrize("name", ["json_schema", "response_format"])
def test_a_schema_is_a_model_a_dict_or_a_path(job_of, client, name):
    cases = [
        (Review, Review.model_json_schema()),
        (SCHEMA, SCHEMA),
        ("schema.json", SCHEMA),
        (Path("schema.json"), SCHEMA),
    ]
    for given, schema in cases:
        defaults = job_of(client.submit, [], **{name: given})[0]["options"].defaults
        assert defaults == {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def test_the_names_of_fields_are_taken_too(job_of, client):
    for wanted in ({"type": "json_object"}, {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}):
        defaults = {"response_format": wanted, "chat_template_kwargs": {"a": 1}, "logit_bias": {"3": 1}}
        job, _ = job_of(client.submit, [], **defaults, format="csv", quotes=False, columns=["a", "b"])
        assert job["options"].defaults == defaults
        assert job["reading"].model_dump(exclude_defaults=True) == {
            "format": "csv",
            "quotes": False,
            "columns": ("a", "b"),
        }


@pytest.mark.parametrize(
    ("keywords", "flags"),
    [
        ({"labels": ["a", "b"]}, {"labels": "a,b"}),
        ({"labels": ["<=50K", ">50K"]}, {"labels": "<=50K,>50K"}),
        ({"labels": {"<=5": "x = y", "==": None}}, {"label": ["<=5=x = y", "=="]}),
        ({"labels": np.array(["a", "b"])}, {"labels": "a,b"}),
        ({"labels": {"a": "x, y", "b": None}}, {"label": ["a=x, y", "b"]}),
        ({"questions": QUESTIONS, "question": None}, {"questions": "questions.json", "question": None}),
        ({"thinking": False}, {"thinking": "off"}),
    ],
)
def test_pythons_values_stand_for_the_flags_text(job_of, client, keywords, flags):
    asked = {"question": "Which?"}
    assert job_of(client.submit, [], **asked | keywords) == job_of(client.submit, [], **asked | flags)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"json_schema": Review(mood="bad", stars=1)}, "give a pydantic model's class"),
        ({"json_schema": "absent.json"}, "cannot read the schema absent.json"),
        ({"json_schema": SCHEMA, "response_format": SCHEMA}, "give one of them"),
        ({"thinking": "yes"}, "True or False"),
        ({"threads": 0}, "threads"),
        ({"max_token": 1}, "there is no option 'max_token'"),
    ],
)
def test_a_mistake_is_named(client, keywords, message):
    with pytest.raises(ovbatch.OvbatchError, match=message):
        client.submit([], **keywords)
