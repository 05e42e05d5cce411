"""A text as it is generated: when it ends, why, and what of it is kept."""

from collections.abc import Callable
from dataclasses import dataclass

from ovbatch_core.domain.requests import Sampling
from ovbatch_core.domain.results import FinishReason


@dataclass(frozen=True)
class Vocabulary:
    size: int
    spell: Callable[[int], bytes]
    end_tokens: frozenset[int]
    special_tokens: frozenset[int]  # a stop string can match their names, but the text leaves them out


class Completion:
    """Stops are matched on bytes, so one is found inside a token, across tokens, and across a split character."""

    def __init__(self, sampling: Sampling, vocabulary: Vocabulary) -> None:
        self.tokens: list[int] = []
        self.finish_reason: FinishReason | None = None
        self.is_cut = True  # until the text comes to its own end
        self.end_tokens = set(sampling.stop_token_ids) | (set() if sampling.ignore_eos else vocabulary.end_tokens)
        self._vocabulary = vocabulary
        self._max_tokens = sampling.max_tokens
        self._stops = [stop.encode() for stop in sampling.stop]
        self._spelt = bytearray()

    def push(self, token: int, *, is_last: bool = False) -> None:
        """`is_last` says that a grammar allows nothing after this token."""
        self.tokens.append(token)
        if token in self.end_tokens:
            self.finish_reason, self.is_cut = "stop", False
            return
        searched = len(self._spelt)
        self._spelt += self._vocabulary.spell(token)
        found = [self._spelt.find(stop, max(0, searched - len(stop) + 1)) for stop in self._stops]
        if starts := [start for start in found if start >= 0]:
            del self._spelt[min(starts) :]
            self.finish_reason = "stop"
        elif is_last:
            self.finish_reason, self.is_cut = "stop", False
        elif len(self.tokens) == self._max_tokens:
            self.finish_reason = "length"

    @property
    def text(self) -> str:
        shown, start = bytearray(), 0
        for token in self.tokens:
            end = start + len(self._vocabulary.spell(token))
            if token not in self._vocabulary.special_tokens:
                shown += self._spelt[start:end]
            start = end
        return shown.decode(errors="replace")
