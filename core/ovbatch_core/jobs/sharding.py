"""Orders a window's requests so that common prefixes are neighbours, and cuts them into shards."""

import operator
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from ovbatch_core.domain.requests import Cost, Request

# About 15 s of work for a model of 135M parameters on two cores: little to lose in a crash, and cheap to record.
SHARD_TOKENS = 6_000
_COMPARED_AT_ONCE = 128  # characters


def plan_shards(
    request_at: Callable[[int], Request], costs: Sequence[Cost], budget: float = SHARD_TOKENS
) -> Iterator[list[int]]:
    """Each shard as indexes into `costs`. A shard pays once for a prefix that its requests share."""
    if not costs:
        return
    order, distinct = _in_prefix_order(request_at, costs)
    alone, after_previous = _tokens([costs[order[place]] for place in distinct])
    totals, edges, start = np.cumsum(after_previous), [*distinct, len(order)], 0
    while start < len(distinct):
        end = max(int(totals.searchsorted(totals[start] - alone[start] + budget, "right")), start + 1)
        yield order[edges[start] : edges[end]]
        start = end


def distinct_tokens(requests: Sequence[Request], costs: Sequence[Cost]) -> list[float]:
    """For each distinct request, the tokens that it does not share with the one that runs before it."""
    order, distinct = _in_prefix_order(requests.__getitem__, costs)
    return list(_tokens([costs[order[place]] for place in distinct])[1].tolist()) if costs else []


def _in_prefix_order(request_at: Callable[[int], Request], costs: Sequence[Cost]) -> tuple[list[int], Sequence[int]]:
    """The order, and the places in it where a run of identical requests begins. A runner computes each run once."""
    prefixes = [cost.prefix for cost in costs]
    order = sorted(range(len(costs)), key=prefixes.__getitem__)
    # A cache key is slow to compute, and a request whose prefix is unique needs none.
    if len(set(prefixes)) == len(prefixes):
        return order, range(len(order))
    grouped, distinct = list[int](), list[int]()
    for _, run in groupby(order, key=prefixes.__getitem__):
        indexes, groups = list(run), dict[bytes | int, list[int]]()
        for index in indexes:
            groups.setdefault((len(indexes) > 1 and request_at(index).cache_key()) or index, []).append(index)
        for group in groups.values():
            distinct.append(len(grouped))
            grouped += group
    return grouped, distinct


def _tokens(costs: Sequence[Cost]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Of each request alone, and after the one before it."""
    prefix_tokens, own_tokens = (np.fromiter(map(operator.itemgetter(at), costs), float) for at in (1, 2))
    shared = _shared_parts([cost.prefix for cost in costs]) if prefix_tokens.any() else 0.0
    return own_tokens + prefix_tokens, own_tokens + prefix_tokens * (1 - shared)


def _shared_parts(prefixes: list[str]) -> NDArray[np.float64]:
    """The part of each that the one before it has too."""
    starts = np.array(prefixes, f"U{_COMPARED_AT_ONCE}").view(np.uint32).reshape(len(prefixes), -1)
    differs = starts[1:] != starts[:-1]
    common = np.concatenate([[0], differs.argmax(axis=1)])
    for index in np.flatnonzero(~differs.any(axis=1)):
        common[index + 1] = _common_length(prefixes[index], prefixes[index + 1])
    return np.asarray(np.minimum(common / np.maximum(list(map(len, prefixes)), 1), 1.0))


def _common_length(one: str, other: str) -> int:
    """By bisection, since a shared passage can have thousands of characters and a loop over them is slow."""
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if one[low:middle] == other[low:middle] else (low, middle - 1)
    return low
