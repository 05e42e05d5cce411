"""The pipeline's prefix cache, under the traffic that corrupts it when requests enter as they come."""

import random

import numpy as np
import pytest

from ovbatch_core.domain.requests import Sampling
from ovbatch_worker.engines.base import LanguageTask
from ovbatch_worker.engines.genai.engine import PipelineEngine
from ovbatch_worker.engines.stopping import Vocabulary
from ovbatch_worker.models.prepared import GRAPH_FILE
from tests.support.tiny_models import compiled


@pytest.fixture(scope="module")
def is_greedy_text(tiny):
    """Judged on the model's plain graph, with no cache and no neighbours."""
    request = compiled(tiny.engines.model.folder / GRAPH_FILE).create_infer_request()

    def judge(prompt, generated):
        tokens = np.array([[*prompt, *generated]])
        request.reset_state()
        inputs = {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "beam_idx": np.zeros(1, np.int32)}
        logits = request.infer({**inputs, "position_ids": np.arange(tokens.size)[None]})["logits"][0]
        logits = logits[len(prompt) - 1 : -1]
        return (logits.max(axis=1) - logits[np.arange(len(generated)), generated]).max() < 1e-5

    return judge


def engine_of(tiny, blocks, step_tokens):
    model = tiny.engines.model
    vocabulary = Vocabulary(model.vocabulary_size, tiny.tokenizer.token_bytes, frozenset(), frozenset())
    return PipelineEngine(model, tiny.engines.device, vocabulary, blocks * 32, step_tokens)


@pytest.mark.parametrize(("blocks", "step_tokens"), [(500, 512), (500, 24), (14, 512), (14, 40)])
def test_prompts_that_extend_each_other_and_are_cancelled_get_their_own_answers(
    tiny, is_greedy_text, blocks, step_tokens
):
    engine, chance = engine_of(tiny, blocks, step_tokens), random.Random(blocks + step_tokens)
    texts, pending, checked, rounds = [()], [], 0, 250
    while rounds or engine.is_busy:
        for _ in range(chance.choice([0, 0, 0, 1, 3]) if rounds else 0):
            start = chance.choice([(), *texts[-4:]])[: chance.choice([32, 64, 70, 70, 70])]
            prompt = start + tuple(chance.randrange(300) for _ in range(chance.choice([0, 1, 5, 32]) or not start))
            pending.append(LanguageTask(prompt, sampling=Sampling(max_tokens=chance.choice([1, 2, 9, 20]))))
            texts.append(prompt)
            engine.add(pending[-1])
        if pending and chance.random() < 0.1:
            engine.cancel(pending.pop(chance.choice([0, -1])))
        for task, outcome in engine.step():
            assert is_greedy_text(task.tokens, outcome.generated)
            pending.remove(task)
            texts.append(task.tokens + outcome.generated)
            checked += 1
        rounds = max(rounds - 1, 0)
    assert checked > 100
    assert not pending
