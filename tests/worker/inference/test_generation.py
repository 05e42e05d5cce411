"""Generation on both of its engines. Asking for logprobs moves a request from the pipeline to the tree."""

from collections import Counter

import pytest
from scipy.stats import chisquare

from ovbatch_core.domain.requests import CompletionRequest, Sampling
from ovbatch_worker.inference.reasoning import split_reasoning
from tests.reference import cases, stored_reference
from tests.support.real_models import SMOLLM

REFERENCE = stored_reference(SMOLLM)
on_both_engines = pytest.mark.parametrize("route", [{}, {"logprobs": 0}], ids=["pipeline", "tree"])


def texts(body):
    return [choice["text"] for choice in body["choices"]]


@on_both_engines
def test_a_stop_string_cuts_inside_a_token(smollm, route):
    whole = REFERENCE["completions"][2]["text"]
    stop = whole[3:9]
    body = smollm.complete(prompt=cases.PROMPTS[2], temperature=0, stop=["never", stop], **route)
    assert texts(body) == [whole[:3]]
    assert body["choices"][0]["finish_reason"] == "stop"


@on_both_engines
def test_ignore_eos_goes_past_the_end_of_the_text(smollm, route):
    chat = {"messages": cases.CHATS[0], "temperature": 0, "max_tokens": 12, "logprobs": bool(route)}
    assert smollm.chat(**chat)["choices"][0]["finish_reason"] == "stop"
    endless = smollm.chat(**chat, ignore_eos=True)
    assert (endless["choices"][0]["finish_reason"], endless["usage"]["completion_tokens"]) == ("length", 12)


@on_both_engines
@pytest.mark.parametrize("case", range(len(cases.FILTERS)))
def test_samples_follow_the_distribution_that_transformers_filters(smollm, route, case):
    chances = REFERENCE["chances"][case]
    body = smollm.complete(prompt=cases.SAMPLED_PROMPT, max_tokens=1, n=96, seed=1, **cases.FILTERS[case], **route)
    counts = Counter(texts(body))
    assert counts.keys() == chances.keys()
    expected = [96 * chance / sum(chances.values()) for chance in chances.values()]
    assert chisquare([counts[text] for text in chances], expected).pvalue > 0.001


@on_both_engines
def test_a_seed_repeats_a_sample_and_no_seed_does_not(tiny, route):
    sample = {"prompt": "the", "max_tokens": 20, "ignore_eos": True, "n": 2, **route}
    seeded = texts(tiny.complete(**sample, seed=5))
    assert texts(tiny.complete(**sample, seed=5)) == seeded
    others = texts(tiny.complete(**sample, seed=6)) + texts(tiny.complete(**sample)) + texts(tiny.complete(**sample))
    assert len({*seeded, *others}) == 8


def test_prompts_and_choices_come_back_in_openais_order(tiny):
    greedy = {"max_tokens": 5, "temperature": 0, "ignore_eos": True, "echo": True}
    one, other = (texts(tiny.complete(prompt=prompt, **greedy))[0] for prompt in ("one", "other"))
    body = tiny.complete(prompt=["one", "other"], n=2, **greedy)
    assert texts(body) == [one, one, other, other]
    assert [choice["index"] for choice in body["choices"]] == [0, 1, 2, 3]
    assert body["usage"]["completion_tokens"] == 20


def test_the_pipeline_computes_a_shared_prefix_once_and_answers_as_if_alone(tiny):
    shared, sampling = tuple(range(20, 116)), Sampling(max_tokens=6, ignore_eos=True)
    requests = [CompletionRequest(((*shared, token),), sampling) for token in range(200, 208)]
    together = tiny.answer(*requests)
    assert tiny.computed_tokens == len(shared) + 8 * 6
    on_tree = tiny.answer(
        *(CompletionRequest(r.prompts, Sampling(max_tokens=6, ignore_eos=True, logprobs=0)) for r in requests)
    )
    assert [result.generations[0].text for result in together] == [result.generations[0].text for result in on_tree]


@on_both_engines
def test_an_urgent_request_passes_a_long_queue(tiny, route):
    answers = {}
    for number in range(300):
        request = CompletionRequest(((number, *range(90)),), Sampling(max_tokens=30, ignore_eos=True, **route))
        tiny.launch(tiny.plan(request), answers, number)
    tiny.executor.step()
    urgent = tiny.plan(CompletionRequest(("now",), Sampling(max_tokens=3, ignore_eos=True, **route))).urgent()
    tiny.launch(urgent, answers, "urgent")
    for _ in range(5):
        tiny.executor.step()
    assert list(answers) == ["urgent"]
    tiny.finish()
    assert len(answers) == 301


@pytest.mark.parametrize(
    ("prompt", "text", "expected"),
    [
        ("assistant\n", "<think>\nHm.\n</think>\n\nYes.", ("Hm.", "Yes.")),
        ("assistant\n<think>\n", "Hm.\n</think>\n\nYes.", ("Hm.", "Yes.")),
        ("assistant\n", "<think>\nHm, and then", ("Hm, and then", "")),
        ("assistant\n<think>\n\n</think>\n\n", "Yes.", (None, "Yes.")),
        ("assistant\n", "Write </think> to end.", (None, "Write </think> to end.")),
    ],
)
def test_reasoning_is_returned_apart_from_the_answer(prompt, text, expected):
    assert split_reasoning(prompt, text) == expected
