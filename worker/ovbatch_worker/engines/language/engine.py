"""The engine for all that needs logits: scores, echo, alternatives, penalties, bias and JSON schemas."""

import math
import time

from ovbatch_core.errors import RowError
from ovbatch_worker.engines.base import Finished, LanguageTask, cache_too_small
from ovbatch_worker.engines.language.grammar import GrammarCompiler
from ovbatch_worker.engines.language.model_runner import ModelRunner
from ovbatch_worker.engines.language.prefix_cache import Prediction, PrefixCache
from ovbatch_worker.engines.language.sampler import Floats, likeliest
from ovbatch_worker.engines.language.scheduler import Scheduler
from ovbatch_worker.engines.language.task_state import TaskState
from ovbatch_worker.engines.stopping import Vocabulary

# The logits that the head may hold at once: 32 MB, and a few times that in its temporaries.
_HEAD_FLOATS = 8_000_000
# After a step this short, the next one runs while the caller assembles results and plans rows. After a longer one
# that would gain little, and a direct request would wait for two steps.
_SHORT_STEP_SECONDS = 0.1


class PrefixCacheEngine:
    def __init__(self, model: ModelRunner, vocabulary: Vocabulary, grammars: GrammarCompiler, step_tokens: int) -> None:
        self._model = model
        self._vocabulary = vocabulary
        self._grammars = grammars
        self._step_tokens = step_tokens
        self._head_rows = max(1, _HEAD_FLOATS // vocabulary.size)
        self._tree = PrefixCache(model.cache.block_count, model.cache.block_size)
        self._scheduler = Scheduler(self._tree, step_tokens)
        self._tasks: dict[LanguageTask, TaskState] = {}
        self._started: list[TaskState] | None = None  # the tasks of the step under way
        self._has_capacity = True
        # The first step packs the weights. If that fails here, the caller can still retry with a smaller cache.
        self.add(LanguageTask((0, 0), score_from=1))
        self.step()

    @property
    def is_busy(self) -> bool:
        return bool(self._tasks)

    @property
    def has_capacity(self) -> bool:
        return self._has_capacity or not self._tasks

    def add(self, task: LanguageTask) -> None:
        capacity = self._tree.block_count * self._tree.block_size
        if task.positions > capacity:
            raise cache_too_small(task, capacity)
        self._tasks[task] = TaskState(task, self._vocabulary, self._grammars)
        self._has_capacity = False

    def cancel(self, task: LanguageTask) -> None:
        self._scheduler.release(self._tasks.pop(task).sequence)

    def step(self) -> Finished:
        began = time.perf_counter()
        started = self._start() if self._started is None else self._started
        self._started = None
        self._model.wait()
        states = [state for state in started if self._tasks.get(state.task) is state]
        self._score([state for state in states if state.ready_to_score()])
        self._generate([state for state in states if state.wants_token])
        finished: Finished = [(state.task, state.error or state.outcome()) for state in states if state.is_done]
        for state in [state for state in states if state.is_done]:
            self.cancel(state.task)
        if self._tasks and time.perf_counter() - began < _SHORT_STEP_SECONDS:
            self._started = self._start()
        return finished

    def _start(self) -> list[TaskState]:
        """Starts the model's body on the next tokens, and returns the tasks that may have come further."""
        admitted = self._admitted()
        active = [state for state in admitted if not state.is_done]
        # Beside an urgent task, others only go on decoding: their prompts would make each of its steps a long one.
        if active and active[0].task.is_urgent:
            active = [state for state in active if state.task.is_urgent or state.is_decoding]
        preemptible = (state.sequence for state in self._tasks.values())
        segments = self._scheduler.schedule([state.sequence for state in active], preemptible)
        if segments:
            self._model.cache.copy(self._tree.take_copies())
            self._model.start(segments)
        is_full = sum(len(segment.tokens) for segment in segments) == self._step_tokens
        left = sum(state.sequence.remaining for state in admitted)
        self._has_capacity = len(admitted) == len(self._tasks) and (not is_full or left < 2 * self._step_tokens)
        return [state for state in admitted if state.sequence.reached or state.is_done]

    def _admitted(self) -> list[TaskState]:
        """The oldest tasks, as far as the cache can take all that they may generate; more would evict each other."""
        admitted, blocks, previous, size = [], 0, None, self._tree.block_size
        for task, state in sorted(self._tasks.items(), key=lambda item: not item[0].is_urgent):
            if task.sampling:
                blocks += math.ceil(task.positions / size) - (state.shared_with(previous) // size if previous else 0)
                previous = task
            if blocks > self._tree.block_count:
                break
            admitted.append(state)
        return admitted

    def _score(self, states: list[TaskState]) -> None:
        """Runs the head for the logprobs that are not cached yet, then gives each task its scores."""
        wanted: dict[Prediction, set[int]] = {}
        ranks: dict[Prediction, int] = {}
        ready: list[tuple[TaskState, Prediction, int]] = []
        for state in states:
            alternatives = min(state.task.alternatives, self._vocabulary.size)
            for index in state.ready_to_score():
                prediction, token = self._prediction(state, index - 1), state.task.tokens[index]
                if token not in prediction.logprobs or len(prediction.ranking) < alternatives:
                    if prediction not in wanted and len(wanted) == self._step_tokens:
                        break
                    wanted.setdefault(prediction, set()).add(token)
                    ranks[prediction] = max(ranks.get(prediction, 0), alternatives)
                ready.append((state, prediction, token))
        predictions = list(wanted)
        for start in range(0, len(predictions), self._head_rows):
            chunk = predictions[start : start + self._head_rows]
            outputs = self._model.logits([prediction.slot for prediction in chunk])
            for prediction, logits, log_sum in zip(chunk, *outputs, strict=True):
                _cache_logprobs(prediction, logits, log_sum, wanted[prediction], ranks[prediction])
        for state, prediction, token in ready:
            state.add_score(prediction, token)
            state.next_scored += 1

    def _generate(self, ready: list[TaskState]) -> None:
        for start in range(0, len(ready), self._head_rows):
            chunk = ready[start : start + self._head_rows]
            slots = [self._tree.slot(state.sequence.path[-1], state.sequence.reached - 1) for state in chunk]
            for state, logits, log_sum in zip(chunk, *self._model.logits(slots), strict=True):
                try:
                    token = state.generate(logits, log_sum)
                except RowError as error:
                    state.error = error
                    continue
                if state.scores_generated:
                    prediction = self._prediction(state, state.sequence.reached - 1)
                    _cache_logprobs(prediction, logits, log_sum, {token}, state.task.alternatives)
                    state.add_score(prediction, token)
                state.report_progress()

    def _prediction(self, state: TaskState, position: int) -> Prediction:
        return self._tree.prediction(state.sequence.block_at(position), position)


def _cache_logprobs(
    prediction: Prediction, logits: Floats, log_sum: float, tokens: set[int], alternatives: int
) -> None:
    if len(prediction.ranking) < max(alternatives, 1):
        prediction.ranking = tuple(likeliest(logits, max(alternatives, 1)).tolist())
    # A token keeps the first value found for it, so it has the same float as a choice and as an alternative.
    for token in (*tokens, *prediction.ranking):
        prediction.logprobs.setdefault(token, min(float(logits[token] - log_sum), 0.0))
