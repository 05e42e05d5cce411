"""Makes the tokens that sentence-transformers would feed an embedding model for a text."""

from collections.abc import Mapping
from itertools import takewhile
from typing import Any

from ovbatch_core.constants import Side
from ovbatch_core.domain.requests import Tokens
from ovbatch_worker.models.prepared import PreparedModel
from ovbatch_worker.models.tokenizer import Tokenizer

# The prompts that `encode_query` and `encode_document` choose.
_TASKS = {"query": "query", "document": "document", "passage": "document", "corpus": "document"}


class EmbeddingTokenizer:
    def __init__(self, model: PreparedModel, tokenizer: Tokenizer, prompt: str, prompt_name: str | None = None) -> None:
        self._tokenizer, self._prompt, self._chat = tokenizer, prompt, model.chat
        self._task = _TASKS.get(prompt_name or "")
        self.max_length = model.task_lengths.get(self._task or "", model.max_length)

    def encode(self, text: str, side: Side | None = None, max_length: int | None = None) -> tuple[Tokens, bool]:
        """The tokens, and whether the text was cut."""
        max_length = max_length or self.max_length
        if not self._chat:
            return self._tokenizer.encode_to_embed(self._prompt + text, max_length, side)
        side = side or self._tokenizer.truncation_side
        whole = self._tokenizer.excerpt(self._render(self._chat, text), max_length, side, special_tokens=False)
        tokens = whole.cut_to(max_length, side)
        is_cut = len(tokens) < len(whole.tokens)
        if is_cut and self._chat["restore_suffix"] and (suffix := self._suffix(self._chat)[-len(tokens) :]):
            tokens = tokens[: -len(suffix)] + suffix
        return tokens, is_cut

    def room(self) -> int:
        """The tokens that the prompt, the template and the special tokens leave for a text."""
        return self.max_length - len(self.encode("")[0])

    def _suffix(self, chat: Mapping[str, Any]) -> Tokens:
        """What the template writes after any text. Pooling by the last token reads it, so a cut text keeps it."""
        one, other = (
            self._tokenizer.encode(self._render(chat, text), special_tokens=False)[::-1] for text in ("0", "1 2 3 4")
        )
        common = takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
        return tuple(token for token, _ in common)[::-1]

    def _render(self, chat: Mapping[str, Any], text: str) -> str:
        turns = [("system", self._prompt), ("user", text)] if self._prompt else [("user", text)]
        messages: list[dict[str, Any]] = [
            {"role": role, "content": content if chat["format"] == "flat" else [{"type": "text", "text": content}]}
            for role, content in turns
        ]
        task = {"task": self._task} if self._task else {}
        return self._tokenizer.render_chat(messages, **{"add_generation_prompt": False, **task, **chat["arguments"]})
