"""A finished answer as the server-sent events of `stream: true`."""

import json
from collections.abc import Iterator

from ovbatch_core.domain.rows import Fields


def as_events(reply: Fields, *, include_usage: bool) -> str:
    is_chat = reply["object"] == "chat.completion"
    head = {**reply, "object": "chat.completion.chunk" if is_chat else reply["object"], "usage": None}
    pieces = [piece for choice in reply["choices"] for piece in (_chat_pieces(choice) if is_chat else [choice])]
    chunks = [head | {"choices": [piece]} for piece in pieces]
    if include_usage:
        chunks.append(head | {"choices": [], "usage": reply["usage"]})
    # ASCII only, since some clients also end a line at U+2028.
    return "".join(f"data: {data}\n\n" for data in (*map(json.dumps, chunks), "[DONE]"))


def _chat_pieces(choice: Fields) -> Iterator[Fields]:
    """The role comes alone: the SDK's accumulator counts the logprobs of a choice's first chunk twice."""
    blank = {"index": choice["index"], "logprobs": None, "finish_reason": None}
    message = {name: value for name, value in choice["message"].items() if name != "role"}
    yield blank | {"delta": {"role": "assistant", "content": ""}}
    yield blank | {"delta": message, "logprobs": choice["logprobs"]}
    yield blank | {"delta": {}, "finish_reason": choice["finish_reason"]}
