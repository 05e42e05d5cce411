import random

import numpy as np
import openvino as ov
import pytest

from ovbatch.diagnostics.selftest.checks import check_model
from ovbatch_core.domain.requests import Sampling
from ovbatch_worker.engines.accuracy import check_against_cpu, cpu_engines, largest_drift, run_tasks
from ovbatch_worker.engines.base import LanguageTask
from tests.support.tiny_models import tiny_chat_model

SHAPE = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64}  # two heads of 32, on one key head
BLOCKS = 160
# This runtime's approximate powers, in the normalisation, move a logprob by up to 1e-3.
TOLERANCE = 3e-3


def cache_of(engines):
    return engines.get("prefix_cache")._model.cache


def drift(engines, tasks):
    cpu = cpu_engines(engines)
    return largest_drift(cpu, tasks, run_tasks(cpu, tasks), run_tasks(engines, tasks))


class TestExact:
    @pytest.fixture(scope="class")
    @staticmethod
    def engines(on_gpu):
        """A GPU's fresh memory holds anything, so the cache starts full of NaN."""
        engines = on_gpu(tiny_chat_model, cache_gb=BLOCKS * 16 * 256 / 1e9, **SHAPE)
        for tensor in cache_of(engines)._tensors:
            tensor.copy_from(ov.Tensor(np.full(tensor.get_shape(), np.nan, np.float32)))
        return engines

    def test_blocks_hold_16_tokens_and_the_keys_are_transposed(self, engines):
        cache = cache_of(engines)
        assert (cache.block_size, cache.block_count) == (16, BLOCKS)
        blocks = cache.padding_block + 1
        assert sorted(list(each.get_shape()) for each in cache._tensors) == [[blocks, 1, 16, 32], [blocks, 1, 32, 16]]

    def test_the_check_at_first_use_passes(self, engines):
        check_against_cpu(engines)

    def test_sequences_that_part_anywhere_in_a_block_and_overflow_the_cache_score_as_on_the_cpu(self, engines):
        generator, sequences = random.Random(0), [()]
        for _ in range(120):
            parent = generator.choice(sequences)
            own = generator.choices(range(2, 258), k=generator.choice([2, 15, 16, 17, 40]))
            sequences.append((*parent[: generator.randint(0, len(parent))], *own))
        assert drift(engines, [LanguageTask(tokens, score_from=1) for tokens in sequences[1:]]) < TOLERANCE

    def test_the_pipeline_has_the_block_size_that_its_admission_counts_with(self, engines):
        engine = engines.get("pipeline")
        engine.add(task := LanguageTask(tuple(range(100, 220)), sampling=Sampling(max_tokens=5, ignore_eos=True)))
        engine.step()
        used = engine._pipeline.get_metrics().cache_usage / 100 * BLOCKS
        engine.cancel(task)
        assert round(used) == -(-120 // engines.device.pipeline_block_size) == 8

    def test_every_kind_of_row_is_answered_as_on_the_cpu(self, engines):
        checks = list(check_model(engines))
        assert [check for check in checks if check.verdict != "ok" or check.drift > TOLERANCE] == []


def test_half_precision_keeps_late_positions_apart(on_gpu):
    """Float16 cannot count past 2,048, so the plugin must keep the rotary angles in float32."""
    engines = on_gpu(tiny_chat_model, "half", cache_gb=0.001, **SHAPE)
    tokens = tuple(random.Random(0).choices(range(2, 258), k=2_290))
    assert drift(engines, [LanguageTask(tokens, 1, Sampling(max_tokens=3, ignore_eos=True, logprobs=0))]) < 0.02
