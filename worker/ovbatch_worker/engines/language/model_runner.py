"""Runs a language model's body over its paged cache, and its head over the hidden states stored beside it."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import numpy as np
import openvino as ov

from ovbatch_worker.engines.device import Device
from ovbatch_worker.engines.language.graph_split import body_and_head
from ovbatch_worker.engines.language.kv_cache import KvCache
from ovbatch_worker.engines.language.prefix_cache import Node
from ovbatch_worker.engines.language.sampler import Floats
from ovbatch_worker.engines.language.scheduler import Segment
from ovbatch_worker.models.prepared import GRAPH_FILE, PreparedModel


class ModelRunner:
    def __init__(self, model: PreparedModel, device: Device, cache_tokens: int) -> None:
        body, head = body_and_head(model.folder / GRAPH_FILE, model.architecture)
        properties = device.language_properties(model.precision)
        # Compiling uses one core, and takes seconds.
        with ThreadPoolExecutor() as threads:
            compiled, compiled_head = threads.map(lambda part: device.compile(part, properties), (body, head))
        self._body, self._head = compiled.create_infer_request(), compiled_head.create_infer_request()
        self.cache = KvCache(compiled, self._body, cache_tokens, device)
        slots = self.cache.block_count * self.cache.block_size
        self._states = [np.zeros((slots, 1, port.partial_shape[2].get_length()), np.float32) for port in head.inputs]

    def forward(self, segments: Sequence[Segment]) -> None:
        """Runs the body over the segments, and stores each token's keys, values and hidden states."""
        nodes = [node for segment in segments for node in segment.nodes]
        positions = np.array([node.position for node in nodes], np.int64)
        inputs = {
            "input_ids": np.fromiter(chain.from_iterable(segment.tokens for segment in segments), np.int64),
            "position_ids": positions,
            "max_context_len": np.array(positions.max() + 1, np.int32),
            "past_lens": np.array([segment.nodes[0].position for segment in segments], np.int32),
            "subsequence_begins": np.cumsum([0, *(len(segment.nodes) for segment in segments)], dtype=np.int32),
            "block_indices": np.fromiter(chain.from_iterable(segment.block_table for segment in segments), np.int32),
            "block_indices_begins": np.cumsum([0, *(len(segment.block_table) for segment in segments)], dtype=np.int32),
        }
        for name, value in inputs.items():
            self._body.set_tensor(name, ov.Tensor(value))
        slots = self._slots(nodes)
        for kept, computed in zip(self._states, _run(self._body), strict=True):
            kept[slots] = computed

    def logits_after(self, nodes: Sequence[Node]) -> tuple[Floats, Floats]:
        """A row of logits for each node, and the number that turns each row into logprobs when subtracted.

        Both are views that the next call overwrites.
        """
        slots = self._slots(nodes)
        for index, kept in enumerate(self._states):
            self._head.set_input_tensor(index, ov.Tensor(kept[slots]))
        logits, log_sums = _run(self._head)
        return logits[:, 0], log_sums[:, 0, 0]

    def _slots(self, nodes: Sequence[Node]) -> list[int]:
        size = self.cache.block_size
        return [node.block.index * size + node.position % size for node in nodes if node.block]


def _run(request: ov.InferRequest) -> list[Floats]:
    # Unlike infer(), this copies no output.
    request.start_async()
    request.wait()
    return [tensor.data for tensor in request.output_tensors]
