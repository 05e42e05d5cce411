import gc
import os
from contextlib import closing

import pytest

from tests.api.serving import Server
from tests.support.command_line import CommandLine
from tests.support.real_models import SMOLLM

# Otherwise DSPy and LiteLLM fetch a price list.
os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"

# They come from DSPy and the libraries under it.
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with CommandLine(tmp_path_factory.mktemp("dspy")) as cli, Server(cli, f"--model=smol={SMOLLM}") as up:
        os.environ["DSPY_CACHEDIR"] = str(cli.folder / "dspy")
        yield up
    gc.collect()  # while the warnings about LiteLLM's open sockets are still ignored


@pytest.mark.parametrize("mode", ["chat", "text"])
def test_dspy_completes_a_prediction(server, mode):
    import dspy

    lm = dspy.LM(
        "openai/smol",
        model_type=mode,
        api_base=f"{server.url}/v1",
        api_key="none",
        temperature=0,
        max_tokens=40,
        cache=False,
    )
    predict = dspy.Predict("question -> answer")
    # A model of this size needs to be shown DSPy's format.
    capitals = {"Italy": "Rome", "Japan": "Tokyo", "Egypt": "Cairo"}
    predict.demos = [
        dspy.Example(question=f"What is the capital of {on_done}?", answer=city) for on_done, city in capitals.items()
    ]
    with closing(lm), dspy.context(lm=lm):
        assert "Paris" in predict(question="What is the capital of France?").answer
    assert lm.history[-1]["usage"]["completion_tokens"] > 0
