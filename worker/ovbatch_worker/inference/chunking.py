"""Cuts a long text into chunks of a number of tokens, each of which can be embedded on its own."""

from array import array
from collections.abc import Iterator
from itertools import chain, islice

from ovbatch_worker.models.tokenizer import Tokenizer


def chunk_spans(text: str, tokenizer: Tokenizer, size: int, overlap: int) -> Iterator[tuple[int, int]]:
    """Character spans that cover the text. Each has at most `size` tokens, and ends between words where it can."""
    starts = array("I", chain([0], islice(tokenizer.starts(text), 1, None), [len(text)]))
    last = len(starts) - 1

    def between_words(earliest: int, latest: int) -> int:
        near = range(latest, earliest - 1, -1)
        return next((at for at in near if at == last or _has_space_at(text, starts[at])), latest)

    def is_too_long(first: int, end: int) -> bool:
        # Half of a word can take more tokens on its own than it did inside the word.
        return len(tokenizer.excerpt(text[starts[first] : starts[end]], size, special_tokens=False).tokens) > size

    first = 0
    while True:
        end = between_words(first + max(overlap + 1, size // 2), min(first + size, last))
        while end > first + 1 and is_too_long(first, end):
            end -= 1
        if starts[end] > starts[first]:
            yield starts[first], starts[end]
        if end == last:
            return
        shared_from = max(end - overlap, first + 1)
        first = next((at for at in range(shared_from, end) if _has_space_at(text, starts[at])), shared_from)


def _has_space_at(text: str, index: int) -> bool:
    return any(character.isspace() for character in text[max(index - 1, 0) : index + 1])
