"""Cuts a long text into chunks of a number of tokens, each of which can be embedded on its own."""

from ovbatch_worker.models.tokenizer import Tokenizer


def chunk_spans(text: str, tokenizer: Tokenizer, size: int, overlap: int) -> list[tuple[int, int]]:
    """Character spans that cover the text. Each has at most `size` tokens, and ends between words where it can."""
    with_specials, bare = tokenizer.encode(text), tokenizer.encode(text, special_tokens=False)
    leading = next(at for at in range(len(with_specials) + 1) if with_specials[at : at + len(bare)] == bare)
    starts = [0, *tokenizer.offsets(text)[leading + 1 : leading + len(bare)], len(text)]
    last = len(starts) - 1

    def between_words(earliest: int, latest: int) -> int:
        near = range(latest, earliest - 1, -1)
        return next((at for at in near if at == last or _has_space_at(text, starts[at])), latest)

    def is_too_long(first: int, end: int) -> bool:
        # Half of a word can take more tokens on its own than it did inside the word.
        return len(tokenizer.encode(text[starts[first] : starts[end]], special_tokens=False)) > size

    spans, first = [], 0
    while True:
        end = between_words(first + max(overlap + 1, size // 2), min(first + size, last))
        while end > first + 1 and is_too_long(first, end):
            end -= 1
        if starts[end] > starts[first]:
            spans.append((starts[first], starts[end]))
        if end == last:
            return spans
        shared_from = max(end - overlap, first + 1)
        first = next((at for at in range(shared_from, end) if _has_space_at(text, starts[at])), shared_from)


def _has_space_at(text: str, index: int) -> bool:
    return any(character.isspace() for character in text[max(index - 1, 0) : index + 1])
