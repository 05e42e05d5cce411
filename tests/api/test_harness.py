import pytest

from tests.harness.local_tasks import assert_same, evaluate, stored
from tests.models import GPT2


# The harness's client leaves its HTTP sessions and event loops for the collector to close.
@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(("batch_size", "concurrency"), [(1, 1), (5, 4)])
def test_the_stock_harness_gives_the_hf_backends_answers(server, batch_size, concurrency):
    arguments = {"model": "gpt2", "tokenizer": GPT2, "base_url": f"{server.url}/v1/completions", "max_length": 1024}
    outcomes = evaluate(
        "local-completions", model_args={**arguments, "num_concurrent": concurrency}, batch_size=batch_size
    )
    assert_same(outcomes, stored("gpt2"))
