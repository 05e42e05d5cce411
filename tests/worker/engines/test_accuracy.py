import math
from dataclasses import replace

import pytest

from ovbatch_core.domain.requests import Sampling
from ovbatch_worker.engines.accuracy import largest_drift, run_tasks
from ovbatch_worker.engines.base import LanguageTask
from tests.support.tiny_models import logits

PROMPT = tuple(range(10, 50, 3))  # the text of `logits`


def test_another_generation_drifts_by_how_much_less_likely_its_first_other_token_is(tiny):
    tasks = [LanguageTask(PROMPT, sampling=Sampling(max_tokens=3, ignore_eos=True))]
    (expected,), last = run_tasks(tiny.engines, tasks), logits(tiny.engines.model)[-1]

    def drift(*generated):
        return largest_drift(tiny.engines, tasks, [expected], [replace(expected, generated=generated)])

    assert drift(*expected.generated) == 0
    assert drift(7, 8, 9) == pytest.approx(last.max() - last[7], abs=1e-3)
    assert drift(*expected.generated[:2]) == math.inf


def test_a_missing_score_or_one_that_is_not_a_number_is_never_within_a_limit(tiny):
    tasks = [LanguageTask(PROMPT, score_from=1)]
    (expected,) = run_tasks(tiny.engines, tasks)
    for scores in (expected.scores[:-1], (*expected.scores[:-1], replace(expected.scores[-1], logprob=math.nan))):
        assert not largest_drift(tiny.engines, tasks, [expected], [replace(expected, scores=scores)]) <= 1e9
