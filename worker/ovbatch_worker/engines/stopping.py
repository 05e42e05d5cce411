"""Ends a generation at a stop string, an end token or the token limit, and makes its outcome, for both engines."""

import codecs
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import AnyStr

from ovbatch_core.domain.requests import Sampling
from ovbatch_core.domain.results import FinishReason
from ovbatch_worker.engines.base import Outcome, PartialText, TokenScore


@dataclass(frozen=True)
class Vocabulary:
    size: int
    token_bytes: Callable[[int], bytes]
    end_tokens: frozenset[int]
    special_tokens: frozenset[int]  # a stop string can match their names, but the text leaves them out

    def showing(self, tokens: frozenset[int]) -> "Vocabulary":
        """With these special tokens as ordinary text."""
        return replace(self, special_tokens=self.special_tokens - tokens) if tokens else self


class Completion:
    """One generation so far. Stop strings are matched on bytes, so they may begin or end inside a token."""

    def __init__(self, sampling: Sampling, vocabulary: Vocabulary) -> None:
        self.tokens: list[int] = []
        self.finish_reason: FinishReason | None = None
        self._is_cut = True  # until the text comes to its own end
        self.end_tokens = set(sampling.stop_token_ids) | (set() if sampling.ignore_eos else vocabulary.end_tokens)
        self._vocabulary = vocabulary
        self._max_tokens = sampling.max_tokens
        self._stops = [stop.encode() for stop in sampling.stop]
        self._bytes = bytearray()
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._settled_text = ""
        self._settled_tokens = self._settled_bytes = 0

    def push(self, token: int, *, is_last: bool = False) -> None:
        """`is_last` says that a grammar allows nothing after this token."""
        self.tokens.append(token)
        if token in self.end_tokens:
            self.finish_reason, self._is_cut = "stop", False
            return
        searched = len(self._bytes)
        self._bytes += self._vocabulary.token_bytes(token)
        found = [self._bytes.find(stop, max(0, searched - len(stop) + 1)) for stop in self._stops]
        if starts := [start for start in found if start >= 0]:
            del self._bytes[min(starts) :]
            self.finish_reason = "stop"
        elif is_last:
            self.finish_reason, self._is_cut = "stop", False
        elif len(self.tokens) == self._max_tokens:
            self.finish_reason = "length"

    def progress(self, scores: Sequence[TokenScore] = ()) -> PartialText:
        """Of an unfinished generation. It leaves out half a character, and the tokens that may begin a stop string."""
        held = max((overlap(bytes(self._bytes[-len(stop) :]), stop) for stop in self._stops), default=0)
        for token in self.tokens[self._settled_tokens :]:
            piece = self._vocabulary.token_bytes(token)
            if self._settled_bytes + len(piece) > len(self._bytes) - held:
                break
            self._settled_tokens += 1
            self._settled_bytes += len(piece)
            if token not in self._vocabulary.special_tokens:
                self._settled_text += self._decoder.decode(piece)
        return PartialText(self._settled_text, self.tokens, self._settled_tokens, scores)

    def outcome(self) -> Outcome:
        """Of a finished generation. The engine adds its scores and token counts."""
        assert self.finish_reason is not None
        tokens = tuple(self.tokens)
        return Outcome(generated=tokens, text=self.text, finish_reason=self.finish_reason, is_cut=self._is_cut)

    @property
    def text(self) -> str:
        text, start = bytearray(), 0
        for token in self.tokens:
            end = start + len(self._vocabulary.token_bytes(token))
            if token not in self._vocabulary.special_tokens:
                text += self._bytes[start:end]
            start = end
        return text.decode(errors="replace")


def overlap(text: AnyStr, marker: AnyStr) -> int:
    """The length of the longest end of the text that is a beginning of the marker, and not all of it."""
    longest = min(len(marker) - 1, len(text))
    return next((length for length in range(longest, 0, -1) if text.endswith(marker[:length])), 0)
