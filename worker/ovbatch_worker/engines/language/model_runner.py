"""Runs a language model's body over its paged cache, and its head over the hidden states stored beside it."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import numpy as np
import openvino as ov
from numpy.typing import NDArray

from ovbatch_worker.engines.device import Device
from ovbatch_worker.engines.language.centring import centre_weights
from ovbatch_worker.engines.language.graph_split import Graphs
from ovbatch_worker.engines.language.kv_cache import KvCache
from ovbatch_worker.engines.language.sampler import Floats
from ovbatch_worker.engines.language.scheduler import Segment
from ovbatch_worker.models.prepared import PreparedModel


class ModelRunner:
    def __init__(self, graphs: Graphs, model: PreparedModel, device: Device, cache_tokens: int) -> None:
        _, head = graphs
        if device.arithmetic(model.precision) == "bf16":
            centre_weights(head)
        properties = device.language_properties(model)
        # Compiling uses one core, and takes seconds.
        with ThreadPoolExecutor() as threads:
            compiled, compiled_head = threads.map(lambda part: device.compile(part, properties), graphs)
        self._body, self._head = compiled.create_infer_request(), compiled_head.create_infer_request()
        self.cache = KvCache(compiled, self._body, cache_tokens, device)
        self._multiple = device.step_multiple(model)
        slots = (self.cache.padding_block + 1) * self.cache.block_size
        self._states = [np.zeros((slots, 1, port.partial_shape[2].get_length()), np.float32) for port in head.inputs]
        self._unstored: NDArray[np.int32] | None = None  # the slots of the step under way

    def start(self, segments: Sequence[Segment]) -> None:
        """Starts the body on the segments. It stores each token's keys and values in the cache."""
        padding = self._padding(sum(len(segment.tokens) for segment in segments))
        segments = [*segments, *[Segment(0, [0], [self.cache.padding_block])] * padding]
        starts = np.array([segment.start for segment in segments], np.int32)
        lengths = [len(segment.tokens) for segment in segments]
        begins = np.cumsum([0, *lengths], dtype=np.int32)
        positions = np.arange(begins[-1]) + np.repeat(starts - begins[:-1], lengths)
        blocks = np.fromiter(chain.from_iterable(segment.block_table for segment in segments), np.int32)
        block_begins = np.cumsum([0, *(len(segment.block_table) for segment in segments)], dtype=np.int32)
        inputs = {
            "input_ids": np.fromiter(chain.from_iterable(segment.tokens for segment in segments), np.int64),
            "position_ids": positions,
            "max_context_len": np.array(positions.max() + 1, np.int32),
            "past_lens": starts,
            "subsequence_begins": begins,
            "block_indices": blocks,
            "block_indices_begins": block_begins,
        }
        for name, value in inputs.items():
            self._body.set_tensor(name, ov.Tensor(value))
        in_table, in_block = np.divmod(positions, self.cache.block_size)
        self._unstored = blocks[np.repeat(block_begins[:-1], lengths) + in_table] * self.cache.block_size + in_block
        self._body.start_async()

    def wait(self) -> None:
        """For the body, if it was started, and stores each token's hidden states."""
        if self._unstored is not None:
            for kept, computed in zip(self._states, _outputs(self._body), strict=True):
                kept[self._unstored] = computed
            self._unstored = None

    def logits(self, slots: Sequence[int]) -> tuple[Floats, Floats]:
        """A row of logits after the token in each slot, and the number to subtract from each row for its logprobs.

        Both are views that the next call overwrites.
        """
        padded = [*slots, *[slots[0]] * self._padding(len(slots))]
        for index, kept in enumerate(self._states):
            self._head.set_input_tensor(index, ov.Tensor(kept[padded]))
        self._head.start_async()
        logits, log_sums, *offsets = _outputs(self._head)
        for offset in offsets:  # of a centred head; a repetition penalty depends on each logit's sign
            logits += offset
            log_sums += offset
        return logits[: len(slots), 0], log_sums[: len(slots), 0, 0]

    def _padding(self, count: int) -> int:
        """Fewer tokens than the multiple go up to a power of two, so that one request alone is not slowed."""
        return -count % min(self._multiple, 1 << (count - 1).bit_length())


def _outputs(request: ov.InferRequest) -> list[Floats]:
    # Unlike infer(), this copies no output.
    request.wait()
    return [tensor.data for tensor in request.output_tensors]
