"""A request runs from end to end with no job, no database and no wire format."""

import pytest

from ovbatch_core.domain.requests import ScoreRequest
from ovbatch_worker.inference.executor import Executor
from ovbatch_worker.inference.planner import Planner
from tests.reference import cases, stored_reference
from tests.support.real_models import SMOLLM


def test_a_request_needs_only_a_planner_an_executor_and_engines(smollm):
    engines, executor, results = smollm.engines, Executor(), []
    context, continuation = cases.PAIRS[0]
    plan = Planner(engines.model, engines.tokenizer, None).plan(ScoreRequest(context, (continuation,)), "row")
    executor.submit(plan, engines, lambda result, _outcomes: results.append(result))
    while executor.is_busy:
        executor.step()
    assert results[0].likelihoods[0].logprob == pytest.approx(stored_reference(SMOLLM)["pairs"][0][0], abs=1e-3)
