"""Prompt templates. A placeholder is a column's name, never an expression as in str.format."""

import re
from collections.abc import Sequence
from typing import Any

from ovbatch_core.errors import UsageError
from ovbatch_core.json_codec import as_text

BRACES = "write {{ and }} for braces that are only text"

_PIECE = re.compile(r"\{\{|\}\}|\{([^{}]+)\}|[{}]|[^{}]+")


class Template:
    def __init__(self, text: str) -> None:
        self.names: list[str] = []
        self._texts = [""]  # before, between and after the placeholders
        for piece in _PIECE.finditer(text):
            if piece[1]:
                self.names.append(piece[1])
                self._texts.append("")
            elif piece[0] in ("{", "}"):
                raise UsageError(f"--template has a lone {piece[0]} at character {piece.start() + 1}; {BRACES}")
            else:
                self._texts[-1] += piece[0][0] if piece[0] in ("{{", "}}") else piece[0]
        if not self.names:
            raise UsageError('--template names no column; put one in braces, as in "Summarise: {body}"')

    def render(self, values: Sequence[Any]) -> str:
        """One value for each of `names`. A null leaves its placeholder empty."""
        texts = ("" if value is None else as_text(value) for value in values)
        return self._texts[0] + "".join(text + after for text, after in zip(texts, self._texts[1:], strict=True))
