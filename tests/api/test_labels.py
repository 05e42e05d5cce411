"""Labels through the server: OpenAI's Decisions API, and the flags of a job in a batch's body."""

import hashlib

import openai
import pandas as pd
import pytest
from openai.types import Decision

import ovbatch
from ovbatch_api.routes.batches import BatchRequest
from tests.api.serving import line
from tests.support.command_line import parse_jsonl
from tests.support.real_models import MINILM

TEXT = "The striker scored twice in the cup final."
TOPIC = "What is the topic of this text?"
QUESTIONS = [
    {"type": "choice", "name": "topic", "instructions": TOPIC, "choices": [{"value": "cooking"}, {"value": "sports"}]},
    {"type": "predicate", "instructions": [{"type": "input_text", "text": "Is it about football?"}]},
    {"type": "score", "instructions": "How exciting is it?", "levels": [{"label": "dull"}, {"label": "thrilling"}]},
    {"type": "choice", "instructions": "Is it true?", "choices": [{"value": True}, {"value": False}]},
]
TABLE = [
    "title;body;topic;desk",
    "Cup final;The striker scored twice.;sports;a",
    "Soup;Boil the onions in butter.;cooking;b",
    ";;sports;a",
]


def probabilities(answer):
    return [answer.probability] if answer.type == "predicate" else [each.probability for each in answer.probabilities]


def run_upload(server, lines, name, **body):
    created = server.http.post("/v1/batches", json={"input_file_id": server.upload(lines, name).id, **body})
    assert created.status_code == 200, created.text
    batch = server.reach(server.sdk.batches.retrieve(created.json()["id"]))
    assert batch.status == "completed", batch.errors
    return batch, parse_jsonl(server.http.get(f"/v1/batches/{batch.id}/results").text)


def test_decisions_are_the_same_directly_and_in_a_batch(server):
    direct = server.sdk.decisions.create(model="gpt-4o-mini", input=TEXT, questions=QUESTIONS)
    topic, _, score, truth = direct.answers
    assert (direct.model, topic.name, topic.choice) == ("smol", "topic", "sports")
    assert sum(probabilities(topic)) == pytest.approx(1)
    assert score.score == pytest.approx(probabilities(score)[1])
    assert isinstance(truth.choice, bool)

    message = [{"role": "user", "content": [{"type": "input_text", "text": TEXT}]}]
    rows = [
        line("good", "/v1/decisions", model="gpt-4o", input=message, questions=QUESTIONS, safety_identifier="a"),
        line("bad", "/v1/decisions", model="gpt-4o", input=TEXT, questions=[]),
    ]
    batch = server.run(rows, endpoint="/v1/decisions")
    (good,), (bad,) = server.lines(batch.output_file_id), server.lines(batch.error_file_id)
    queued = Decision.model_validate(good["response"]["body"])
    for one, other in zip(direct.answers, queued.answers, strict=True):
        assert probabilities(one) == pytest.approx(probabilities(other), abs=1e-3)
    assert (queued.model, queued.usage) == (direct.model, direct.usage)
    assert (bad["custom_id"], bad["response"]["status_code"]) == ("bad", 400)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"input": ""}, "input"),
        ({"input": [{"role": "user", "content": [{"type": "input_text", "text": ""}]}]}, "input[0].content"),
        ({"input": 5}, "input"),
        ({"input": [{"role": "system", "content": "a"}]}, "input"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}]}, "content[0]"),
        ({"input": "word " * 9000}, "input"),
        ({"questions": None}, "questions"),
        ({"questions": ["a"]}, "questions[0]"),
        ({"questions": [{"type": ["choice"], "instructions": "a"}]}, "questions[0].type"),
        ({"questions": [{"type": "choice", "instructions": "a", "choices": [{"value": "a"}]}]}, "choices"),
        ({"questions": [{"type": "score", "instructions": "a", "levels": [{"label": "a"}] * 2}]}, "levels"),
        ({"model": MINILM}, "embedding"),
    ],
)
def test_a_bad_decision_is_a_400_that_names_its_field(server, change, named):
    with pytest.raises(openai.BadRequestError) as refusal:
        server.sdk.decisions.create(**{"model": "smol", "input": TEXT, "questions": QUESTIONS} | change)
    assert named in refusal.value.message


def test_a_csv_is_labelled_and_graded_by_the_fields_of_a_batch_as_by_the_client(server):
    asking = {"model": "smol", "template": "{title}. {body}", "question": TOPIC, "labels": ["cooking", "sports"]}
    asking |= {"gold_column": "topic", "group_by": "desk", "calibrate": True}
    batch, rows = run_upload(server, TABLE, "news.csv", **asking)
    assert [row["label"] for row in rows] == ["sports", "cooking", None]
    assert [row["correct"] for row in rows] == [True, True, None]
    assert batch.accuracy["value"] == 1
    assert [row["label"] for row in server.lines(batch.output_file_id)] == ["sports", "cooking"]

    header, *cells = (row.split(";") for row in TABLE)
    with ovbatch.Client(server.url) as client, pytest.warns(UserWarning, match="1 of 3 rows"):
        frame = client.map(pd.DataFrame(cells, columns=header, index=[9, 9, 1]), **asking)
    assert frame["confidence"].iloc[:2].tolist() == pytest.approx([row["confidence"] for row in rows[:2]], abs=1e-3)
    assert frame["correct"].iloc[:2].tolist() == [True, True]


def test_choices_and_answers_are_graded_by_the_fields_of_a_batch(server):
    rows = [{"q": "The capital of France is", "options": ["bread", "Paris"], "right": "Paris"}]
    asking = {"model": "gpt2", "template": "{q}", "gold_column": "right"}
    _, (scored,) = run_upload(server, rows, "exam.jsonl", **asking, choices_column="options")
    assert (scored["best"], scored["correct"]) == (1, True)
    _, (answered,) = run_upload(server, rows, "exam.jsonl", **asking, match="exact", defaults={"max_tokens": 3})
    assert answered["correct"] is False


def test_the_kind_of_a_batch_reaches_the_worker(server):
    asking = {"model": MINILM, "text_column": "a", "format": "csv", "columns": ["a", "b"]}
    _, (embedded,) = run_upload(server, ["words,1"], "rows", **asking, defaults={"dimensions": 4})
    assert (len(embedded["embedding"]), embedded["b"]) == (4, 1)
    _, (scored,) = run_upload(server, ["words,1"], "rows", **asking, kind="score")
    assert scored["error_code"]


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"labels": ["a", "b"]}, "needs a --question"),
        ({"question": "a", "labels": "a,b"}, "labels"),
        ({"template": "{a"}, "a lone {"),
        ({"prefix": "a", "prompt_name": "b"}, "give one of them"),
        ({"chunk": 0}, "chunk"),
        ({"format": "docx"}, "format"),
        ({"defaults": {"template": "{a}"}}, "there is no option"),
        ({"lables": []}, "lables"),
    ],
)
def test_a_bad_argument_of_a_batch_is_a_400(server, body, named):
    response = server.http.post("/v1/batches", json={"input_file_id": "file-absent", **body})
    assert response.status_code == 400
    assert named in response.json()["error"]["message"]


def test_a_request_has_the_digest_that_release_1_stored_for_it():
    stored = (
        b'{"input_file_id":"file-a","endpoint":null,"completion_window":"24h","metadata":null,'
        b'"output_expires_after":null,"model":"m","precision":null,"priority":0,"strict":true,"defaults":{},'
        b'"truncate":null}'
    )
    assert BatchRequest(input_file_id="file-a", model="m").digest() == hashlib.sha256(stored).hexdigest()
    assert BatchRequest(input_file_id="file-a", model="m", flatten=True).digest() != hashlib.sha256(stored).hexdigest()
