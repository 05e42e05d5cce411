"""A mixed job holds one language engine."""

from types import SimpleNamespace

import pytest

from ovbatch_core.domain.requests import CompletionRequest, Sampling, ScoreRequest
from ovbatch_worker.engines.language import graph_split
from ovbatch_worker.runner.engine_choice import on_one_engine
from tests.worker.engine_fixture import EngineFixture

PLAIN = CompletionRequest(("the",), Sampling(max_tokens=8))
SAMPLED = CompletionRequest(("the",), Sampling(max_tokens=8, temperature=1))
SEEDED = CompletionRequest(("the",), Sampling(max_tokens=8, temperature=1, seed=5))
SCORE = ScoreRequest("the", (" end",))


@pytest.fixture
def run_shard(tiny_model, tmp_path):
    """Returns the first request's text, and the engines that are loaded afterwards."""
    fixture = EngineFixture(tiny_model, tmp_path)

    def run(*requests, kinds=("prompt",), **options):
        answers, job = {}, SimpleNamespace(kinds=kinds)
        plans = on_one_engine(list(map(fixture.plan, requests)), fixture.engines, job, **options)
        for index, plan in enumerate(plans):
            fixture.launch(plan, answers, index)
        fixture.finish()
        return answers[0].generations[0].text, list(filter(fixture.engines.is_loaded, ["pipeline", "prefix_cache"]))

    return run


def test_plain_rows_move_to_the_engine_that_other_rows_need_and_stay_there(run_shard):
    text, loaded = run_shard(PLAIN)
    assert loaded == ["pipeline"]
    assert run_shard(PLAIN, SAMPLED, SCORE) == run_shard(PLAIN) == (text, ["prefix_cache"])


def test_the_pipeline_is_not_loaded_for_a_job_with_rows_to_score_in_later_shards(run_shard):
    assert run_shard(PLAIN, kinds=("prompt", "choices"))[1] == ["prefix_cache"]


@pytest.mark.parametrize(("requests", "kind"), [([PLAIN], "prefix_cache"), ([PLAIN, SAMPLED], "pipeline")])
def test_an_embedded_worker_loads_the_pipeline_only_to_sample(run_shard, requests, kind):
    assert run_shard(*requests, is_embedded=True)[1] == run_shard(PLAIN, is_embedded=True)[1] == [kind]


def test_a_graph_that_cannot_be_cut_still_generates(run_shard, monkeypatch):
    monkeypatch.setattr(graph_split, "BODY_INPUTS", set())
    assert run_shard(PLAIN, is_embedded=True)[1] == ["pipeline"]


def test_a_seed_gives_the_same_text_in_a_mixed_job(run_shard):
    assert run_shard(SEEDED)[0] == run_shard(SEEDED, SCORE)[0]


def test_a_pipeline_that_is_needed_again_stays_loaded(run_shard):
    for requests in [(PLAIN,), (PLAIN, SCORE), (SEEDED,)]:
        run_shard(*requests)
    assert run_shard(PLAIN)[1] == ["pipeline", "prefix_cache"]
