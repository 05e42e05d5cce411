"""Real models give the metrics and the answers that the `hf` backend gave."""

import pytest

from ovbatch.harness.lm import OvbatchLM
from tests.cli.harness.local_tasks import ALL_TASKS, CASES, assert_same, evaluate, stored


@pytest.mark.parametrize(
    ("name", "tasks"),
    [
        ("gpt2", ALL_TASKS),
        ("smollm", ALL_TASKS),
        ("gpt2-short-with-bos", ["tiny_choice_5shot", "tiny_perplexity", "tiny_edges"]),
        ("smollm-chat", ["tiny_choice"]),
    ],
)
def test_tasks_agree_with_hf(name, tasks):
    case = CASES[name]
    with OvbatchLM(**case.model_args) as model:
        assert_same(evaluate(model, tasks, **case.harness_args), stored(name))
