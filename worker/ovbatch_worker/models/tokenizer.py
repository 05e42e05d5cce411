"""Turns text into a prepared model's tokens and back, as transformers does but without importing it."""

import json
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain, islice, takewhile
from typing import Any

import tokenizers

from ovbatch_core.constants import Side
from ovbatch_core.domain.requests import Tokens
from ovbatch_core.errors import ErrorCode, RowError
from ovbatch_worker.models.piecewise_tokenizer import PIECE_CHARACTERS, cut_before, pieces
from ovbatch_worker.models.prepared import PreparedModel
from ovbatch_worker.models.token_cache import TokenCache

BACKEND_FILE = "tokenizer.json"
SETTINGS_FILE = "tokenizer_settings.json"

# A text up to this length is tokenised in one call, which is faster, and lets an error give its exact length.
_ONE_CALL_CHARACTERS = 4 * PIECE_CHARACTERS
_ENDING_CHARACTERS = 1024

_REASONING_MARK = re.compile(r"</?think>|enable_thinking|reasoning_effort")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")

# Byte-level BPE writes each printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_CHARACTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


@dataclass(frozen=True)
class Excerpt:
    """All of a text's tokens or, for a long text, one more than were asked for from one end of it."""

    tokens: Tokens
    is_whole: bool = True

    def cut_to(self, count: int, side: Side) -> Tokens:
        return self.tokens[max(len(self.tokens) - count, 0) :] if side == "left" else self.tokens[:count]


class Tokenizer:
    def __init__(self, model: PreparedModel) -> None:
        self._model = model
        self._backend = tokenizers.Tokenizer.from_file(str(model.folder / BACKEND_FILE))
        self._settings = json.loads((model.folder / SETTINGS_FILE).read_bytes())
        self._backend.encode_special_tokens = self._settings["split_special_tokens"]
        self.token_bytes = cache(self._token_bytes)
        added = self._backend.get_added_tokens_decoder()
        self.special_tokens = frozenset(token for token in added if added[token].special)
        self.prefix_token: int | None = self._settings["prefix_token"]
        self.has_chat_template = self._settings["chat_template"] is not None
        self.knows_reasoning = bool(_REASONING_MARK.search(str(self._settings["chat_template"])))
        self.adds_leading_space: bool = self._settings["adds_leading_space"]
        self.truncation_side: Side = self._settings["truncation_side"]
        self._shared_ids: dict[int, int] = {}
        self._ahead: dict[str, list[int]] = {}
        # Texts to embed rarely share a beginning.
        self._cache = TokenCache(self._backend, self._in_one_call) if model.kind == "language" else None
        probe = self._backend.encode("a")
        before = len(list(takewhile(lambda sequence: sequence is None, probe.sequence_ids)))
        self._special_before = tuple(probe.ids[:before])
        self._special_after = tuple(probe.ids[before + probe.sequence_ids.count(0) :])

    def encode(self, text: str, *, special_tokens: bool = True) -> list[int]:
        return list(self.stream(text, special_tokens=special_tokens))

    def encode_ahead(self, texts: Iterable[str]) -> None:
        """Tokenises them on all cores, for the calls that follow."""
        short = [text for text in texts if len(text) <= _ONE_CALL_CHARACTERS]
        encodings = self._backend.encode_batch_fast(short, add_special_tokens=False)
        self._ahead = {text: encoding.ids for text, encoding in zip(short, encodings, strict=True)}

    def stream(self, text: str, *, special_tokens: bool = True) -> Iterator[int]:
        """The tokens of `encode`. A long text is tokenised only as far as they are read."""
        tokens: Iterator[int]
        if len(text) <= _ONE_CALL_CHARACTERS:
            tokens = iter(self._whole(text))
        else:
            tokens = self._flatten(piece.tokens for piece in pieces(self._backend, text))
        return chain(self._special_before, tokens, self._special_after) if special_tokens else tokens

    def excerpt(self, text: str, count: int, side: Side = "right", *, special_tokens: bool = True) -> Excerpt:
        """Enough of the text's tokens to cut them on that side to `count`, and to see whether any are lost."""
        if len(text) <= _ONE_CALL_CHARACTERS:
            tokens = self._whole(text)
            return Excerpt(self._special_before + tokens + self._special_after if special_tokens else tokens)
        if side == "right":
            tokens = tuple(islice(self.stream(text, special_tokens=special_tokens), count + 1))
        else:
            last = self._last_tokens(text, count + 1)
            tokens = (
                (*self._special_before, *last, *self._special_after)[-count - 1 :] if special_tokens else tuple(last)
            )
        return Excerpt(tokens, len(tokens) <= count)

    def ending(self, text: str) -> str:
        """A short end of the text, after which more text gets the same tokens as after the whole."""
        if self._cache and len(ending := self._cache.ending(text)) <= _ENDING_CHARACTERS:
            return ending
        if len(text) <= _ENDING_CHARACTERS:
            return text
        (last,) = deque(pieces(self._backend, text, cut_before(text, _ENDING_CHARACTERS)), 1)
        return text[last.cut :]

    def starts(self, text: str) -> Iterator[int]:
        """The character at which each token starts, without the special ones that `encode` adds."""
        return chain.from_iterable(piece.starts for piece in pieces(self._backend, text))

    def offsets(self, text: str) -> list[int]:
        """The character at which each token of `encode(text)` starts."""
        return [*[0] * len(self._special_before), *self.starts(text), *[len(text)] * len(self._special_after)]

    def encode_to_embed(
        self, text: str, max_length: int | None = None, side: Side | None = None
    ) -> tuple[Tokens, bool]:
        """The text's tokens, cut to fit between the special ones, and whether any were lost."""
        room = max((max_length or self._model.max_length) - len(self._special_before) - len(self._special_after), 0)
        side = side or self.truncation_side
        excerpt = self.excerpt(text, room, side, special_tokens=False)
        return self._special_before + excerpt.cut_to(room, side) + self._special_after, len(excerpt.tokens) > room

    def join_pair(self, first: Tokens, second: Tokens) -> tuple[Tokens, Tokens]:
        """Two texts' tokens with the special ones around them, and the type of each token."""
        tokens, types = list[int](), list[int]()
        for sequence, token, token_type in self._pair_template:
            run = (token,) if sequence is None else (first, second)[sequence]
            tokens += run
            types += [token_type] * len(run)
        return tuple(tokens), tuple(types)

    @cached_property
    def _pair_template(self) -> list[tuple[int | None, int, int]]:
        """Each special token of a pair, and one entry for each of the two texts."""
        probe = self._backend.encode("a", "b")
        entries = enumerate(zip(probe.sequence_ids, probe.ids, probe.type_ids, strict=True))
        return [entry for at, entry in entries if entry[0] is None or probe.sequence_ids.index(entry[0]) == at]

    def special_ids(self, names: Iterable[str]) -> frozenset[int]:
        """Of those of the names that are special tokens."""
        return self.special_tokens.intersection(map(self._backend.token_to_id, names))

    def render_chat(self, messages: Sequence[Mapping[str, Any]], /, **template_arguments: Any) -> str:
        if not self.has_chat_template:
            raise RowError(
                ErrorCode.UNSUPPORTED_BY_MODEL,
                "the model has no chat template; send a prompt (/v1/completions), or use an instruction-tuned model",
            )
        render = self._templates.apply_chat_template
        arguments = {"add_generation_prompt": True, **template_arguments, "tokenize": False}
        try:
            text: str = render([dict(message) for message in messages], **arguments)
        except Exception as error:
            # A template is a program, and can fail in any way that Python can.
            cause = " ".join(str(error).split())
            message = f"the model's chat template refused the messages: {cause}"
            raise RowError(ErrorCode.CHAT_TEMPLATE_ERROR, message) from error
        return text

    @cached_property
    def _templates(self) -> Any:
        from transformers import PreTrainedTokenizerFast

        # Rendering needs the names of the special tokens and no vocabulary, which is slow to copy.
        return PreTrainedTokenizerFast(
            tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE()),
            chat_template=self._settings["chat_template"],
            **self._settings["named_tokens"],
        )

    def _whole(self, text: str) -> Tokens:
        return self._cache.encode(text) if self._cache else self._in_one_call(text)

    def _in_one_call(self, text: str) -> Tokens:
        # The batch call is the one that skips the work of tracking offsets.
        ids = self._ahead.pop(text, None) or self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return tuple(map(self._shared_ids.setdefault, ids, ids))

    def _flatten(self, runs: Iterable[list[int]]) -> Iterator[int]:
        # With one object for each id, a token takes 8 bytes instead of 40.
        return chain.from_iterable(map(self._shared_ids.setdefault, run, run) for run in runs)

    def _last_tokens(self, text: str, count: int) -> deque[int]:
        characters = 4 * count
        while True:
            cut = cut_before(text, characters)
            tokens = deque(self._flatten(piece.tokens for piece in pieces(self._backend, text, cut)), count)
            if len(tokens) == count or cut == 0:
                return tokens
            characters = 4 * (len(text) - cut)

    def _token_bytes(self, token: int) -> bytes:
        """What the token adds in the middle of a text, which may be a part of a character."""
        piece: str | None = self._backend.id_to_token(token)
        decoders = self._settings["decoders"]
        if piece is None:
            return b""
        if token in self.special_tokens:
            return piece.encode()
        if "ByteLevel" in decoders:
            is_bytes = _BYTE_OF_CHARACTER.keys() >= set(piece)
            return bytes(map(_BYTE_OF_CHARACTER.__getitem__, piece)) if is_bytes else piece.encode()
        if "ByteFallback" in decoders and (byte := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        # Decoders treat the first token specially, so another goes before this one.
        text: str = self._backend.decoder.decode(["a", piece]) if decoders else f"a {piece}"
        return text.removeprefix("a").encode()
