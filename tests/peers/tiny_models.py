"""Tiny seeded models made by transformers, and the check that ovbatch's engines agree with one."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from ovbatch_core.domain.requests import Sampling
from ovbatch_core.errors import RowError
from ovbatch_worker.engines.base import EmbeddingTask, LanguageTask, Outcome, Task
from ovbatch_worker.engines.device import Device
from ovbatch_worker.engines.loader import ModelEngines, engine_kind
from ovbatch_worker.models.embedding_tokenizer import EmbeddingTokenizer
from ovbatch_worker.models.prepared import PreparedModel
from tests.support.tiny_models import VOCABULARY_SIZE, byte_tokenizer

SIZES = {
    "vocab_size": VOCABULARY_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 1,
}
GEMMA3 = {
    "num_key_value_heads": 2,
    "head_dim": 32,
    "query_pre_attn_scalar": 24,
    "sliding_window": 16,
    "sliding_window_pattern": 2,
}
ENCODERS = {
    "bert": ("bert", {}),
    "distilbert": ("distilbert", {"hidden_dim": 96, "activation": "relu"}),
    "roberta": ("roberta", {"type_vocab_size": 1, "dtype": torch.float16}),
    "xlm-roberta": ("xlm-roberta", {}),
    "camembert": ("camembert", {}),
    "mpnet": ("mpnet", {}),
    "modernbert": ("modernbert", {"local_attention": 16, "num_hidden_layers": 4}),
    "modernbert with biases": ("modernbert", {"norm_bias": True, "attention_bias": True, "mlp_bias": True}),
}
# Longer than two cache blocks, and than any window or original context in these tests.
PROMPTS = [tuple(np.random.default_rng(n).integers(2, 258, n).tolist()) for n in (7, 90)]


def randomise(model: torch.nn.Module, seed: int = 0) -> Any:
    """transformers starts biases at 0, norms at 1 and the rest so small that a wrong graph would pass."""
    torch.manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                is_scale = parameter.ndim == 1 and name.endswith("weight")
                parameter.normal_(1 if is_scale else 0, 0.15)
    return model.eval()


def save_tiny(
    folder: Path,
    model_type: str,
    *,
    auto_class: Any = AutoModelForCausalLM,
    dtype: torch.dtype = torch.float32,
    max_shard_size: str = "1GB",
    **options: Any,
) -> str:
    model = randomise(auto_class.from_config(AutoConfig.for_model(model_type, **SIZES | options)))
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


def load_reference(source: str, **options: Any) -> Any:
    return AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, attn_implementation="eager", **options)


def run(engines: ModelEngines, tasks: list[Task]) -> list[Outcome]:
    engine = engines.get(engine_kind(tasks[0]))
    for task in tasks:
        engine.add(task)
    finished = {}
    while engine.is_busy:
        finished.update(engine.step())
    assert not [outcome for outcome in finished.values() if isinstance(outcome, RowError)]
    return [finished[task] for task in tasks]


def logprobs(model: PreparedModel, prompts: list[tuple[int, ...]] = PROMPTS) -> np.ndarray:
    outcomes = run(ModelEngines(model, Device(cache_gb=0.05)), [LanguageTask(p, score_from=1) for p in prompts])
    return np.array([score.logprob for outcome in outcomes for score in outcome.scores])


def embed(model: PreparedModel, texts: list[str], prompt_name: str | None = None) -> np.ndarray:
    engines = ModelEngines(model, Device())
    encoder = EmbeddingTokenizer(
        model, engines.tokenizer, model.prompts.get(prompt_name, model.default_prompt), prompt_name
    )
    encoded = [encoder.encode(text) for text in texts]
    outcomes = run(engines, [EmbeddingTask(tuple(tokens)) for tokens, _ in encoded])
    return np.array([np.frombuffer(outcome.vector, "<f4") for outcome in outcomes])


@torch.no_grad()
def assert_agrees(model: PreparedModel, reference: Any) -> None:
    """Each token's logprob on the prefix tree, and the greedy continuations on the pipeline."""
    expected = []
    for prompt in PROMPTS:
        every_token = reference(torch.tensor([prompt])).logits[0].log_softmax(-1)
        expected += every_token[range(len(prompt) - 1), prompt[1:]].tolist()
    np.testing.assert_allclose(logprobs(model), expected, rtol=0, atol=1e-3)

    greedy = Sampling(max_tokens=12, temperature=0, seed=0, ignore_eos=True)
    tasks = [LanguageTask(prompt, sampling=greedy) for prompt in PROMPTS]
    assert engine_kind(tasks[0]) == "pipeline"
    for prompt, outcome in zip(PROMPTS, run(ModelEngines(model, Device(cache_gb=0.05)), tasks), strict=True):
        tokens = list(prompt)
        for _ in range(greedy.max_tokens):
            tokens.append(int(reference(torch.tensor([tokens])).logits[0, -1].argmax()))
        assert list(outcome.generated) == tokens[len(prompt) :]
