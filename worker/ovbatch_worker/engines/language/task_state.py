"""One task in the prefix cache engine: its sequence, and the scores and tokens that it has so far."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ovbatch_core.errors import ErrorCode, RowError
from ovbatch_worker.engines.base import LanguageTask, Outcome, TokenScore
from ovbatch_worker.engines.language.grammar import Constraint, GrammarCompiler
from ovbatch_worker.engines.language.prefix_cache import Prediction
from ovbatch_worker.engines.language.sampler import Floats, Sampler
from ovbatch_worker.engines.language.scheduler import Sequence, common_length
from ovbatch_worker.engines.stopping import Completion, Vocabulary

_NOT_A_NUMBER = "the model gave a logprob that is not a number"


class TaskState:
    def __init__(self, task: LanguageTask, vocabulary: Vocabulary, grammars: GrammarCompiler) -> None:
        self.task = task
        # A text that is scored whole may hold a context, and does not say where that ends.
        continuation_from = None if task.score_from == 1 else task.score_from
        self.sequence = Sequence(list(task.tokens if task.sampling else task.tokens[:-1]), continuation_from)
        self.next_scored = task.score_from or len(task.tokens)
        self.scores: list[TokenScore] = []
        self.error: RowError | None = None
        self.scores_generated = bool(task.sampling and task.sampling.logprobs is not None)
        self._completion = Completion(task.sampling, vocabulary.showing(task.shown_tokens)) if task.sampling else None
        self._sampler = Sampler(task.sampling, task.tokens) if task.sampling else None
        self._constraint: Constraint | None = None
        self._allowed: NDArray[np.bool_] | None = None  # as the next token
        self._has_sampled = False
        self._last_compared: tuple[LanguageTask | None, int] = (None, 0)
        if self._completion and task.is_constrained:
            self._constraint = grammars.start(task, self._completion.end_tokens)
            self._push_forced_tokens()

    @property
    def is_decoding(self) -> bool:
        """Whether its next step is a short one."""
        return self.sequence.remaining == 1 or (self._has_sampled and self.sequence.reached >= len(self.task.tokens))

    @property
    def wants_token(self) -> bool:
        is_scored = self.next_scored == len(self.task.tokens)
        return is_scored and not self.sequence.remaining and not self.is_done

    @property
    def is_done(self) -> bool:
        has_ended = self._completion is None or self._completion.finish_reason is not None
        return self.error is not None or (has_ended and self.next_scored == len(self.task.tokens))

    def shared_with(self, other: LanguageTask) -> int:
        """How many tokens the two prompts begin with alike."""
        if self._last_compared[0] is not other:
            self._last_compared = (other, common_length(self.task.tokens, other.tokens))
        return self._last_compared[1]

    def ready_to_score(self) -> range:
        """The indexes of the prompt's tokens that wait for a score and whose predecessors are computed."""
        return range(self.next_scored, min(self.sequence.reached + 1, len(self.task.tokens)))

    def add_score(self, prediction: Prediction, token: int) -> None:
        logprobs, ranking = prediction.logprobs, prediction.ranking
        alternatives = tuple((other, logprobs[other]) for other in ranking[: self.task.alternatives])
        self.scores.append(TokenScore(token, logprobs[token], logprobs[token] >= logprobs[ranking[0]], alternatives))
        if not math.isfinite(logprobs[token]):
            self.error = RowError(ErrorCode.NUMERICAL_ERROR, _NOT_A_NUMBER)

    def generate(self, logits: Floats, log_sum: float) -> int:
        """Chooses the next token, and adds it to the text."""
        assert self._completion is not None
        assert self._sampler is not None
        if not math.isfinite(log_sum):
            raise RowError(ErrorCode.NUMERICAL_ERROR, _NOT_A_NUMBER)
        token = self._sampler.choose(logits, self._completion.tokens, self._allowed)
        self._has_sampled = True
        self._push(token)
        self._push_forced_tokens()
        return token

    def report_progress(self) -> None:
        if self.task.on_progress and self._completion and not self.is_done:
            self.task.on_progress(self._completion.progress(self.scores))

    def outcome(self) -> Outcome:
        computed = self.sequence.computed
        shared = max(self.sequence.reached - computed, 0)
        if self._completion is None:
            return Outcome(scores=tuple(self.scores), computed_tokens=computed, shared_tokens=shared)
        outcome = self._completion.outcome()
        return replace(outcome, scores=tuple(self.scores), computed_tokens=computed, shared_tokens=shared)

    def _push(self, token: int) -> None:
        completion, constraint = self._completion, self._constraint
        assert completion is not None
        if constraint:
            constraint.push(token)
        completion.push(token, is_last=bool(constraint and constraint.is_complete))
        if completion.finish_reason is None:
            self.sequence.tokens.append(token)

    def _push_forced_tokens(self) -> None:
        """A token that the grammar leaves no choice about needs no step of its own, unless its logprob is wanted."""
        while self._constraint and self._completion and self._completion.finish_reason is None:
            self._allowed = self._constraint.allowed()
            if self.scores_generated or np.count_nonzero(self._allowed) > 1:
                return
            self._push(int(self._allowed.argmax()))
