"""Decides when a request may enter the generation pipeline, which does not guard itself.

The pipeline looks for a cached prefix only at the moment a request is added, so requests added together
share nothing. And a request that it cannot fit ends the others that wait with it.
"""

import math
from collections import Counter, OrderedDict
from dataclasses import dataclass

from ovbatch_core.requests import Tokens


@dataclass(frozen=True, eq=False)
class Footprint:
    """The cache blocks that a request can come to fill."""

    prefixes: tuple[int, ...]  # a hash for each full block of the prompt, of all tokens up to its end
    own_blocks: int

    @classmethod
    def of(cls, prompt: Tokens, max_tokens: int, block_size: int) -> "Footprint":
        prefixes = [0]
        # The last token is always computed, for its logits, so its block is never another request's.
        for end in range(block_size, len(prompt), block_size):
            prefixes.append(hash((prefixes[-1], prompt[end - block_size : end])))
        # One more, because the pipeline copies a half-filled block that it takes from its cache.
        blocks = math.ceil((len(prompt) + max_tokens) / block_size) + 1
        return cls(tuple(prefixes[1:]), blocks - len(prefixes[1:]))

    @property
    def blocks(self) -> int:
        return len(self.prefixes) + self.own_blocks


class Admission:
    def __init__(self, block_count: int) -> None:
        self.block_count = block_count
        self._own_blocks = 0
        self._holders: Counter[int] = Counter()
        self._in_flight: dict[int, Footprint] = {}  # prefixes being computed, and by whom
        self._released: OrderedDict[int, None] = OrderedDict()  # likely still cached, oldest first

    def must_wait(self, request: Footprint) -> bool:
        """Whether another request is computing a prefix that this one could take from the cache afterwards."""
        return any(prefix in self._in_flight for prefix in request.prefixes)

    def has_room(self, request: Footprint, *, is_urgent: bool = False) -> bool:
        """A little is kept back for urgent requests, unless the cache has nothing else in it."""
        spare = 0 if is_urgent or not self._reserved else self.block_count // 20
        new = sum(prefix not in self._holders for prefix in request.prefixes)
        return self._reserved + new + request.own_blocks + spare <= self.block_count

    def enter(self, request: Footprint) -> int:
        """Returns how many of its blocks the pipeline will probably find in its cache."""
        cached = 0
        for index, prefix in enumerate(request.prefixes):
            if cached == index and (prefix in self._holders or prefix in self._released):
                cached += 1
            else:
                self._in_flight[prefix] = request
            self._released.pop(prefix, None)
        self._holders.update(request.prefixes)
        self._own_blocks += request.own_blocks
        while self._released and self._reserved + len(self._released) > self.block_count:
            self._released.popitem(last=False)
        return cached

    def prompt_is_in(self, request: Footprint) -> None:
        for prefix in request.prefixes:
            if self._in_flight.get(prefix) is request:
                del self._in_flight[prefix]

    def leave(self, request: Footprint) -> None:
        self._own_blocks -= request.own_blocks
        for prefix in reversed(request.prefixes):
            self._holders[prefix] -= 1
            if not self._holders[prefix]:
                del self._holders[prefix]
                if prefix not in self._in_flight:
                    self._released[prefix] = None
        self.prompt_is_in(request)

    @property
    def _reserved(self) -> int:
        return len(self._holders) + self._own_blocks
