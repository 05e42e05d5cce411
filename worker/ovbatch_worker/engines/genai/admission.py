"""Decides when a request may enter the generation pipeline, to avoid three of the pipeline's faults.

- It looks for a cached prefix only at the moment a request is added, so requests added together share nothing.
- When a request does not fit its cache, it also drops the requests that wait behind it.
- It lends the half-filled last block of an earlier request to any prompt that begins with that request's, and
  does not copy it first. Two different prompts that borrow it at once overwrite each other's keys and values.
"""

import math
from collections import Counter, OrderedDict
from dataclasses import dataclass
from itertools import accumulate

from ovbatch_core.domain.requests import Tokens

# Every prompt leaves a block of its own behind, so the cache has forgotten a prompt long before this many more.
_PROMPTS_REMEMBERED_PER_BLOCK = 16


@dataclass(frozen=True, eq=False)
class Footprint:
    """A prompt's prefixes, each as a hash, and the cache blocks that its request can come to fill."""

    prefixes: frozenset[int]
    whole: int  # the hash of the whole prompt
    shareable: tuple[int, ...]  # the prefixes that end a block
    own_blocks: int  # those that no other request can share

    @classmethod
    def of(cls, prompt: Tokens, max_tokens: int, block_size: int) -> "Footprint":
        hashes = list(accumulate(prompt, lambda before, token: hash((before, token)), initial=-1))
        # The last token is always computed, for its logits, so its block is never another request's.
        shareable = tuple(hashes[block_size:-1:block_size])
        # One more, because the pipeline copies a half-filled block before it generates into it.
        blocks = math.ceil((len(prompt) + max_tokens) / block_size) + 1
        return cls(frozenset(hashes[1:]), hashes[-1], shareable, blocks - len(shareable))

    def unshared(self) -> "Footprint":
        """The same request in a pipeline that caches no prefixes."""
        return Footprint(frozenset(), self.whole, (), self.blocks)

    @property
    def blocks(self) -> int:
        return len(self.shareable) + self.own_blocks


class Admission:
    def __init__(self, block_count: int) -> None:
        self.block_count = block_count
        self._own_blocks = 0
        self._ref_counts: Counter[int] = Counter()
        self._released: OrderedDict[int, None] = OrderedDict()  # blocks that are likely still cached, oldest first
        self._prompts: OrderedDict[int, None] = OrderedDict()  # whose last block may be cached, oldest first
        self._prefills: dict[Footprint, _Prefill] = {}

    def must_wait(self, request: Footprint) -> bool:
        """Whether a running prefill computes a prefix that this one could reuse, or borrows the block it would."""
        return any(
            not prefill.computes.isdisjoint(request.prefixes)
            or (other.whole != request.whole and not prefill.extends.isdisjoint(request.prefixes))
            for other, prefill in self._prefills.items()
        )

    def has_room(self, request: Footprint, *, is_urgent: bool = False) -> bool:
        """A little is kept back for urgent requests, unless the cache has nothing else in it."""
        headroom = 0 if is_urgent or not self._reserved else self.block_count // 20
        new = sum(prefix not in self._ref_counts for prefix in request.shareable)
        return self._reserved + new + request.own_blocks + headroom <= self.block_count

    def admit(self, request: Footprint) -> int:
        """Returns how many of its blocks the pipeline will probably find in its cache."""
        is_cached = [prefix in self._ref_counts or prefix in self._released for prefix in request.shareable]
        cached = [*is_cached, False].index(False)
        extends = frozenset(prefix for prefix in request.prefixes if prefix in self._prompts)
        self._prefills[request] = _Prefill(frozenset({*request.shareable[cached:], request.whole}) - extends, extends)
        self._ref_counts.update(request.shareable)
        self._own_blocks += request.own_blocks
        for prefix in request.shareable:
            self._released.pop(prefix, None)
        for prompt in (*extends, request.whole):
            self.remember(prompt)
        _trim(self._released, self.block_count - self._reserved)
        return cached

    def remember(self, prompt: int) -> None:
        """Notes that a prompt's last block may be in the cache."""
        self._prompts[prompt] = None
        self._prompts.move_to_end(prompt)
        _trim(self._prompts, self.block_count * _PROMPTS_REMEMBERED_PER_BLOCK)

    def finish_prefill(self, request: Footprint) -> None:
        del self._prefills[request]

    def release(self, request: Footprint) -> None:
        unfinished = self._prefills.pop(request).computes if request in self._prefills else frozenset()
        self._own_blocks -= request.own_blocks
        for prefix in reversed(request.shareable):
            self._ref_counts[prefix] -= 1
            if not self._ref_counts[prefix]:
                del self._ref_counts[prefix]
                if prefix not in unfinished:
                    self._released[prefix] = None

    @property
    def _reserved(self) -> int:
        return len(self._ref_counts) + self._own_blocks


@dataclass(frozen=True)
class _Prefill:
    """A request whose prompt is still going through the model."""

    computes: frozenset[int]  # the prefixes that it is the first to put into the cache
    extends: frozenset[int]  # the earlier prompts that it begins with


def _trim(entries: OrderedDict[int, None], size: int) -> None:
    while len(entries) > max(size, 0):
        entries.popitem(last=False)
