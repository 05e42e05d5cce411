"""Tokenises a long text in overlapping pieces, since the library takes about 200 bytes for each character."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

import tokenizers

from ovbatch_core.errors import ErrorCode, RowError

PIECE_CHARACTERS = 16_384
# Tokens this near to a cut may differ from the whole text's. It is well above any token's length.
_MARGIN = 384
# A repeated character gives tokens of one length, so one of this many cuts lines up with their boundaries.
_SHIFTS = 128


@dataclass(frozen=True)
class Piece:
    cut: int  # the character from which the text was tokenised
    tokens: list[int]
    starts: list[int]  # the character of the whole text at which each token begins

    def between(self, start: int, end: int) -> "Piece":
        part = slice(bisect_left(self.starts, start), bisect_left(self.starts, end))
        return Piece(self.cut, self.tokens[part], self.starts[part])


def pieces(backend: tokenizers.Tokenizer, text: str, cut: int = 0) -> Iterator[Piece]:
    """The text's tokens in order, with no special ones. After a `cut` between words, the first few are left out."""
    piece, done = _tokenise(backend, text, cut, PIECE_CHARACTERS), cut + _MARGIN if cut else 0
    while (end := piece.cut + PIECE_CHARACTERS) < len(text):
        yield piece.between(done, end - _MARGIN)
        piece, done = _next_piece(backend, text, piece), end - _MARGIN
    yield piece.between(done, len(text) + 1)


def cut_before(text: str, characters: int) -> int:
    """The end of a word that lies well before the text's last `characters`, or else 0."""
    space = text.rfind(" ", 0, max(len(text) - characters - _MARGIN, 0))
    return len(text[: max(space, 0)].rstrip())


def _next_piece(backend: tokenizers.Tokenizer, text: str, piece: Piece) -> Piece:
    """The next piece, cut so that both give the same tokens in the middle of the text that they share."""
    end = piece.cut + PIECE_CHARACTERS
    shared = (end - 2 * _MARGIN, end - _MARGIN)
    expected = piece.between(*shared)
    latest = next(iter(piece.between(end - 4 * _MARGIN, end - 3 * _MARGIN).starts), end - 3 * _MARGIN)
    for cut in range(latest, latest - _SHIFTS, -1):
        found = _tokenise(backend, text, cut, end - cut).between(*shared)
        if (found.tokens, found.starts) == (expected.tokens, expected.starts):
            return _tokenise(backend, text, cut, PIECE_CHARACTERS)
    message = f"the text is too long to tokenise whole, and has no place to cut near character {end:,}; split it"
    raise RowError(ErrorCode.CONTEXT_LENGTH_EXCEEDED, message)


def _tokenise(backend: tokenizers.Tokenizer, text: str, cut: int, length: int) -> Piece:
    encoding = backend.encode(text[cut : cut + length], add_special_tokens=False)
    return Piece(cut, encoding.ids, list(accumulate([cut + start for start, _ in encoding.offsets], max)))
