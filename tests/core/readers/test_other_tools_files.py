"""Files that were written for other tools: read as their authors meant them, or else refused or warned of by name."""

import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ovbatch_core.domain.jobs import JobOptions
from ovbatch_core.domain.results import Generation, Result
from ovbatch_core.errors import RowError
from ovbatch_core.jobs.validation import RowValidator

QUESTION = {"role": "user", "content": "Which?"}
BEGUN = {"role": "assistant", "content": "It is"}
SHAREGPT = [{"from": "human", "value": "Which?"}]
JSON = {"response_format": {"type": "json_object"}}


def judged(job_fixture, name, content, job=None, **reading):
    validator = RowValidator("model", JobOptions(**job or {}))
    return [validator.validate(record) for record in job_fixture.records(name, content, **reading)]


def request(job_fixture, row, job=None, **reading):
    (verdict,) = judged(job_fixture, "a.jsonl", [row], job, **reading)
    if isinstance(verdict, RowError):
        raise verdict
    return verdict


def parquet(table):
    pq.write_table(table, buffer := pa.BufferOutputStream())
    return buffer.getvalue().to_pybytes()


def seven(row):
    return Result(row=row.number, generations=(Generation("7", "stop"),))


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [QUESTION, BEGUN], "continue_final_message": True},
        {"messages": [QUESTION, BEGUN], "continue_final_message": True, "add_generation_prompt": False},
        {"messages": [QUESTION, BEGUN], "chat_template_kwargs": {"continue_final_message": True}},
        {"messages": [QUESTION | {"prefix": False}, BEGUN | {"prefix": True}]},
        {"url": "/v1/chat/completions", "body": {"messages": [QUESTION, BEGUN], "continue_final_message": True}},
    ],
)
def test_a_last_message_is_continued_where_the_row_asks(job_fixture, smollm, row):
    (part,) = smollm.plan(request(job_fixture, row)).parts
    assert part.source.endswith("Which?<|im_end|>\n<|im_start|>assistant\nIt is")
    assert job_fixture.warnings == []


def test_a_last_message_of_the_assistant_is_otherwise_a_finished_turn(job_fixture, smollm):
    (part,) = smollm.plan(request(job_fixture, {"messages": [QUESTION, BEGUN]})).parts
    assert part.source.endswith("It is<|im_end|>\n<|im_start|>assistant\n")
    assert '"continue_final_message"' in job_fixture.warnings[0]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", [{"prompt": "a", "sampling_params": {"max_tokens": 3, "top_k": -1, "min_tokens": 0}}]),
        ("a.jsonl", [{"prompt": "a", "sampling_params": {"max_new_tokens": 3}}]),
        ("a.csv", 'prompt,sampling_params\na,"{""max_tokens"": 3}"'),
        ("a.csv", "prompt,Sampling Params\na,{'max_tokens': 3}"),
        ("a.parquet", parquet(pa.table({"prompt": ["a"], "sampling_params": [{"max_tokens": 3.0, "guided": None}]}))),
    ],
    ids=range(5),
)
def test_nested_options_count_and_are_carried(job_fixture, name, content):
    assert judged(job_fixture, name, content) == [request(job_fixture, {"prompt": "a", "max_tokens": 3})]
    (result,) = job_fixture.results(job_fixture.run(job_fixture.save(name, content)))
    assert "3" in str(result["sampling_params"])


def test_nested_options_rank_between_the_rows_own_and_the_jobs(job_fixture):
    row = {"prompt": "a", "max_tokens": 1, "sampling_params": {"max_completion_tokens": 2, "seed": 3, "n": 4}}
    job = {"defaults": {"max_completion_tokens": 5, "seed": 6}, "overrides": {"n": 7}}
    sampling = request(job_fixture, row, job).sampling
    assert (sampling.max_tokens, sampling.seed, sampling.n) == (1, 3, 7)
    assert job_fixture.warnings == [
        'line 1: "max_tokens" and "sampling_params.max_completion_tokens" differ, and the first counts'
    ]


def test_a_nested_schema_gives_a_parsed_answer(job_fixture):
    assert job_fixture.results(job_fixture.run([{"prompt": "a", "sampling_params": JSON}], seven))[0]["parsed"] == 7


def test_a_retry_of_thinking_keeps_the_rows_other_template_arguments(job_fixture):
    row = {"messages": [QUESTION], "chat_template_kwargs": {"style": "brief", "enable_thinking": False, "tone": None}}
    chat = request(job_fixture, row, {"overrides": {"chat_template_kwargs": {"enable_thinking": True}}})
    assert chat.template_arguments == {"enable_thinking": True, "style": "brief"}


@pytest.mark.parametrize(
    "url",
    [
        "/chat/completions",
        "v1/chat/completions/",
        "/openai/v1/chat/completions",
        "/v1/v1//chat//completions",
        "https://name.example/openai/deployments/mine/chat/completions?api-version=2024-10-21",
    ],
)
def test_azures_urls_name_the_same_endpoints(job_fixture, url):
    (line,) = job_fixture.results(job_fixture.run([{"url": url, "body": {"messages": [QUESTION]}}], seven))
    assert line["response"]["body"]["choices"][0]["message"]["content"] == "7"


@pytest.mark.parametrize(
    ("name", "content", "reading"),
    [
        ("a.jsonl", [{"conversations": SHAREGPT}], {}),
        ("a.jsonl", [{"conversations": [{"from": "Human", "value": "Which?"}]}], {}),
        ("a.jsonl", [{"conversations": [QUESTION]}], {"kind": "chat"}),
        ("a.jsonl", [{"conversations": SHAREGPT, "prompt": "a"}], {"text_column": "conversations", "kind": "chat"}),
        ("a.csv", f'id,Conversations\n1,"{SHAREGPT}"', {}),
        ("a.parquet", parquet(pa.table({"messages": [json.dumps([QUESTION])]})), {}),
    ],
    ids=range(6),
)
@pytest.mark.parametrize("system", [None, "Be brief."])
def test_a_conversation_is_a_chat_however_it_is_spelt(job_fixture, name, content, reading, system):
    (chat,) = judged(job_fixture, name, content, system=system, **reading)
    assert list(chat.messages) == [{"role": "system", "content": system}] * bool(system) + [QUESTION]


@pytest.mark.parametrize("field", ["prompt", "text"])
def test_conversations_beside_another_input_are_only_carried(job_fixture, field):
    row = {field: "a", "conversations": SHAREGPT}
    assert request(job_fixture, {field: "a"}) == request(job_fixture, row)
    assert "--text-column conversations --kind chat" in job_fixture.warnings[0]
    assert job_fixture.results(job_fixture.run([row]))[0]["conversations"] == SHAREGPT


def _texts_as_json(*values):
    return pa.array(map(json.dumps, values), pa.string()).cast(pa.json_())


def _lists(entries):
    return pa.ListArray.from_arrays(range(0, len(entries) + 1, 2), entries)


ODD_MESSAGES = {
    "null field": pa.array([[QUESTION | {"tool_calls": None}] * 2] * 3),
    "JSON entries": _lists(_texts_as_json(*[QUESTION] * 6)),
    "JSON column": _texts_as_json(*[[QUESTION] * 2] * 3),
    "JSON field": _lists(
        pa.StructArray.from_arrays(
            [pa.array(["user"] * 6), _texts_as_json(*["Which?"] * 6), pa.nulls(6), pa.array([None] * 6, pa.date32())],
            ["role", "content", "name", "sent"],
        )
    ),
}


@pytest.mark.parametrize("messages", ODD_MESSAGES.values(), ids=ODD_MESSAGES)
@pytest.mark.parametrize("is_folder", [False, True])
def test_null_and_json_types_are_read_and_written_again(job_fixture, messages, is_folder):
    table = pa.table({"messages": messages, "copy": messages, "nothing": pa.nulls(3), "nothings": [[None] * 2] * 3})
    assert [chat.messages for chat in judged(job_fixture, "a.parquet", parquet(table))] == [(QUESTION, QUESTION)] * 3
    (job_fixture.folder / "in").mkdir()
    path = job_fixture.save("in/a.parquet", parquet(table))
    job = job_fixture.run(path.parent if is_folder else path, seven)
    carried = table.column_names[1:]
    assert pq.read_table(job_fixture.export(job, "out.parquet"), columns=carried) == pq.read_table(
        path, columns=carried
    )
    assert [(row["nothing"], row["nothings"]) for row in job_fixture.results(job)] == [(None, [None, None])] * 3
    assert len(job_fixture.export(job, "out.csv").read_text().splitlines()) == 4


def test_a_folders_files_may_differ_beside_a_null_field(job_fixture):
    (job_fixture.folder / "in").mkdir()
    notes = [[{"a": None, "b": value}] * 2 for value in (None, "x")]
    for index, note in enumerate(notes):
        job_fixture.save(f"in/{index}.parquet", parquet(pa.table({"prompt": ["a"], "notes": [note]})))
    assert [row["notes"] for row in job_fixture.results(job_fixture.run(job_fixture.folder / "in"))] == notes


@pytest.mark.parametrize(
    ("row", "reading", "named"),
    [
        ({"prompt": "a", "sampling_params": {"max_tokens": -1}}, {}, '"sampling_params.max_tokens" is -1'),
        ({"prompt": "a", "sampling_params": {"max_new_tokens": "x"}}, {}, '"sampling_params.max_new_tokens"'),
        ({"prompt": "a", "sampling_params": {"min_tokens": 5}}, {}, '"sampling_params.min_tokens" is not supported'),
        ({"prompt": "a", "sampling_params": {"max_token": 5}}, {}, 'did you mean "max_tokens"'),
        ({"prompt": "a", "sampling_params": {"best_of": 2}}, {}, '"sampling_params.best_of"'),
        ({"prompt": "a", "sampling_params": '{"n": '}, {}, '"sampling_params" is'),
        ({"prompt": "a", **JSON, "sampling_params": {"ignore_eos": True}}, {}, '"sampling_params.ignore_eos"'),
        ({"messages": [QUESTION], "sampling_params": {"logprobs": 99}}, {}, '"sampling_params.logprobs" is 99'),
        ({"conversations": [*SHAREGPT, {"from": "tool"}]}, {}, '"conversations[1].from" is "tool"'),
        ({"conversations": [{"from": "human"}]}, {"system": "a"}, '"conversations[0].value" is null'),
        ({"prompt": "a", "Max Tokens": -1}, {}, '"Max Tokens" is -1'),
        ({"Conversations": [{"from": "x"}]}, {}, '"Conversations[0].from"'),
        ({"body": 5}, {"text_column": "body"}, '"body" is 5'),
        ({"ask": 5}, {"text_column": "ask", "kind": "chat"}, '"ask" is 5'),
        ({"ask": [{"role": "x"}]}, {"text_column": "ask", "system": "a"}, '"ask[0].role"'),
        ({"messages": [BEGUN | {"prefix": True}, QUESTION]}, {}, '"messages[0].prefix" goes only'),
        ({"messages": [BEGUN | {"prefix": True}], "add_generation_prompt": True}, {}, 'dicts "messages[0].prefix"'),
        ({"method": "POST", "url": "/moderations/completions", "body": {}}, {}, '"url" is'),
    ],
)
def test_an_error_names_what_the_user_wrote(job_fixture, row, reading, named):
    with pytest.raises(RowError, match=re.escape(named)):
        request(job_fixture, row, **reading)


@pytest.mark.parametrize(
    ("row", "flags", "named"),
    [
        ({"conversations": [{"from": "human", "value": "a " * 9000}]}, {}, '"conversations" has'),
        ({"body": "a " * 9000}, {"text_column": "body", "kind": "complete"}, '"body" has'),
        ({"body": "a " * 9000}, {"text_column": "body", "kind": "chat"}, '"body" has'),
    ],
    ids=range(3),
)
def test_a_row_that_is_too_long_names_the_users_column(job_fixture, smollm, row, flags, named):
    options = job_fixture.submit([row], reading=flags).options
    with pytest.raises(RowError, match=named):
        smollm.plan(request(job_fixture, row, options.model_dump(), **flags))


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ({"prompt": "a", "sampling_params": "greedy"}, "sampling_params"),
        ({"prompt": "a", "Tools": [1]}, "Tools"),
        ({"messages": [QUESTION | {"images": ["a.png"]}]}, "images"),
        ({"messages": [BEGUN | {"reasoning_content": "Hm"}, QUESTION]}, "reasoning_content"),
        ({"url": "/v1/completions", "body": {"prompt": "a"}, "max_tokens": 3}, "max_tokens"),
    ],
)
def test_what_the_model_does_not_get_is_named_once(job_fixture, row, named):
    assert not any(isinstance(verdict, RowError) for verdict in judged(job_fixture, "a.jsonl", [row, row]))
    (warning,) = job_fixture.warnings
    assert f'"{named}"' in warning
