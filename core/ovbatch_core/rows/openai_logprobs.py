"""Logprobs in the two forms that OpenAI documents, one for completions and one for chat."""

from collections.abc import Sequence
from typing import Any

from ovbatch_core.results import Alternative, Position
from ovbatch_core.rows import Fields


def completion_logprobs(positions: Sequence[Position]) -> Fields:
    return {
        "tokens": [_readable(position.token) for position in positions],
        "token_logprobs": [position.token.logprob for position in positions],
        "top_logprobs": [_by_text(position) for position in positions],
        "text_offset": [position.offset for position in positions],
    }


def chat_logprobs(positions: Sequence[Position]) -> Fields:
    content = [
        {**_entry(position.token), "top_logprobs": [_entry(other) for other in position.alternatives]}
        for position in positions
    ]
    return {"content": content, "refusal": None}


def _entry(token: Alternative) -> Fields:
    return {"token": _readable(token), "logprob": token.logprob, "bytes": list(token.utf8)}


def _by_text(position: Position) -> dict[str, Any] | None:
    """The likeliest tokens and the chosen one. Where two read alike, the chosen or likelier keeps the text."""
    chosen = position.token
    if chosen.logprob is None:
        return None
    top: dict[str, Any] = {}
    for token in position.alternatives:
        text = _readable(token)
        if token.id != chosen.id and (text in top or text == _readable(chosen)):
            text = f"token_id:{token.id}"
        top[text] = token.logprob
    top[_readable(chosen)] = chosen.logprob
    return top


def _readable(token: Alternative) -> str:
    """A token's text; part of a character is spelt in escapes, as OpenAI does it."""
    try:
        return token.utf8.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.utf8)
