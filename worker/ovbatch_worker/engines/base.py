"""The interface of an engine: the tasks that go in, and the outcomes that come out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, TypeVar

from ovbatch_core.domain.requests import Sampling, Tokens
from ovbatch_core.domain.results import FinishReason, Likelihood
from ovbatch_core.errors import ErrorCode, RowError

_SAMPLING_EPSILON = 1e-5  # dividing by a lower temperature overflows, and would choose the same tokens

Preamble = Literal["nothing", "space", "optional_reasoning", "open_reasoning"]
"""What the model may write before JSON or calls. With `open_reasoning`, the prompt has already opened <think>."""


@dataclass(frozen=True, eq=False)
class LanguageTask:
    """Score a sequence's tokens, continue it, or both. Tasks compare by identity, so they can be dict keys."""

    tokens: Tokens
    score_from: int | None = None  # the index of the first token to score, at least 1
    sampling: Sampling | None = None  # for one choice, with a seed, and with at least one token to generate
    alternatives: int = 0
    is_urgent: bool = False  # part of a direct request, so it goes before batch work
    avoids_pipeline: bool = False  # plain generation, in a job that runs on the prefix cache engine
    preamble: Preamble = "nothing"
    grammar: str | None = None  # Lark rules that define `answer`, in place of the sampling's JSON schema
    shown_tokens: frozenset[int] = frozenset()  # special tokens that count as text, since they mark tool calls
    on_progress: "Callable[[PartialText], None] | None" = None  # called after each token but the last

    @property
    def is_constrained(self) -> bool:
        return bool(self.grammar or (self.sampling and self.sampling.json_schema))

    @property
    def positions(self) -> int:
        """How many tokens can go through the model. The last one is only predicted, never fed."""
        return len(self.tokens) + (self.sampling.max_tokens if self.sampling else 0) - 1


@dataclass(frozen=True, eq=False)
class EmbeddingTask:
    """Give one vector for a sequence: its embedding, or a classifier's logits."""

    tokens: Tokens
    dimensions: int | None = None
    token_types: Tokens = ()  # which text of a pair each token belongs to; none stands for zeros
    is_urgent: bool = False


Task = LanguageTask | EmbeddingTask


@dataclass(frozen=True)
class TokenScore:
    token: int
    logprob: float
    is_greedy: bool
    alternatives: tuple[tuple[int, float], ...]  # (token, logprob), best first


@dataclass(frozen=True)
class PartialText:
    """An unfinished generation. Its sequences are the engine's own, and go on growing."""

    text: str  # as far as no later token can change it
    tokens: Sequence[int]
    settled_tokens: int  # how many of the tokens lie wholly within that text
    scores: Sequence[TokenScore]  # as in an outcome

    @property
    def prompt_scores(self) -> tuple[TokenScore, ...]:
        return tuple(self.scores[: -len(self.tokens)])

    def generated_scores(self, span: slice) -> Sequence[TokenScore]:
        return self.scores[-len(self.tokens) :][span]


@dataclass(frozen=True, kw_only=True)
class Outcome:
    scores: tuple[TokenScore, ...] = ()  # from `score_from` on, and then the generated tokens' if asked for
    likelihood: Likelihood | None = None  # replaces `scores` where only their sum is wanted
    greedy_lead: float | None = None  # with that sum: the least lead of a scored token over the likeliest other one
    generated: Tokens = ()
    text: str = ""
    finish_reason: FinishReason = "length"
    is_cut: bool = True  # by the token limit or a stop string, before the text's own end
    vector: bytes = b""
    computed_tokens: int = 0
    shared_tokens: int = 0
    is_estimate: bool = False  # the two counts above are inferred, not counted


Finished = list[tuple[Task, Outcome | RowError]]
_Task = TypeVar("_Task", contravariant=True)


class Engine(Protocol[_Task]):
    def add(self, task: _Task) -> None:
        """Queues a task, or raises RowError for one that this engine can never run."""

    def step(self) -> Finished:
        """Does a short, bounded piece of work, and returns the tasks that it finished."""

    def cancel(self, task: _Task) -> None:
        """Forgets a task that has not finished."""

    @property
    def is_busy(self) -> bool:
        """Whether it holds a task."""

    @property
    def has_capacity(self) -> bool:
        """Whether its next steps would run part empty without more tasks."""


def is_greedy(sampling: Sampling) -> bool:
    """Whether the options leave only the likeliest token."""
    return (
        sampling.temperature < _SAMPLING_EPSILON
        or sampling.top_k == 1
        or sampling.top_p < _SAMPLING_EPSILON
        or sampling.min_p == 1
    )


def cache_too_small(task: LanguageTask, capacity: int) -> RowError:
    message = f"the request needs a cache of {task.positions:,} tokens and the worker's holds {capacity:,}"
    return RowError(ErrorCode.CACHE_TOO_SMALL, f"{message}; lower max_tokens or raise --cache-gb")
