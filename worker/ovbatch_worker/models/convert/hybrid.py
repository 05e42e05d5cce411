"""Fits a hybrid's graph to openvino-genai's pipeline, which loads some that it then computes wrongly."""

from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset15 as op
import openvino_genai as genai

from ovbatch_core.errors import ModelError
from ovbatch_worker.models.architectures import layers
from ovbatch_worker.models.prepared import GRAPH_FILE

_EXACT = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}
_STEP_TOKENS = 32
# The longer one takes two steps, and shares the second with the other.
_PROMPTS = (list(range(20, 60)), list(range(70, 77)))
_ALLOWED_DRIFT = 0.01


def add_position_ids(graph: ov.Model) -> None:
    """Makes RoPE read its positions from an input.

    LFM2's export counts them along the sequence, which on paged attention gives a step's tokens all the same one.
    """
    if any("position_ids" in port.get_names() for port in graph.inputs):
        return
    positions = layers.token_input("position_ids")
    products = [node for node in graph.get_ops() if node.get_type_name() == "MatMul"]
    angles = [node for node in products if "rotary_emb/" in node.get_friendly_name()]
    for product in angles:
        product.input(1).replace_source_output(op.convert(op.unsqueeze(positions, layers.integers(1)), "f32").output(0))
    if angles:
        graph.add_parameters([positions])
        graph.validate_nodes_and_infer_types()


def check_pipeline(name: str, architecture: str, folder: Path) -> None:
    """The logprobs of what the pipeline generates must be those that the plain graph gives for the same texts."""
    outputs = _generate(folder)
    graph = ov.compile_model(folder / GRAPH_FILE, "CPU", _EXACT)
    for prompt, output in zip(_PROMPTS, outputs, strict=True):
        tokens = np.array([prompt + output.generated_ids])
        inputs = {
            "input_ids": tokens,
            "attention_mask": np.ones_like(tokens),
            "position_ids": np.arange(tokens.size)[None],
            "beam_idx": np.zeros(1, np.int32),
        }
        used = {key: value for key, value in inputs.items() if any(key in port.get_names() for port in graph.inputs)}
        logits = graph.create_infer_request().infer(used)["logits"][0, len(prompt) - 1 : -1].astype(np.float64)
        expected = logits[range(len(logits)), output.generated_ids] - np.logaddexp.reduce(logits, axis=1)
        if not (drift := np.abs(expected - output.generated_log_probs).max()) <= _ALLOWED_DRIFT:
            raise ModelError(
                f"openvino-genai computes {name}, a {architecture}, wrongly (a logprob is off by {drift:.2g}); "
                "use a transformer, or a hybrid of the LFM2 or Qwen3-Next family"
            )


def _generate(folder: Path) -> list[Any]:
    scheduling = genai.SchedulerConfig()
    scheduling.num_kv_blocks, scheduling.num_linear_attention_blocks = 8, len(_PROMPTS)
    scheduling.max_num_batched_tokens = _STEP_TOKENS
    pipeline = genai.ContinuousBatchingPipeline(folder, scheduling, "CPU", _EXACT)
    config = genai.GenerationConfig(max_new_tokens=6, ignore_eos=True, logprobs=1)
    handles = [pipeline.add_request(n, ov.Tensor(np.array([prompt])), config) for n, prompt in enumerate(_PROMPTS)]
    while pipeline.has_non_finished_requests():
        pipeline.step()
    return [handle.read_all()[0] for handle in handles]
