import pytest

from tests.cli.harness.local_tasks import TASKS, assert_same, evaluate, stored
from tests.support.real_models import GPT2, SMOLLM

# The harness's client leaves its HTTP sessions and event loops for the collector to close.
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")


def local_completions(server, tasks, batch_size, **arguments):
    arguments["base_url"] = f"{server.url}/v1/completions"
    return evaluate("local-completions", tasks, model_args=arguments, batch_size=batch_size)


def test_the_stock_harness_gives_the_hf_backends_answers_one_request_at_a_time(server):
    assert_same(local_completions(server, TASKS, 1, model="gpt2", tokenizer=GPT2, max_length=1024), stored("gpt2"))


def test_the_stock_harness_gives_the_hf_backends_answers_in_concurrent_batches(server):
    assert_same(local_completions(server, TASKS, 5, model="smol", tokenizer=SMOLLM, num_concurrent=4), stored("smollm"))


def test_rolling_windows_match_when_max_length_is_two_above_the_hf_backends(server):
    arguments = {"model": "gpt2", "tokenizer": GPT2, "max_length": 16}
    assert_same(local_completions(server, ["tiny_perplexity"], 3, **arguments), stored("gpt2-short"))
