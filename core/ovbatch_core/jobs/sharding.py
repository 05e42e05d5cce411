"""Orders a window's requests so that common prefixes are neighbours, and cuts them into shards."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from ovbatch_core.domain.requests import Cost, Request

# About 15 s of work for a model of 135M parameters on two cores: little to lose in a crash, and cheap to record.
SHARD_TOKENS = 6_000


def plan_shards(
    requests: Sequence[Request], costs: Sequence[Cost], budget: float = SHARD_TOKENS
) -> Iterator[list[int]]:
    """Each shard as indexes into `requests`. A shard pays once for a prefix that its requests share."""
    shard: list[int] = []
    total = 0.0
    for duplicates in _in_prefix_order(requests, costs):
        cost = costs[duplicates[0]]
        tokens = _tokens(cost, costs[shard[-1]] if shard else None)
        if shard and total + tokens > budget:
            yield shard
            shard, total, tokens = [], 0.0, _tokens(cost, None)
        shard += duplicates
        total += tokens
    if shard:
        yield shard


def distinct_tokens(requests: Sequence[Request], costs: Sequence[Cost]) -> Iterator[float]:
    """For each distinct request, the tokens that it does not share with the one that runs before it."""
    previous = None
    for duplicates in _in_prefix_order(requests, costs):
        yield _tokens(costs[duplicates[0]], previous)
        previous = costs[duplicates[0]]


def _in_prefix_order(requests: Sequence[Request], costs: Sequence[Cost]) -> Iterator[list[int]]:
    """In groups of identical requests, which a runner computes once."""
    prefix = [cost.prefix for cost in costs].__getitem__
    for _, run in groupby(sorted(range(len(costs)), key=prefix), key=prefix):
        indexes = list(run)
        # A cache key is slow to compute, and a request whose prefix is unique needs none.
        if len(indexes) == 1:
            yield indexes
            continue
        groups: dict[bytes | int, list[int]] = {}
        for index in indexes:
            groups.setdefault(requests[index].cache_key() or index, []).append(index)
        yield from groups.values()


def _tokens(cost: Cost, previous: Cost | None) -> float:
    shared = 0.0
    if previous and cost.prefix and cost.prefix_tokens:
        shared = _common_length(previous.prefix, cost.prefix) / len(cost.prefix)
    return cost.own_tokens + cost.prefix_tokens * (1 - shared)


def _common_length(one: str, other: str) -> int:
    """By bisection, since a shared passage can have thousands of characters and a loop over them is slow."""
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if one[low:middle] == other[low:middle] else (low, middle - 1)
    return low
