"""How a window's rows are ordered and cut into shards, without a model or a tokenizer."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from ovbatch_core.domain.jobs import JobOptions
from ovbatch_core.domain.requests import (
    ChatRequest,
    CompletionRequest,
    EmbeddingRequest,
    Prompt,
    Request,
    ScoreRequest,
    TextRequest,
    request_key,
)

# About 15 s of work for a model of 135M parameters on two cores: little to lose in a crash, and cheap to record.
SHARD_TOKENS = 6_000
_CHARACTERS_PER_TOKEN = 4
# Embedding models are far smaller than language models, and batch better the more lengths they can sort.
_EMBEDDING_COST = 0.3
# What a result takes in memory while it is exported.
_VECTOR_BYTES = 4096
_TOKEN_BYTES = 8
_LOGPROB_BYTES = 600


class Cost(NamedTuple):
    """A request's place in the order and its cost."""

    request: Request
    prefix: str  # the text that it may share with its neighbours
    prefix_tokens: float
    own_tokens: float


def estimate(request: Request) -> Cost:
    match request:
        case TextRequest():
            return Cost(request, request.text, 0, _EMBEDDING_COST * _tokens(request.text))
        case EmbeddingRequest(inputs=inputs):
            return Cost(request, _as_text(inputs[0]), 0, _EMBEDDING_COST * sum(map(_tokens, inputs)))
        case CompletionRequest(prompts=prompts, sampling=sampling):
            others = sum(map(_tokens, prompts[1:]))
            return _sharing(request, prompts[0], others + _most(sampling.max_tokens) * sampling.n * len(prompts))
        case ChatRequest(messages=messages, sampling=sampling):
            text = "\n".join(message["content"] for message in messages)
            return _sharing(request, text, _most(sampling.max_tokens) * sampling.n)
        case ScoreRequest(context=context, continuations=continuations):
            return _sharing(request, context, sum(map(_tokens, continuations)))


def result_bytes(cost: Cost, options: JobOptions) -> float:
    """A short row can have a long answer: thousands of vectors, or twenty alternatives for each token."""
    match cost.request:
        case TextRequest() if options.chunk:
            return _VECTOR_BYTES * (1 + _tokens(cost.prefix) / max(options.chunk - options.overlap, 1))
        case TextRequest():
            return _VECTOR_BYTES
        case EmbeddingRequest(inputs=inputs):
            return _VECTOR_BYTES * len(inputs)
        case CompletionRequest(sampling=sampling) | ChatRequest(sampling=sampling) if sampling.logprobs is not None:
            return _LOGPROB_BYTES * (1 + sampling.logprobs) * (cost.own_tokens + cost.prefix_tokens * sampling.n)
    return _TOKEN_BYTES * cost.own_tokens


def plan_shards(estimates: Sequence[Cost], budget: float = SHARD_TOKENS) -> Iterator[list[int]]:
    """Each shard as indexes into `estimates`. Requests with a common prefix are neighbours, and pay for it once."""
    shard: list[int] = []
    spent = 0.0
    for twins in _identical(estimates):
        request = estimates[twins[0]]
        cost = _cost(request, estimates[shard[-1]] if shard else None)
        if shard and spent + cost > budget:
            yield shard
            shard, spent, cost = [], 0.0, _cost(request, None)
        shard += twins
        spent += cost
    if shard:
        yield shard


def _identical(estimates: Sequence[Cost]) -> Iterator[list[int]]:
    """The requests in the order of their prefixes, in groups that a runner computes once."""
    prefix = [request.prefix for request in estimates].__getitem__
    for _, run in groupby(sorted(range(len(estimates)), key=prefix), key=prefix):
        indexes = list(run)
        # A key costs more than all the rest, and only requests with one prefix can have the same.
        if len(indexes) == 1:
            yield indexes
            continue
        groups: dict[bytes | int, list[int]] = {}
        for index in indexes:
            groups.setdefault(request_key(estimates[index].request) or index, []).append(index)
        yield from groups.values()


def _cost(request: Cost, previous: Cost | None) -> float:
    shared = 0.0
    if previous and request.prefix and request.prefix_tokens:
        shared = _common_length(previous.prefix, request.prefix) / len(request.prefix)
    return request.own_tokens + request.prefix_tokens * (1 - shared)


def _common_length(one: str, other: str) -> int:
    """By halving, since a shared passage can have thousands of characters and Python is slow to walk them."""
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if one[low:middle] == other[low:middle] else (low, middle - 1)
    return low


def _most(max_tokens: int) -> int:
    """JSON can hold a number that no float can."""
    return min(max_tokens, 2**31)


def _sharing(request: Request, prompt: Prompt, own_tokens: float) -> Cost:
    return Cost(request, _as_text(prompt), _tokens(prompt), own_tokens)


def _as_text(prompt: Prompt) -> str:
    return prompt if isinstance(prompt, str) else " ".join(map(str, prompt))


def _tokens(prompt: Prompt) -> float:
    return 1 + len(prompt) / _CHARACTERS_PER_TOKEN if isinstance(prompt, str) else len(prompt)
