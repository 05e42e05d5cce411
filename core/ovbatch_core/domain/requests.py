"""What a row asks of a model, whichever shape the row came in."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ovbatch_core.domain.jobs import JobOptions
from ovbatch_core.domain.questions import Question
from ovbatch_core.domain.tools import Tool, ToolUse

Tokens = tuple[int, ...]
Prompt = str | Tokens

_CHARACTERS_PER_TOKEN = 4
# Embedding models are far smaller than language models, and batch better the more lengths they can sort.
_EMBEDDING_COST = 0.3
# What a result takes in memory while it is exported.
_VECTOR_BYTES = 4096
_TOKEN_BYTES = 8
_LOGPROB_BYTES = 600


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How to choose tokens, and when to stop."""

    max_tokens: int
    max_tokens_is_default: bool = False  # a limit that the row did not ask for shrinks to fit the context
    max_tokens_field: str = field(default="max_tokens", repr=False, compare=False)  # as the row names it, for errors
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    min_p: float = 0.0
    seed: int | None = None
    n: int = 1
    stop: tuple[str, ...] = ()
    stop_token_ids: Tokens = ()
    ignore_eos: bool = False
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None  # the number of alternatives; None asks for no logprobs at all
    json_schema: str | None = None
    needs_whole_json: bool = False  # JSON that is cut off is the row's error, where OpenAI would return it

    @property
    def adjusts_logits(self) -> bool:
        """By one of OpenAI's options."""
        return bool(self.presence_penalty or self.frequency_penalty or self.logit_bias)

    @property
    def needs_logits(self) -> bool:
        """Whether it is more than plain generation."""
        return bool(self.adjusts_logits or self.json_schema or self.logprobs is not None)


class Cost(NamedTuple):
    """An estimate that needs no tokenizer, by which requests are ordered and cut into shards."""

    prefix: str  # the text that the request may share with its neighbours
    prefix_tokens: float
    own_tokens: float
    result_bytes: float  # a short row can have a long answer: thousands of vectors, or logprobs for each token

    @classmethod
    def after(cls, prefix: Prompt, own_tokens: float) -> "Cost":
        return cls(_as_text(prefix), estimate_tokens(prefix), own_tokens, _TOKEN_BYTES * own_tokens)


class Request(ABC):
    """A frozen dataclass. A field that cannot change the answer is left out of its repr, and so of its cache key."""

    takes_tools = False
    has_composed_prompt = False  # ovbatch words it, so the user has not seen it

    @abstractmethod
    def cost(self, options: JobOptions) -> Cost: ...

    def input_cost(self, options: JobOptions) -> Cost:
        """Without the tokens that it may generate."""
        return self.cost(options)

    def cache_key(self) -> bytes | None:
        """Equal for requests that one model answers alike. None where each run gives another answer."""
        return hashlib.blake2b(repr(self).encode(), digest_size=16).digest()

    @property
    def json_schema(self) -> str | None:
        return None

    @property
    def tools(self) -> tuple[Tool, ...]:
        return ()


class GenerationRequest(Request):
    sampling: Sampling

    def input_cost(self, options: JobOptions) -> Cost:
        return self.cost(options)._replace(own_tokens=0)

    def cache_key(self) -> bytes | None:
        is_random = self.sampling.temperature and self.sampling.max_tokens and self.sampling.seed is None
        return None if is_random else super().cache_key()

    @property
    def json_schema(self) -> str | None:
        return self.sampling.json_schema

    @property
    def needs_logits(self) -> bool:
        return self.sampling.needs_logits

    def _cost_of(self, first: Prompt, *others: Prompt) -> Cost:
        sampling = self.sampling
        generated = min(sampling.max_tokens, 2**31) * sampling.n  # JSON can hold a number that no float can
        cost = Cost.after(first, sum(map(estimate_tokens, others)) + generated * (1 + len(others)))
        if sampling.logprobs is None:
            return cost
        positions = cost.own_tokens + cost.prefix_tokens * sampling.n
        return cost._replace(result_bytes=_LOGPROB_BYTES * (1 + sampling.logprobs) * positions)


@dataclass(frozen=True)
class CompletionRequest(GenerationRequest):
    """Continue each prompt."""

    prompts: tuple[Prompt, ...]
    sampling: Sampling
    echo: bool = False
    input_field: str = field(default="prompt", repr=False, compare=False)  # as the row names it, for errors

    def cost(self, options: JobOptions) -> Cost:
        return self._cost_of(*self.prompts)


@dataclass(frozen=True)
class ChatRequest(GenerationRequest):
    """Answer a conversation, put into the model's own template."""

    messages: tuple[Mapping[str, Any], ...]
    sampling: Sampling
    template_arguments: Mapping[str, Any] = field(default_factory=dict)
    input_field: str = field(default="messages", repr=False, compare=False)
    effort_field: str | None = None  # the field that insists on reasoning or on none, which a model may not offer
    tool_use: ToolUse | None = None

    takes_tools = True

    def cost(self, options: JobOptions) -> Cost:
        # Templates put the tools first, so rows with the same ones share a prefix.
        tools = (f"{tool.name} {tool.description} {tool.parameters}" for tool in self.tools)
        return self._cost_of("\n".join([*tools, *(message["content"] for message in self.messages)]))

    @property
    def tools(self) -> tuple[Tool, ...]:
        return self.tool_use.tools if self.tool_use else ()

    @property
    def needs_logits(self) -> bool:
        return self.sampling.needs_logits or bool(self.tool_use and self.tool_use.needs_grammar)


@dataclass(frozen=True)
class ScoreRequest(Request):
    """Give the logprob of each continuation after the context."""

    context: Prompt
    continuations: tuple[Prompt, ...]

    def cost(self, options: JobOptions) -> Cost:
        return Cost.after(self.context, sum(map(estimate_tokens, self.continuations)))


@dataclass(frozen=True)
class EmbeddingRequest(Request):
    """Give a vector for each input."""

    inputs: tuple[Prompt, ...]
    dimensions: int | None = None

    def cost(self, options: JobOptions) -> Cost:
        tokens = sum(map(estimate_tokens, self.inputs))
        return Cost(_as_text(self.inputs[0]), 0, _EMBEDDING_COST * tokens, _VECTOR_BYTES * len(self.inputs))


@dataclass(frozen=True)
class TextRequest(Request):
    """A bare text: an embedding model embeds it, a classifier labels it, and a language model scores it whole."""

    text: str
    dimensions: int | None = None
    input_field: str = field(default="text", repr=False, compare=False)

    def cost(self, options: JobOptions) -> Cost:
        tokens = estimate_tokens(self.text)
        vectors = 1 + tokens / max(options.chunk - options.overlap, 1) if options.chunk else 1
        return Cost(self.text, 0, _EMBEDDING_COST * tokens, _VECTOR_BYTES * vectors)


@dataclass(frozen=True)
class DecisionRequest(Request):
    """Give the logprob of each label of each question about a text."""

    text: str
    questions: tuple[Question, ...]
    system: str | None = None
    input_field: str = field(default="text", repr=False, compare=False)

    has_composed_prompt = True

    def cost(self, options: JobOptions) -> Cost:
        # A question is asked, and repeated to begin the reply. Each label counts as a token.
        asked = (2 * estimate_tokens(question.instructions) + len(question.labels) for question in self.questions)
        return Cost.after(self.text, sum(asked))


@dataclass(frozen=True)
class RerankRequest(Request):
    """Give the relevance of each document: to one query, or to a query of its own."""

    queries: tuple[str, ...]
    documents: tuple[str, ...]
    instruction: str | None = None
    use_activation: bool = True
    max_length: int | None = None  # of a pair, where that is below the model's
    max_document_tokens: int | None = None

    def cost(self, options: JobOptions) -> Cost:
        # A cross-encoder shares nothing: it reads the query again with each document.
        queries = sum(map(estimate_tokens, self.queries)) * len(self.documents) / len(self.queries)
        tokens = queries + sum(map(estimate_tokens, self.documents))
        return Cost(self.queries[0], 0, _EMBEDDING_COST * tokens, _TOKEN_BYTES * tokens)


@dataclass(frozen=True)
class ClassifyRequest(Request):
    """Give a classifier's score for each of its labels, for each input."""

    inputs: tuple[Prompt, ...]
    use_activation: bool = True
    max_length: int | None = None

    def cost(self, options: JobOptions) -> Cost:
        return EmbeddingRequest(self.inputs).cost(options)


def estimate_tokens(prompt: Prompt) -> float:
    return 1 + len(prompt) / _CHARACTERS_PER_TOKEN if isinstance(prompt, str) else len(prompt)


def _as_text(prompt: Prompt) -> str:
    return prompt if isinstance(prompt, str) else " ".join(map(str, prompt))
