"""How a worker's engines share its memory."""

import logging
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from ovbatch_core.errors import ModelError
from ovbatch_worker.engines.base import Engine

log = logging.getLogger(__name__)

# Enough for a few hundred short generations at once. More would be filled, and never hit again.
DEFAULT_CACHE_TOKENS = 48_000
MIN_CACHE_TOKENS = 1_024
STEP_BYTES = 300_000_000  # a step's activations and logits


@dataclass(frozen=True)
class MemoryNeeds:
    fixed_bytes: int  # the weights, and what a step works in
    token_bytes: int  # of cache; 0 for an engine without one
    cache_tokens: int | None = None  # where the user has chosen

    @property
    def min_bytes(self) -> int:
        return self.fixed_bytes + self.token_bytes * min(self.cache_tokens or MIN_CACHE_TOKENS, MIN_CACHE_TOKENS)

    def bytes_with(self, tokens: int) -> int:
        return self.fixed_bytes + self.token_bytes * (self.cache_tokens or tokens)


class MemoryBudget:
    def __init__(self, measure_free: Callable[[], int]) -> None:
        self._measure_free = measure_free
        self._total = 0
        self._loaded: OrderedDict[Hashable, tuple[Engine[Any], int]] = OrderedDict()  # least recently used first

    def find(self, key: Hashable) -> Engine[Any] | None:
        if key not in self._loaded:
            return None
        self._loaded.move_to_end(key)
        return self._loaded[key][0]

    def unload_if_idle(self, key: Hashable) -> bool:
        if is_idle := key in self._loaded and not self._loaded[key][0].is_busy:
            del self._loaded[key]
        return is_idle

    def load(self, key: Hashable, needs: MemoryNeeds, build: Callable[[int], Engine[Any]]) -> Engine[Any] | None:
        """`build` makes the engine with a cache of so many tokens. None: it fits only once a busy one is idle."""
        # Unloading idle engines is better than giving this one a small cache.
        for idle in [other for other, (engine, _) in self._loaded.items() if not engine.is_busy]:
            if self._room() < needs.bytes_with(DEFAULT_CACHE_TOKENS // 2):
                del self._loaded[idle]
        if self._loaded and self._room() < needs.min_bytes:
            return None
        tokens = self._cache_tokens(needs)
        while True:
            try:
                engine = self._build_with_headroom(build, tokens)
            except (MemoryError, RuntimeError) as error:
                if not _is_allocation_failure(error) or not needs.token_bytes or tokens < 2 * MIN_CACHE_TOKENS:
                    raise
                tokens //= 2
                log.warning("the device cannot allocate the cache; trying half, %s", _gb(tokens * needs.token_bytes))
            else:
                self._loaded[key] = (engine, needs.fixed_bytes + tokens * needs.token_bytes)
                return engine

    def _build_with_headroom(self, build: Callable[[int], Engine[Any]], tokens: int) -> Engine[Any]:
        engine = build(tokens)
        if tokens >= 2 * MIN_CACHE_TOKENS and self._measure_free() < STEP_BYTES:
            raise MemoryError("the cache leaves no room for a step")
        return engine

    def _room(self) -> int:
        """A cache takes its memory only as it fills, so some of the free memory may already be reserved."""
        free = self._measure_free()
        if not self._loaded:
            self._total = free
        return min(free, self._total - sum(size for _, size in self._loaded.values()))

    def _cache_tokens(self, needs: MemoryNeeds) -> int:
        room = self._room()
        if room < needs.min_bytes:
            raise ModelError(
                f"the model needs {_gb(needs.min_bytes)} of memory and {_gb(room)} is free; "
                "free some, or use a smaller model or --precision int8"
            )
        if needs.cache_tokens and needs.bytes_with(0) > room:
            log.warning("with --cache-gb the engine can take %s, and %s is free", _gb(needs.bytes_with(0)), _gb(room))
        if needs.cache_tokens or not needs.token_bytes:
            return needs.cache_tokens or 0
        # Half is left for the hidden states stored beside the cache, the model's other engine, and the machine.
        affordable = max((room - needs.fixed_bytes) // 2 // needs.token_bytes, MIN_CACHE_TOKENS)
        if affordable < DEFAULT_CACHE_TOKENS // 4:
            log.warning("%s of memory is free, so the cache holds only %s tokens", _gb(room), f"{affordable:,}")
        return min(affordable, DEFAULT_CACHE_TOKENS)


def _is_allocation_failure(error: Exception) -> bool:
    """OpenVINO raises RuntimeError for everything; its CPU and GPU plugins word this one in several ways."""
    message = str(error).lower()
    return isinstance(error, MemoryError) or any(word in message for word in ("alloc", "out_of_", "available memory"))


def _gb(size: int) -> str:
    return f"{size / 1e9:.1f} GB"
