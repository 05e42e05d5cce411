"""Tokenises once the text that prompts share: it cuts each between words, and remembers the tokens of each span.

A cut is made only between an ASCII letter and a space. Most tokenizers never join the two, so the spans' tokens are the
whole text's. For any other tokenizer, nothing is cut.
"""

import re
from collections.abc import Callable
from functools import cached_property, lru_cache
from itertools import chain

import tokenizers

from ovbatch_core.domain.requests import Tokens

# A shorter span would cost more calls, and a longer one more work where two prompts part.
_SPAN_CHARACTERS = 96
_KEPT_SPANS = 4096
_MAX_KEPT_CHARACTERS = 1024  # a text in another script has no cuts, and would be kept whole

_SPANS = re.compile(rf".{{{_SPAN_CHARACTERS},}}?[A-Za-z](?= )|.+", re.DOTALL)
_UP_TO_LAST_CUT = re.compile(r".*(?=[A-Za-z] )", re.DOTALL)
_LETTER_AND_SPACE = re.compile(r"[A-Za-z][ ▁Ġ]")  # as a vocabulary writes them
_PROBE = "So it's 12345 or  more,\n\tthen <b> a (naïve) x \n Y z  \n\n1234 of 日本語 THE end "
# A later span is tokenised after a letter, since some tokenizers add or strip a space at the start of a text.
_LETTER = "a"


class TokenCache:
    def __init__(self, backend: tokenizers.Tokenizer, tokenise: Callable[[str], Tokens]) -> None:
        self._backend = backend
        self._tokenise = tokenise
        self._letter_tokens = len(tokenise(_LETTER))
        self._remembered = lru_cache(_KEPT_SPANS)(tokenise)

    def encode(self, text: str) -> Tokens:
        """With no special tokens."""
        if not self._can_cut(text):
            return self._tokenise(text)
        first, *later = _SPANS.findall(text)
        return tuple(chain(self._span(first), *(self._span(_LETTER + span)[self._letter_tokens :] for span in later)))

    def ending(self, text: str) -> str:
        """From the letter before the last cut on, or the whole text."""
        return text[found.end() :] if self._can_cut(text) and (found := _UP_TO_LAST_CUT.match(text)) else text

    def _can_cut(self, text: str) -> bool:
        return len(text) > _SPAN_CHARACTERS and self._never_joins_words

    @cached_property
    def _never_joins_words(self) -> bool:
        # What follows an added token counts as the start of a text, or with `rstrip` loses its spaces.
        added = (f"{token.content} " for token in self._backend.get_added_tokens_decoder().values())
        if _LETTER_AND_SPACE.search("\n".join(chain(self._backend.get_vocab(with_added_tokens=False), added))):
            return False
        # Nor may the splitting into words depend on what stands across a cut.
        first, *later = re.split(r"(?<=[A-Za-z])(?= )", _PROBE)
        rest = (self._words(_LETTER + span).removeprefix(self._words(_LETTER)) for span in later)
        return self._words(first) + "".join(rest) == self._words(_PROBE)

    def _words(self, text: str) -> str:
        """What the vocabulary is looked up with, with a bar between any two pieces that are looked up apart."""
        normalizer, splitter = self._backend.normalizer, self._backend.pre_tokenizer
        text = normalizer.normalize_str(text) if normalizer else text
        return "|".join(word for word, _ in splitter.pre_tokenize_str(text)) if splitter else text

    def _span(self, span: str) -> Tokens:
        return self._remembered(span) if len(span) <= _MAX_KEPT_CHARACTERS else self._tokenise(span)
