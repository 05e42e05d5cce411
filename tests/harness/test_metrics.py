"""Real models give the metrics and the answers that the `hf` backend gave."""

import pytest

from ovbatch.harness.lm import OvbatchLM
from tests.harness.local_tasks import ALL_TASKS, CASES, assert_same, evaluate, stored


@pytest.mark.parametrize("name", CASES)
def test_every_kind_of_task_agrees_with_hf(name):
    case = CASES[name]
    with OvbatchLM(**case.model_args) as model:
        assert_same(evaluate(model, ALL_TASKS, **case.harness_args), stored(name))
