"""The engine for all that needs logits: scores, echo, alternatives, penalties, bias and JSON schemas."""

import math

from ovbatch_core.errors import ErrorCode, RowError
from ovbatch_worker.engines.base import Finished, LanguageTask, Outcome, TokenScore, cache_too_small
from ovbatch_worker.engines.language.grammar import Constraint, Constraints
from ovbatch_worker.engines.language.model_runner import ModelRunner
from ovbatch_worker.engines.language.prefix_cache import Node, PrefixCache
from ovbatch_worker.engines.language.sampler import Floats, Sampler, likeliest
from ovbatch_worker.engines.language.scheduler import Scheduler, Sequence
from ovbatch_worker.engines.stopping import Completion, Vocabulary

# The logits that the head may hold at once: 32 MB, and a few times that in its temporaries.
_HEAD_FLOATS = 8_000_000
_NOT_A_NUMBER = "the model gave a logprob that is not a number"


class _Progress:
    """How far one task is."""

    def __init__(self, task: LanguageTask, vocabulary: Vocabulary, constraints: Constraints) -> None:
        self.task = task
        # A text that is scored whole may hold a context, and does not say where that ends.
        ending_from = None if task.score_from == 1 else task.score_from
        self.sequence = Sequence(list(task.tokens if task.sampling else task.tokens[:-1]), ending_from)
        self.next_scored = task.score_from or len(task.tokens)
        self.scores: list[TokenScore] = []
        self.completion = Completion(task.sampling, vocabulary) if task.sampling else None
        self.sampler = Sampler(task.sampling, task.tokens) if task.sampling else None
        self.constraint: Constraint | None = None
        if self.completion and task.sampling and task.sampling.json_schema:
            self.constraint = constraints.start(task.sampling.json_schema, task.preamble, self.completion.end_tokens)
        self.error: RowError | None = None

    def generate(self, logits: Floats, log_sum: float) -> int:
        """Chooses the next token, and adds it to the text."""
        completion, constraint = self.completion, self.constraint
        assert completion is not None
        assert self.sampler is not None
        if not math.isfinite(log_sum):
            raise RowError(ErrorCode.NUMERICAL_ERROR, _NOT_A_NUMBER)
        token = self.sampler.choose(logits, completion.tokens, constraint.allowed() if constraint else None)
        if constraint:
            constraint.push(token)
        completion.push(token, is_last=bool(constraint and constraint.is_complete))
        if completion.finish_reason is None:
            self.sequence.tokens.append(token)
        return token

    def scorable(self) -> range:
        """The indexes of the prompt's tokens that wait for a score and whose predecessors are computed."""
        return range(self.next_scored, min(len(self.sequence.path) + 1, len(self.task.tokens)))

    @property
    def wants_token(self) -> bool:
        is_scored = self.next_scored == len(self.task.tokens)
        return self.completion is not None and is_scored and not self.sequence.remaining

    @property
    def is_done(self) -> bool:
        has_ended = self.completion is None or self.completion.finish_reason is not None
        return self.error is not None or (has_ended and self.next_scored == len(self.task.tokens))


class PrefixCacheEngine:
    def __init__(self, model: ModelRunner, vocabulary: Vocabulary, constraints: Constraints, step_tokens: int) -> None:
        self._model = model
        self._vocabulary = vocabulary
        self._constraints = constraints
        self._step_tokens = step_tokens
        self._head_rows = max(1, _HEAD_FLOATS // vocabulary.size)
        self._tree = PrefixCache(model.cache.block_count, model.cache.block_size)
        self._scheduler = Scheduler(self._tree, step_tokens)
        self._tasks: dict[LanguageTask, _Progress] = {}
        self._has_capacity = True
        # OpenVINO packs the weights at the first step, and a failure then could not be met with a smaller cache.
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
        self._tasks[task] = _Progress(task, self._vocabulary, self._constraints)
        self._has_capacity = False

    def cancel(self, task: LanguageTask) -> None:
        self._scheduler.leave(self._tasks.pop(task).sequence)

    def step(self) -> Finished:
        admitted = self._admitted()
        # Beside an urgent task, others only go on decoding: their prompts would make each of its steps a long one.
        has_urgent = bool(admitted) and admitted[0].task.is_urgent
        movers = [each for each in admitted if not has_urgent or each.task.is_urgent or each.sequence.remaining == 1]
        runs = self._scheduler.schedule([progress.sequence for progress in movers])
        if runs:
            self._model.cache.copy(self._tree.take_copies())
            self._model.feed(runs)
            for run in runs:
                for node in run.nodes:
                    node.is_computed = True
        self._score(admitted)
        self._generate([progress for progress in admitted if progress.wants_token])
        finished: Finished = [(progress.task, _outcome(progress)) for progress in admitted if progress.is_done]
        for progress in admitted:
            if progress.is_done:
                self.cancel(progress.task)
        was_full = sum(len(run.nodes) for run in runs) == self._step_tokens
        all_admitted = len(admitted) - len(finished) == len(self._tasks)
        left = sum(progress.sequence.remaining for progress in self._tasks.values())
        self._has_capacity = all_admitted and (not was_full or left < 2 * self._step_tokens)
        return finished

    def _admitted(self) -> list[_Progress]:
        """The oldest tasks, as far as the cache can take all that they may generate; more would evict each other."""
        admitted, blocks = [], 0
        for task, progress in sorted(self._tasks.items(), key=lambda item: not item[0].is_urgent):
            if task.sampling:
                blocks += math.ceil(task.positions / self._tree.block_size)
            if blocks > self._tree.block_count:
                break
            admitted.append(progress)
        return admitted

    def _score(self, admitted: list[_Progress]) -> None:
        """Runs the head where the tree does not know a wanted logprob yet, then hands each task its scores."""
        wanted: dict[Node, set[int]] = {}
        ranks: dict[Node, int] = {}
        for progress in admitted:
            for index in progress.scorable():
                node, token = progress.sequence.path[index - 1], progress.task.tokens[index]
                if not self._knows(node, token, progress.task) and (node in wanted or len(wanted) < self._step_tokens):
                    wanted.setdefault(node, set()).add(token)
                    ranks[node] = max(ranks.get(node, 0), progress.task.alternatives)
        nodes = list(wanted)
        for start in range(0, len(nodes), self._head_rows):
            chunk = nodes[start : start + self._head_rows]
            for node, logits, log_sum in zip(chunk, *self._model.logits_after(chunk), strict=True):
                _remember(node, logits, log_sum, wanted[node], ranks[node])
        for progress in admitted:
            for index in progress.scorable():
                node, token = progress.sequence.path[index - 1], progress.task.tokens[index]
                if not self._knows(node, token, progress.task):
                    break
                _record(progress, node, token)
                progress.next_scored += 1

    def _generate(self, ready: list[_Progress]) -> None:
        for start in range(0, len(ready), self._head_rows):
            chunk = ready[start : start + self._head_rows]
            tips = [progress.sequence.path[-1] for progress in chunk]
            for progress, tip, logits, log_sum in zip(chunk, tips, *self._model.logits_after(tips), strict=True):
                try:
                    token = progress.generate(logits, log_sum)
                except RowError as error:
                    progress.error = error
                else:
                    _remember(tip, logits, log_sum, {token}, progress.task.alternatives)
                    _record(progress, tip, token)

    def _knows(self, node: Node, token: int, task: LanguageTask) -> bool:
        return token in node.logprobs and len(node.ranking) >= min(task.alternatives, self._vocabulary.size)


def _remember(node: Node, logits: Floats, log_sum: float, tokens: set[int], alternatives: int) -> None:
    if len(node.ranking) < max(alternatives, 1):
        node.ranking = tuple(likeliest(logits, max(alternatives, 1)).tolist())
    # A token keeps the first value found for it, so it has the same float as a choice and as an alternative.
    for token in (*tokens, *node.ranking):
        node.logprobs.setdefault(token, min(float(logits[token] - log_sum), 0.0))


def _record(progress: _Progress, node: Node, token: int) -> None:
    logprob = node.logprobs[token]
    alternatives = tuple((other, node.logprobs[other]) for other in node.ranking[: progress.task.alternatives])
    progress.scores.append(TokenScore(token, logprob, logprob >= node.logprobs[node.ranking[0]], alternatives))
    if not math.isfinite(logprob):
        progress.error = RowError(ErrorCode.NUMERICAL_ERROR, _NOT_A_NUMBER)


def _outcome(progress: _Progress) -> Outcome | RowError:
    if progress.error:
        return progress.error
    sequence, completion = progress.sequence, progress.completion
    return Outcome(
        scores=tuple(progress.scores),
        generated=tuple(completion.tokens) if completion else (),
        text=completion.text if completion else "",
        finish_reason=(completion and completion.finish_reason) or "length",
        is_cut=completion is None or completion.is_cut,
        computed_tokens=sequence.computed,
        shared_tokens=max(len(sequence.tokens) - sequence.computed, 0),
    )
