"""Labels are scored after a prompt that ovbatch writes."""

import math

import pytest
from openai.types import Decision

from ovbatch_core.domain.jobs import JobOptions
from ovbatch_core.domain.questions import decide, measure_bias
from ovbatch_core.domain.requests import DecisionRequest, ScoreRequest
from ovbatch_core.domain.results import Likelihood, Result
from ovbatch_core.errors import ErrorCode
from ovbatch_core.protocol.openai.endpoints import DECISIONS
from ovbatch_core.protocol.questions import job_questions
from ovbatch_worker.inference.parts.labels import label_prompt, reply_start
from ovbatch_worker.inference.planner import Planner
from ovbatch_worker.models.cache import prepare
from ovbatch_worker.models.tokenizer import Tokenizer
from tests.reference import label_cases, stored_reference
from tests.support.tiny_models import sentencepiece_tokenizer, tiny_llama


def probabilities(engines, text, questions, **options):
    (result,) = engines.answer(DecisionRequest(text, questions), **options)
    return [decision.probabilities for decision in decide(questions, result)]


def test_probabilities_are_those_of_transformers(smollm):
    questions = job_questions(None, None, [case["question"] for case in label_cases.CASES])
    expected = stored_reference("labels")["probabilities"]
    for found, wanted in zip(probabilities(smollm, label_cases.TEXT, questions), expected, strict=True):
        assert found == pytest.approx(wanted, abs=1e-3)
        assert sum(found) == pytest.approx(1)


def test_several_questions_compute_the_text_once(tiny):
    questions = job_questions(None, None, [{"name": name, "instructions": f"{name}?"} for name in "abc"])
    probabilities(tiny, "x" * 80, questions[:1])
    alone = tiny.computed_tokens
    probabilities(tiny, "y" * 80, questions)
    assert 80 < alone < tiny.computed_tokens < alone + 80


def test_a_label_that_begins_another_keeps_what_does_not_go_on(tiny):
    (question,) = questions = job_questions("Which?", ["a", "ab", "abc", "z"], None)
    prompt = label_prompt("text", question, None, tiny.tokenizer)
    (scored,) = tiny.answer(ScoreRequest(prompt, (" a", " ab", " abc", " z")))
    a, ab, abc, z = (math.exp(each.logprob) for each in scored.likelihoods)
    expected = [share / (a + z) for share in (a - ab, ab - abc, abc, z)]
    assert probabilities(tiny, "text", questions) == [pytest.approx(expected, rel=1e-4)]


@pytest.mark.parametrize(("side", "kept"), [("right", "a"), ("left", "b")])
def test_only_the_text_is_cut_and_only_when_asked(tiny, side, kept):
    request = DecisionRequest("a" * 300 + "b" * 300, job_questions("Is it long?", None, None))
    assert tiny.answer(request)[0].code is ErrorCode.CONTEXT_LENGTH_EXCEEDED
    yes, _ = tiny.plan(request, truncate=side).parts
    assert (yes.is_truncated, len(yes.tokens)) == (True, 128)
    spelt = b"".join(map(tiny.tokenizer.token_bytes, yes.tokens)).decode()
    assert spelt == f'"{kept * 96}"\n\nIs it long?\nIn one word: yes'


def test_cutting_ends_though_sentencepiece_puts_a_space_first(tmp_path):
    model = prepare(str(tiny_llama(tmp_path / "tiny", tokenizer=sentencepiece_tokenizer())), tmp_path / "cache")
    planner = Planner(model, Tokenizer(model), JobOptions(truncate="left"))
    yes, _ = planner.plan(DecisionRequest("a" * 300, job_questions("Is it long?", None, None)), "").parts
    assert (yes.is_truncated, len(yes.tokens)) == (True, 128)


def test_calibration_leaves_a_single_clear_answer_alone():
    questions = job_questions("Which?", ["a", "b"], None)
    result = Result(row=0, likelihoods=(Likelihood(-9, False, 1), Likelihood(-0.1, True, 1)))
    (decision,) = decide(questions, result, measure_bias(questions, [result]))
    assert (decision.label, decision.confidence > 0.99) == ("b", True)


@pytest.mark.parametrize(
    ("question", "labels", "start"),
    [
        ("What is the topic of this article?", ["a", "b"], "The topic of this article is"),
        ("what's the mood?", ["a", "b"], "The mood is"),
        ("Who are the readers?", ["a", "b"], "The readers are"),
        ("What is the topic? Think well.", ["a", "b"], "In one word:"),
        ("Which team should answer?", ["billing", "tech support"], "Answer:"),
    ],
)
def test_the_reply_is_begun_for_the_model(question, labels, start):
    assert reply_start(*job_questions(question, labels, None)) == start


def test_decisions_come_in_the_shapes_of_openais_sdk(smollm):
    asked = [
        {"type": "predicate", "instructions": "The customer is angry."},
        {"type": "choice", "name": "refund", "instructions": "Refund?", "choices": [{"value": True}, {"value": "no"}]},
        {"type": "score", "instructions": "How urgent?", "levels": [{"label": "low"}, {"label": "high"}]},
    ]
    parts = [{"type": "input_text", "text": "It broke."}, {"type": "input_json", "data": {"order": 7}}]
    body = smollm.post(DECISIONS, input=[{"role": "user", "content": parts}], questions=asked)
    predicate, choice, score = Decision.model_validate(body, strict=True).answers
    (as_text, *_) = smollm.post(DECISIONS, input='It broke.\n{"order":7}', questions=asked)["answers"]
    assert predicate.probability == pytest.approx(as_text["probability"], abs=1e-4)
    assert (choice.name, [entry.value for entry in choice.probabilities]) == ("refund", [True, "no"])
    assert choice.confidence == max(entry.probability for entry in choice.probabilities)
    assert score.score == score.probabilities[1].probability
