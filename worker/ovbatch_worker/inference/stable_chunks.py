"""Cuts a text at headings, paragraphs and sentences, so that an edit changes only the chunks near it.

Packing chunks full would shift every cut after an edit. Instead each possible cut has a rank, which is a hash of the
words after it, and a span that is too long is cut in two at its highest rank.
"""

import re
import zlib
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

Span = tuple[int, int]

_HEADING = re.compile(r"#{1,6}[ \t]")
_LINE_END = re.compile(r"\n\s*")
_SENTENCE_END = re.compile(r"""[.!?…]["')\]”’»*_]*\s+(?=[^\sa-z])|[。！？।]+[」』”）]*\s*""")
_WORD_END = re.compile(r"\s+")
# The rank comes from few characters, which most edits leave alone. More of them decide between equal ranks.
_RANK_CHARACTERS, _TIE_CHARACTERS = 24, 256


class StableChunks:
    def __init__(self, text: str, token_starts: Iterable[int], fits: Callable[[str, int], bool]) -> None:
        """`fits` tells whether a text on its own has at most so many tokens."""
        self._text, self._fits = text, fits
        self._starts = np.fromiter(token_starts, np.int32)
        self._cut_finders = (self._headings, self._paragraphs, self._sentences, self._lines, self._words, self._tokens)

    def spans(self, size: int, overlap: int) -> Iterator[Span]:
        """Character spans that cover all but the white space between them. Each has at most `size` tokens."""
        for start, end in self._split(0, len(self._text), size - overlap):
            yield self._with_overlap(start, end, size, overlap) if overlap else (start, end)

    def _split(self, start: int, end: int, size: int, level: int = 0) -> Iterator[Span]:
        """Smaller units are cut only where a single one of this level is too long."""
        start, end = self._trimmed(start, end)
        if level == len(self._cut_finders):
            yield start, end
            return
        cuts = np.fromiter((cut for cut in self._cut_finders[level](start, end) if start < cut < end), np.int32)
        ranks, tokens = np.fromiter(map(self._rank, cuts), np.uint64), self._starts.searchsorted(cuts)
        pending = [(start, end, 0, len(cuts))]
        while pending:
            start, end, first, last = pending.pop()
            start, end = self._trimmed(start, end)
            before, through = self._token_at(start), self._token_at(end)
            if start == end:
                continue
            if through - before <= size and self._fits(self._text[start:end], size):
                yield start, end
            elif first == last:
                yield from self._split(start, end, size, level + 1)
            else:
                shorter_sides = np.minimum(tokens[first:last] - before, through - tokens[first:last])
                at = first + _best_cut(ranks[first:last], np.minimum(shorter_sides, size // 4))
                pending += [(int(cuts[at]), end, at + 1, last), (start, int(cuts[at]), first, at)]

    def _with_overlap(self, start: int, end: int, size: int, overlap: int) -> Span:
        """It begins with a whole word, in a text that has spaces."""
        shared = self._token_at(start) - overlap
        earliest = int(self._starts[shared]) if shared > 0 else 0
        words = [cut for cut in self._words(max(earliest - 1, 0), start) if cut < start]
        for cut in [0, *words] if earliest == 0 else words or self._tokens(earliest, start):
            if self._fits(self._text[slice(*(span := self._trimmed(cut, end)))], size):
                return span
        return start, end

    def _headings(self, start: int, end: int) -> Iterator[int]:
        return (cut for cut in self._paragraphs(start, end) if _HEADING.match(self._text, cut))

    def _paragraphs(self, start: int, end: int) -> Iterator[int]:
        """A heading stays with what follows it. A single # with no blank line above it is more often a comment."""
        line = start
        for gap in _LINE_END.finditer(self._text, start, end):
            is_break = gap[0].count("\n") > 1 or self._text.startswith("##", gap.end())
            if is_break and not _HEADING.match(self._text, line):
                yield gap.end()
            line = gap.end()

    def _sentences(self, start: int, end: int) -> Iterator[int]:
        return (gap.end() for gap in _SENTENCE_END.finditer(self._text, start, end))

    def _lines(self, start: int, end: int) -> Iterator[int]:
        first_line = self._text.find("\n", start, end) if _HEADING.match(self._text, start) else None
        return (gap.end() for gap in _LINE_END.finditer(self._text, start, end) if gap.start() != first_line)

    def _words(self, start: int, end: int) -> Iterator[int]:
        return (gap.end() for gap in _WORD_END.finditer(self._text, start, end))

    def _tokens(self, start: int, end: int) -> Iterator[int]:
        return map(int, np.unique(self._starts[self._token_at(start) : self._token_at(end)]))

    def _token_at(self, character: int) -> int:
        return int(self._starts.searchsorted(np.int32(character)))  # with a Python int, NumPy would copy the array

    def _rank(self, cut: int) -> int:
        following = self._text[cut : cut + _TIE_CHARACTERS]
        return zlib.crc32(following[:_RANK_CHARACTERS].encode()) << 32 | zlib.crc32(following.encode())

    def _trimmed(self, start: int, end: int) -> Span:
        while start < end and self._text[start].isspace():
            start += 1
        while start < end and self._text[end - 1].isspace():
            end -= 1
        return start, end


def _best_cut(ranks: NDArray[np.uint64], margins: NDArray[np.intp]) -> int:
    """The highest rank among the cuts that leave the least short a chunk. In text that repeats, the middle one."""
    candidates = np.flatnonzero(margins == margins.max())
    best = candidates[ranks[candidates] == ranks[candidates].max()]
    return int(best[len(best) // 2])
