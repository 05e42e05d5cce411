"""How a window's rows are ordered and cut into shards, without a model or a tokenizer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from os.path import commonprefix

from ovbatch_core.requests import Chat, Complete, Embed, Prompt, Request, Score, Text

# About 15 s of work for a model of 135M parameters on two cores: little to lose in a crash, and cheap to record.
SHARD_TOKENS = 6_000
_CHARACTERS_PER_TOKEN = 4
# Embedding models are far smaller than language models, and batch better the more lengths they can sort.
_EMBEDDING_COST = 0.3


@dataclass(frozen=True)
class Estimate:
    """A request's place in the order and its cost."""

    prefix: str  # the text that it may share with its neighbours
    prefix_tokens: float
    own_tokens: float


def estimate(request: Request) -> Estimate:
    match request:
        case Complete(prompts=prompts, sampling=sampling):
            others = sum(map(_tokens, prompts[1:]))
            return _sharing(prompts[0], others + sampling.max_tokens * sampling.n * len(prompts))
        case Chat(messages=messages, sampling=sampling):
            text = "\n".join(message["content"] for message in messages)
            return _sharing(text, sampling.max_tokens * sampling.n)
        case Score(context=context, continuations=continuations):
            return _sharing(context, sum(map(_tokens, continuations)))
        case Embed(inputs=inputs):
            return Estimate(_as_text(inputs[0]), 0, _EMBEDDING_COST * sum(map(_tokens, inputs)))
        case Text(text=text):
            return Estimate(text, 0, _EMBEDDING_COST * _tokens(text))


def plan_shards(estimates: Sequence[Estimate], budget: float = SHARD_TOKENS) -> Iterator[list[int]]:
    """Each shard as indexes into `estimates`. Requests with a common prefix are neighbours, and pay for it once."""
    shard: list[int] = []
    spent = 0.0
    for index in sorted(range(len(estimates)), key=lambda index: estimates[index].prefix):
        cost = _cost(estimates[index], estimates[shard[-1]] if shard else None)
        if shard and spent + cost > budget:
            yield shard
            shard, spent, cost = [], 0.0, _cost(estimates[index], None)
        shard.append(index)
        spent += cost
    if shard:
        yield shard


def _cost(request: Estimate, previous: Estimate | None) -> float:
    shared = 0.0
    if previous and request.prefix and request.prefix_tokens:
        shared = len(commonprefix([previous.prefix, request.prefix])) / len(request.prefix)  # noqa: RUF071
    return request.own_tokens + request.prefix_tokens * (1 - shared)


def _sharing(prompt: Prompt, own_tokens: float) -> Estimate:
    return Estimate(_as_text(prompt), _tokens(prompt), own_tokens)


def _as_text(prompt: Prompt) -> str:
    return prompt if isinstance(prompt, str) else " ".join(map(str, prompt))


def _tokens(prompt: Prompt) -> float:
    return 1 + len(prompt) / _CHARACTERS_PER_TOKEN if isinstance(prompt, str) else len(prompt)
