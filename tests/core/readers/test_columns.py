import pytest

from ovbatch_core.errors import UsageError

ROW = {"sku": "007", "Title": "Lamp", "body": "It {glows}."}


def user(content):
    return {"role": "user", "content": content}


SYSTEM = {"role": "system", "content": "Be {brief}."}
CARRIED = {"sku": "007", "Title": "Lamp"}


@pytest.mark.parametrize(
    ("flags", "fields"),
    [
        ({"text_column": "body"}, CARRIED | {"text": "It {glows}."}),
        ({"text_column": "body", "id_column": "SKU"}, {"custom_id": "007", "Title": "Lamp", "text": "It {glows}."}),
        ({"text_column": "body", "kind": "complete"}, CARRIED | {"prompt": "It {glows}."}),
        ({"text_column": "body", "kind": "chat"}, CARRIED | {"messages": [user("It {glows}.")]}),
        ({"template": "{{{title}}}: {body}"}, ROW | {"prompt": "{Lamp}: It {glows}."}),
        ({"template": "{Title}", "kind": "embed"}, ROW | {"text": "Lamp"}),
        ({"template": "{Title}?", "system": "Be {brief}."}, ROW | {"messages": [SYSTEM, user("Lamp?")]}),
    ],
)
@pytest.mark.parametrize(("name", "content"), [("a.jsonl", [ROW]), ("a.csv", "sku,Title,body\n007,Lamp,It {glows}.")])
def test_flags_turn_a_table_into_requests(job_fixture, name, content, flags, fields):
    assert job_fixture.rows(name, content, **flags) == [fields]


def test_a_system_message_goes_only_where_there_is_none(job_fixture):
    own = [{"role": "system", "content": "Mine."}, user("c")]
    rows = job_fixture.rows(
        "a.jsonl", [{"prompt": "a"}, {"messages": [user("b")]}, {"messages": own}], system="Be {brief}."
    )
    assert rows == [{"messages": [SYSTEM, user("a")]}, {"messages": [SYSTEM, user("b")]}, {"messages": own}]


@pytest.mark.parametrize("place", ["body.__class__", "body[0]", "body!r", "body:>9", "0", "1+1"])
def test_a_template_evaluates_nothing(job_fixture, place):
    with pytest.raises(UsageError, match="--template names the column"):
        job_fixture.rows("a.jsonl", [ROW], template=f"{{{place}}}")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"template": "Sum up"}, "names no column"),
        ({"template": "{body} }"}, "lone } at character 8"),
        ({"template": "{titel}"}, 'column "titel", but the columns are "sku", "Title", "body"'),
        ({"text_column": "bodyy"}, 'did you mean "body"'),
        ({"text_column": "body", "id_column": "key"}, '--id-column names the column "key"'),
        ({"text_column": "body", "template": "{body}"}, "give one of them"),
        ({"text_column": "body", "system": "a", "kind": "embed"}, "--system makes chats"),
    ],
)
def test_flags_that_cannot_work_refuse_the_file(job_fixture, flags, message):
    with pytest.raises(UsageError, match=message):
        job_fixture.rows("a.jsonl", [ROW], **flags)


def test_a_row_with_nothing_for_the_template_fails_alone(job_fixture):
    rows = [{"a": 1, "b": None}, {"a": "x"}, {"a": "", "b": None}]
    good, lacking, empty = job_fixture.records("a.jsonl", rows, template="{a}/{b}")
    assert (good.fields["prompt"], lacking.error.code, empty.error.code) == ("1/", "invalid_row", "empty_input")


def test_a_column_that_would_be_taken_for_part_of_the_request_steps_aside(job_fixture):
    row = {"id": 1, "key": "k", "prompt": "old", "temperature": 1.5, "max_tokens": 9}
    assert job_fixture.rows("a.jsonl", [row], template="{prompt} at {temperature}°", id_column="key") == [
        {
            "input_id": 1,
            "custom_id": "k",
            "input_prompt": "old",
            "input_temperature": 1.5,
            "max_tokens": 9,
            "prompt": "old at 1.5°",
        }
    ]


def test_the_chosen_text_column_beats_a_prompt(job_fixture):
    rows = [{"prompt": "a", "text": "b"}]
    assert job_fixture.rows("a.jsonl", rows) == rows
    assert "pass --text-column text" in job_fixture.warnings[0]
    assert job_fixture.rows("a.jsonl", rows, text_column="text") == [{"input_prompt": "a", "text": "b"}]


def test_only_the_names_that_a_request_reads_lose_their_case(job_fixture):
    rows = [{"Prompt": "a", "Max Tokens": 3, "City": "x"}, {"TEXT": "b", "Temperature": 21, "URL": "u"}]
    expected = [{"prompt": "a", "max_tokens": 3, "City": "x"}, {"text": "b", "Temperature": 21, "URL": "u"}]
    assert job_fixture.rows("a.jsonl", rows) == expected


def test_a_text_that_the_template_uses_draws_no_warning(job_fixture):
    job_fixture.rows("a.jsonl", [{"text": "a"}], template="Translate: {text}")
    assert job_fixture.warnings == []


def test_a_question_is_not_dropped_for_batch_lines(job_fixture):
    line = {"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "a"}}
    with pytest.raises(UsageError, match="line 1"):
        job_fixture.rows("a.jsonl", [line], kind="label")


def test_a_misspelt_option_draws_one_warning_with_the_likely_name(job_fixture):
    row = {"prompt": "a", "max_token": 3, "temprature": 1, "max_new_tokens": 2, "topic": "x", "step": 1}
    job_fixture.rows("a.jsonl", [row, row | {"id": 2}, {"text": "b", "top_pp": 1}])
    assert job_fixture.warnings == [
        f'the column "{name}" is only carried through; did you mean the option "{meant}"?'
        for name, meant in [
            ("max_token", "max_tokens"),
            ("temprature", "temperature"),
            ("max_new_tokens", "max_tokens"),
        ]
    ]


def test_a_limit_reads_no_further_than_its_rows(job_fixture):
    assert job_fixture.rows("a.csv", 'text\na\n\nb\n"never closed', limit=2) == [{"text": "a"}, {"text": "b"}]
