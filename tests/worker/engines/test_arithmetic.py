"""`half` and `int8`, in the arithmetic that this processor has."""

import platform
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from ovbatch_core.domain.requests import Sampling
from ovbatch_worker.engines.accuracy import largest_drift, run_tasks
from ovbatch_worker.engines.base import EmbeddingTask, LanguageTask
from ovbatch_worker.engines.device import Device
from ovbatch_worker.engines.draft import fastest_precision
from ovbatch_worker.engines.int8_units import has_int8_units
from ovbatch_worker.engines.language.graph_split import body_and_head
from ovbatch_worker.engines.loader import ModelEngines
from ovbatch_worker.models.cache import prepare
from ovbatch_worker.models.prepared import GRAPH_FILE
from tests.support.tiny_bert import tiny_bert
from tests.support.tiny_models import replace_weights, tensors_of, tiny_llama

DEVICE = Device(threads=1, cache_gb=0.001)
# bf16 has every whole number only up to 256, so this text shows positions that were rounded.
LONG = tuple(np.random.default_rng(0).integers(2, 250, 300).tolist())
TEXTS = [LONG[:37], LONG[:7] + LONG[50:55], LONG[60:65]]
PRECISIONS = pytest.mark.parametrize("precision", ["half", "int8"])


def llama_with_distant_logits(folder):
    """All rows of its head share a large part, as GPT-2's do."""
    tensors = {name: each.astype("f4") for name, each in tensors_of(tiny_llama(folder)).items()}
    table = tensors["model.embed_tokens.weight"]
    return replace_weights(folder, tensors | {"lm_head.weight": tensors.get("lm_head.weight", table) + 50})


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    folder = tmp_path_factory.mktemp("arithmetic")
    sources = {
        "llama": tiny_llama(folder / "llama", hidden_size=64, intermediate_size=96, max_position_embeddings=512),
        "distant": llama_with_distant_logits(folder / "distant"),
        "bert": tiny_bert(folder / "bert"),
    }

    @cache
    def load(name, precision):
        return ModelEngines(prepare(str(sources[name]), folder / "cache", precision=precision), DEVICE)

    return load


def drift(engines, name, precision, tasks):
    exact = engines(name, "exact")
    return largest_drift(exact, tasks, run_tasks(exact, tasks), run_tasks(engines(name, precision), tasks))


@pytest.mark.skipif(sys.platform != "linux" or platform.machine() != "x86_64", reason="reads an x86's flags")
def test_the_draft_is_what_the_processor_s_flags_promise():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    has_vnni = bool(flags & {"avx512_vnni", "avx_vnni"})
    assert has_int8_units() == has_vnni
    if "avx512_bf16" in flags:
        assert (fastest_precision(DEVICE), DEVICE.arithmetic("half")) == ("half", "bf16")
    elif "avx_vnni" not in flags:  # with it may come conversions of 16 bits, which OpenVINO can count as arithmetic
        assert fastest_precision(DEVICE) == ("int8" if has_vnni else None)


@pytest.mark.parametrize(("precision", "allowed"), [("half", 0.1), ("int8", 0.3)])
def test_logprobs_stay_near_the_exact_ones(engines, precision, allowed):
    tasks = [LanguageTask(text, score_from=1) for text in (*TEXTS, LONG)]
    assert drift(engines, "llama", precision, tasks) < allowed


@PRECISIONS
def test_the_pipeline_departs_from_the_exact_tokens_only_at_a_near_tie(engines, precision):
    tasks = [LanguageTask(text, sampling=Sampling(max_tokens=4, temperature=0, ignore_eos=True)) for text in TEXTS]
    assert drift(engines, "llama", precision, tasks) < 0.2
    assert engines("llama", precision).is_loaded("pipeline")


@PRECISIONS
def test_embeddings_stay_near_the_exact_ones(engines, precision):
    assert drift(engines, "bert", precision, [EmbeddingTask(text) for text in TEXTS]) < 0.001


def test_logits_far_from_zero_drift_no_further_in_half(engines):
    assert drift(engines, "distant", "half", [LanguageTask(text, score_from=1) for text in TEXTS]) < 0.1


def test_a_centred_head_gives_the_same_logprobs_and_repetition_penalty(engines):
    """In float32, where the least change would show."""

    class Centring(Device):
        def arithmetic(self, precision):
            return "bf16"

        def language_properties(self, model):
            return DEVICE.language_properties(model)

    exact = engines("distant", "exact")
    centred = ModelEngines(exact.model, Centring(threads=1, cache_gb=0.001))
    sampling = Sampling(max_tokens=12, temperature=0, ignore_eos=True, logprobs=0, repetition_penalty=0.99)
    tasks = [LanguageTask(text, 1, sampling) for text in TEXTS]
    assert largest_drift(exact, tasks, run_tasks(exact, tasks), run_tasks(centred, tasks)) < 1e-3


def test_padding_a_step_changes_no_answer(engines):
    """In float32, where the least change would show. The texts overflow the cache, so every block is in use."""

    class Padding(Device):
        def step_multiple(self, model):
            return 16

    exact, sampling = engines("llama", "exact"), Sampling(max_tokens=3, temperature=0, ignore_eos=True, logprobs=0)
    padded = ModelEngines(exact.model, Padding(threads=1, cache_gb=0.0001))
    tasks = [LanguageTask(LONG[start : start + 5 + start % 40], 1, sampling) for start in range(0, 250, 7)]
    assert largest_drift(exact, tasks, run_tasks(exact, tasks), run_tasks(padded, tasks)) < 1e-4


def test_in_bf16_an_encoders_batches_have_few_lengths_and_little_padding():
    class WithBf16(Device):
        def arithmetic(self, precision):
            return "f32" if precision == "exact" else "bf16"

    padded = {length: WithBf16().batch_shape(3, length, 250, "int8") for length in range(1, 251)}
    assert len(set(padded.values())) < 50
    assert all(texts == 3 and length <= to <= min(1.125 * length, 250) for length, (texts, to) in padded.items())
    assert WithBf16().batch_shape(3, 101, 250, "exact") == (3, 101)


def test_int8_multiplies_bytes_where_the_processor_can(engines):
    model = engines("llama", "int8").model
    graphs = body_and_head(model.folder / GRAPH_FILE, model.architecture)
    compiled = [DEVICE.compile(graph, DEVICE.language_properties(model)).get_runtime_model() for graph in graphs]
    products = [node for each in compiled for node in each.get_ops() if node.rt_info["layerType"] == "FullyConnected"]
    in_bytes = sum(node.get_input_element_type(0).bitwidth == 8 for node in products)
    assert in_bytes == (10 if has_int8_units() else 0)  # each of the two layers has five products
