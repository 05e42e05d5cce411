"""What a row asks of a model, whichever shape the row came in."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

Tokens = tuple[int, ...]
Prompt = str | Tokens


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


@dataclass(frozen=True)
class CompletionRequest:
    """Continue each prompt."""

    prompts: tuple[Prompt, ...]
    sampling: Sampling
    echo: bool = False
    input_field: str = field(default="prompt", repr=False, compare=False)  # as the row names it, for errors


@dataclass(frozen=True)
class ChatRequest:
    """Answer a conversation, put into the model's own template."""

    messages: tuple[Mapping[str, str], ...]
    sampling: Sampling
    template_arguments: Mapping[str, Any] = field(default_factory=dict)
    input_field: str = field(default="messages", repr=False, compare=False)  # as the row names it, for errors


@dataclass(frozen=True)
class ScoreRequest:
    """Give the logprob of each continuation after the context."""

    context: Prompt
    continuations: tuple[Prompt, ...]
    gold: int | None = field(default=None, repr=False)  # the right continuation's index; no part of the question


@dataclass(frozen=True)
class EmbeddingRequest:
    """Give a vector for each input."""

    inputs: tuple[Prompt, ...]
    dimensions: int | None = None


@dataclass(frozen=True)
class TextRequest:
    """A bare text: an embedding model embeds it, and a language model scores it whole."""

    text: str
    dimensions: int | None = None
    input_field: str = field(default="text", repr=False, compare=False)  # as the row names it, for errors


Request = CompletionRequest | ChatRequest | ScoreRequest | EmbeddingRequest | TextRequest


def schema_of(request: Request) -> str | None:
    return request.sampling.json_schema if isinstance(request, CompletionRequest | ChatRequest) else None


def request_key(request: Request) -> bytes | None:
    """Equal for requests that one model answers alike. None for a request that is sampled with no seed."""
    if isinstance(request, CompletionRequest | ChatRequest):
        sampling = request.sampling
        if sampling.temperature and sampling.max_tokens and sampling.seed is None:
            return None
    return hashlib.blake2b(repr(request).encode(), digest_size=16).digest()
