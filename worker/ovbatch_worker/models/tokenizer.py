"""Turns text into a prepared model's tokens and back, as transformers does but without importing it."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import tokenizers

from ovbatch_core.errors import ErrorCode, RowError
from ovbatch_worker.models.prepared import PreparedModel

BACKEND_FILE = "tokenizer.json"
SETTINGS_FILE = "tokenizer_settings.json"

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")

# Byte-level BPE spells each printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_CHARACTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Tokenizer:
    def __init__(self, model: PreparedModel) -> None:
        self._model = model
        self._backend = tokenizers.Tokenizer.from_file(str(model.folder / BACKEND_FILE))
        self._settings = json.loads((model.folder / SETTINGS_FILE).read_bytes())
        self._backend.encode_special_tokens = self._settings["split_special_tokens"]
        self._added = self._backend.get_added_tokens_decoder()
        self._bytes: dict[int, bytes] = {}
        self.special_tokens = frozenset(token for token, added in self._added.items() if added.special)
        self.prefix_token: int | None = self._settings["prefix_token"]
        self.has_chat_template = self._settings["chat_template"] is not None
        self.adds_leading_space: bool = self._settings["adds_leading_space"]

    def encode(self, text: str, *, special_tokens: bool = True) -> list[int]:
        # The batch call is the one that skips the work of tracking offsets.
        tokens: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=special_tokens)[0].ids
        return tokens

    def offsets(self, text: str) -> list[int]:
        """The character at which each token of `encode(text)` starts."""
        encoding = self._backend.encode(text)
        starts, in_text = [], False
        for (start, _), sequence in zip(encoding.offsets, encoding.sequence_ids, strict=True):
            in_text = in_text or sequence is not None
            starts.append(len(text) if in_text and sequence is None else start)
        return list(accumulate(starts, max))

    def encode_to_embed(self, text: str) -> tuple[list[int], bool]:
        """The tokens that sentence-transformers would feed the model, and whether the text was cut."""
        encoding = self._backend.encode_batch_fast([text], add_special_tokens=False)[0]
        room = self._model.max_length - self._backend.num_special_tokens_to_add(False)
        is_cut = len(encoding) > room
        encoding.truncate(room, direction=self._settings["truncation_side"])
        return self._backend.post_process(encoding).ids, is_cut

    def token_bytes(self, token: int) -> bytes:
        """What the token adds in the middle of a text, which may be a part of a character."""
        if token not in self._bytes:
            self._bytes[token] = self._spell(token)
        return self._bytes[token]

    def render_chat(self, messages: Sequence[Mapping[str, str]], /, **template_arguments: Any) -> str:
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

    def _spell(self, token: int) -> bytes:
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
        # Decoders treat the first token apart, so another goes before this one.
        text: str = self._backend.decoder.decode(["a", piece]) if decoders else f"a {piece}"
        return text.removeprefix("a").encode()
