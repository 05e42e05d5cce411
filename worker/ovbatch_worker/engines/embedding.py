"""The engine for embeddings and classifiers: batches of texts of about one length, on parallel streams."""

from collections import OrderedDict, defaultdict, deque
from functools import partial

import numpy as np
import openvino as ov
from numpy.typing import NDArray

from ovbatch_core.errors import ErrorCode, RowError
from ovbatch_worker.engines.base import EmbeddingTask, Finished, Outcome
from ovbatch_worker.engines.device import Device
from ovbatch_worker.models.prepared import GRAPH_FILE, PreparedModel

BATCH_TOKENS = 512  # padding included
# A batch takes in shorter texts only while each is at least this share of its longest.
_MIN_LENGTH_RATIO = 0.85


class EmbeddingEngine:
    def __init__(self, model: PreparedModel, device: Device) -> None:
        graph = ov.Core().read_model(model.folder / GRAPH_FILE)
        compiled = device.compile(graph, device.embedding_properties(model))
        self._batch_shape = partial(device.batch_shape, max_length=model.max_length, precision=model.precision)
        self._takes_token_types = model.kind == "classifier"
        # Twice the streams, so that each finds its next batch queued while the runner tokenises or writes.
        count: int = 2 * compiled.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS")
        self._idle = [compiled.create_infer_request() for _ in range(count)]
        self._max_waiting_tokens = 4 * count * BATCH_TOKENS
        self._started: deque[tuple[ov.InferRequest, list[EmbeddingTask]]] = deque()
        self._waiting: OrderedDict[EmbeddingTask, None] = OrderedDict()
        self._by_length: defaultdict[int, dict[EmbeddingTask, None]] = defaultdict(dict)
        self._waiting_tokens = 0
        self._running: set[EmbeddingTask] = set()

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting or self._running)

    @property
    def has_capacity(self) -> bool:
        return self._waiting_tokens < self._max_waiting_tokens

    def add(self, task: EmbeddingTask) -> None:
        self._waiting[task] = self._by_length[len(task.tokens)][task] = None
        self._waiting.move_to_end(task, last=not task.is_urgent)
        self._waiting_tokens += len(task.tokens)

    def cancel(self, task: EmbeddingTask) -> None:
        if task in self._waiting:
            self._dequeue(task)
        self._running.discard(task)

    def step(self) -> Finished:
        while self._idle and self._waiting:
            self._start(self._idle.pop(), self._next_batch())
        if not self._started:
            return []
        request, tasks = self._started.popleft()
        request.wait()
        vectors = request.get_output_tensor().data[: len(tasks)].astype("<f4", copy=False)
        answers = zip(tasks, vectors, np.isfinite(vectors).all(axis=1).tolist(), strict=True)
        finished: Finished = [(task, _outcome(task, *answer)) for task, *answer in answers if task in self._running]
        self._running.difference_update(tasks)
        self._idle.append(request)
        return finished

    def _next_batch(self) -> list[EmbeddingTask]:
        """The oldest text, so that none waits for ever, with the others that are nearest to it in length."""
        oldest = next(iter(self._waiting))
        batch, shortest, longest = [oldest], len(oldest.tokens), len(oldest.tokens)
        self._dequeue(oldest)
        for length in sorted(self._by_length, key=lambda length: abs(length - len(oldest.tokens))):
            low, high = min(shortest, length), max(longest, length)
            room = BATCH_TOKENS // high - len(batch)
            if room > 0 and low >= _MIN_LENGTH_RATIO * high:
                shortest, longest = low, high
                for task in list(self._by_length[length])[:room]:
                    self._dequeue(task)
                    batch.append(task)
        return batch

    def _dequeue(self, task: EmbeddingTask) -> None:
        length = len(task.tokens)
        del self._waiting[task], self._by_length[length][task]
        if not self._by_length[length]:
            del self._by_length[length]
        self._waiting_tokens -= length

    def _start(self, request: ov.InferRequest, tasks: list[EmbeddingTask]) -> None:
        ids = np.zeros(self._batch_shape(len(tasks), max(len(task.tokens) for task in tasks)), np.int64)
        mask, types = np.zeros_like(ids), np.zeros_like(ids)
        for index, task in enumerate(tasks):
            ids[index, : len(task.tokens)] = task.tokens
            mask[index, : len(task.tokens)] = 1
            types[index, : len(task.token_types)] = task.token_types
        mask[len(tasks) :, 0] = 1  # a row that only fills the batch must still have a token to pool
        inputs = {"input_ids": ids, "attention_mask": mask}
        request.start_async(inputs | {"token_type_ids": types} if self._takes_token_types else inputs)
        self._running.update(tasks)
        self._started.append((request, tasks))


def _outcome(task: EmbeddingTask, vector: NDArray[np.float32], is_finite: bool) -> Outcome | RowError:
    if not is_finite:
        return RowError(ErrorCode.NUMERICAL_ERROR, "the model gave a vector that holds no numbers")
    if task.dimensions:
        vector = vector[: task.dimensions]
        vector = vector / (np.linalg.norm(vector) or 1)
    return Outcome(vector=vector.tobytes(), computed_tokens=len(task.tokens))
