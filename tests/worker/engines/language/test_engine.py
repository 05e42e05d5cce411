import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ovbatch_core.domain.requests import CompletionRequest, Sampling, ScoreRequest
from ovbatch_core.errors import ErrorCode
from ovbatch_worker.engines.language.graph_split import BODY_INPUTS, CACHE_PREFIXES, body_and_head
from ovbatch_worker.models.prepared import GRAPH_FILE
from tests.reference import TOLERANCE
from tests.support.tiny_models import compiled
from tests.worker.engine_fixture import EngineFixture


@pytest.fixture(scope="module")
def cramped(tiny_model, tmp_path_factory):
    """Five blocks, for sequences of up to four."""
    return EngineFixture(tiny_model, tmp_path_factory.mktemp("cramped"), cache_gb=5 * 32 * 256 / 1e9)


@pytest.fixture(scope="module")
def one_by_one(tiny):
    """The logprobs of a sequence on the model's plain graph, with no paged cache and no neighbours."""
    request = compiled(tiny.engines.model.folder / GRAPH_FILE).create_infer_request()

    def logprobs(sequence):
        tokens = np.array([sequence])
        request.reset_state()
        positions, beams = np.arange(tokens.size)[None], np.zeros(1, np.int32)
        inputs = {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "position_ids": positions}
        logits = request.infer({**inputs, "beam_idx": beams})["logits"][0, :-1].astype(np.float64)
        return (logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))[np.arange(len(logits)), sequence[1:]]

    return logprobs


# Made of runs, so that requests share long prefixes and part inside blocks as well as at their ends.
runs = st.lists(st.tuples(st.integers(5, 7), st.sampled_from([1, 2, 15, 16])), min_size=1, max_size=4)
tokens = runs.map(lambda runs: tuple(token + offset for token, length in runs for offset in range(length)))
scores = st.builds(ScoreRequest, tokens, st.lists(tokens, min_size=1, max_size=3).map(tuple))


@pytest.mark.parametrize("cache", ["tiny", "cramped"])
@settings(max_examples=40)
@given(requests=st.lists(scores, min_size=1, max_size=8))
def test_any_requests_score_the_same_through_the_tree_as_one_by_one(request, one_by_one, cache, requests):
    for score, result in zip(requests, request.getfixturevalue(cache).answer(*requests), strict=True):
        for continuation, likelihood in zip(score.continuations, result.likelihoods, strict=True):
            expected = one_by_one([*score.context, *continuation])[-len(continuation) :].sum()
            assert likelihood.logprob == pytest.approx(expected, abs=TOLERANCE)


def test_a_prefix_outlives_its_request_and_can_be_scored_later(tiny, one_by_one):
    context = tuple(range(100, 170))
    tiny.answer(ScoreRequest(context, ((3, 4, 5), (3, 4, 6), (7, 8))))
    assert tiny.computed_tokens == len(context) + 3
    (result,) = tiny.answer(ScoreRequest(context[:1], ((*context[1:], 9),)))
    assert tiny.computed_tokens == 0
    assert result.likelihoods[0].logprob == pytest.approx(one_by_one([*context, 9]).sum(), abs=TOLERANCE)


def test_generation_in_a_cramped_cache_gives_the_pipelines_text(tiny, cramped):
    prompts = [tuple(range(10, 10 + length)) for length in (1, 31, 32, 33, 60, 61)]
    plain = tiny.answer(*(CompletionRequest((prompt,), Sampling(max_tokens=40, ignore_eos=True)) for prompt in prompts))
    scored = cramped.answer(
        *(CompletionRequest((p,), Sampling(max_tokens=40, ignore_eos=True, logprobs=1)) for p in prompts)
    )
    assert [result.generations[0].text for result in scored] == [result.generations[0].text for result in plain]


@pytest.mark.parametrize("logprobs", [None, 1], ids=["pipeline", "tree"])
def test_a_request_larger_than_the_cache_fails_alone(tiny_model, tmp_path, logprobs):
    bench = EngineFixture(tiny_model, tmp_path, cache_gb=3 * 32 * 256 / 1e9)
    sampling = Sampling(max_tokens=10, ignore_eos=True, logprobs=logprobs)
    before, large, after = bench.answer(
        *(CompletionRequest((tuple(range(9, end)),), sampling) for end in (30, 120, 50))
    )
    assert large.code is ErrorCode.CACHE_TOO_SMALL
    assert before.completion_tokens == after.completion_tokens == 10


def test_a_cancelled_request_lets_go_of_its_blocks(cramped):
    for start in range(10, 16):
        request = CompletionRequest(
            (tuple(range(start, start + 100)),), Sampling(max_tokens=20, ignore_eos=True, logprobs=0)
        )
        answers = {}
        active = cramped.launch(cramped.plan(request), answers, "cancelled")
        cramped.executor.step()
        cramped.executor.cancel(active)
        assert not answers
    assert cramped.answer(ScoreRequest(tuple(range(200, 320)), ((1,),)))[0].likelihoods[0].tokens == 1


def steps_to_answer(fixture, *requests):
    answers, steps = {}, 0
    for index, request in enumerate(requests):
        fixture.launch(fixture.plan(request), answers, index)
    while fixture.executor.is_busy:
        fixture.executor.step()
        steps += 1
    return steps, [answers[index] for index in range(len(requests))]


@pytest.mark.parametrize("temperature", [0, 1])
def test_tokens_that_a_schema_forces_take_no_step_and_change_no_answer(tiny, temperature):
    properties = {name: {"enum": ["left", "right"]} for name in ("first choice", "second choice")}
    schema = json.dumps({"type": "object", "properties": properties, "required": list(properties)})
    options = {"max_tokens": 90, "temperature": temperature, "seed": 3, "json_schema": schema}
    # With logprobs, every token needs its own logits.
    (few, (skipped,)), (many, (stepped,)) = (
        steps_to_answer(tiny, CompletionRequest(((5, 6),), Sampling(**options, logprobs=each))) for each in (None, 0)
    )
    assert skipped.generations[0].text == stepped.generations[0].text
    assert skipped.completion_tokens == stepped.completion_tokens <= many
    assert many - few >= len("".join(properties))


def test_an_answer_that_is_all_forced_is_given(tiny):
    (result,) = tiny.answer(CompletionRequest(((7, 8),), Sampling(max_tokens=20, json_schema='{"const": "same"}')))
    assert json.loads(result.generations[0].text) == "same"


def test_generations_that_share_a_prefix_run_together_where_apart_they_would_not_fit(cramped):
    sampling = Sampling(max_tokens=20, ignore_eos=True, logprobs=0)
    steps, _ = steps_to_answer(cramped, *(CompletionRequest(((*range(30, 94), end),), sampling) for end in (1, 2, 3)))
    assert steps < 2 * sampling.max_tokens


def test_a_request_cancelled_while_its_step_runs_leaves_a_right_prefix(tiny, one_by_one, monkeypatch):
    monkeypatch.setattr("ovbatch_worker.engines.language.engine._SHORT_STEP_SECONDS", 600)
    sampling, prompt = Sampling(max_tokens=9, ignore_eos=True, logprobs=0), tuple(range(210, 250))
    active = tiny.launch(tiny.plan(CompletionRequest((prompt,), sampling)), {}, "cancelled")
    tiny.executor.step()
    tiny.executor.cancel(active)
    generated = [
        each.token.id for each in tiny.answer(CompletionRequest((prompt,), sampling))[0].generations[0].positions
    ]
    (result,) = tiny.answer(ScoreRequest(prompt, (tuple(generated),)))
    assert result.likelihoods[0].is_greedy
    assert result.likelihoods[0].logprob == pytest.approx(one_by_one([*prompt, *generated])[-9:].sum(), abs=TOLERANCE)


def test_a_direct_request_takes_the_blocks_of_a_prompt_that_it_has_paused(cramped, monkeypatch):
    monkeypatch.setattr("ovbatch_worker.engines.language.engine._SHORT_STEP_SECONDS", 0)
    answers = {}
    batch = [ScoreRequest(tuple(range(start, start + 90)), ((1,),)) for start in (40, 41)]  # three blocks each
    for index, request in enumerate(batch):
        cramped.launch(cramped.plan(request), answers, index)
    cramped.executor.step()
    cramped.launch(cramped.plan(ScoreRequest(tuple(range(150, 270)), ((1,),))).urgent(), answers, "direct")
    for _ in range(50):
        cramped.executor.step()
    assert answers.keys() == {0, 1, "direct"}


def test_openvinos_private_transformation_still_gives_the_inputs_that_a_step_fills(tiny):
    body, head = body_and_head(tiny.engines.model.folder / GRAPH_FILE, "llama")
    caches = {f"{prefix}{layer}" for prefix in CACHE_PREFIXES for layer in range(2)}
    assert {port.any_name for port in body.inputs} == BODY_INPUTS | caches
    assert head.outputs[0].partial_shape[2].get_length() == tiny.engines.model.vocabulary_size
