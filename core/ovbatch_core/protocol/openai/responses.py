"""Results as OpenAI's response bodies."""

import base64
import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np

from ovbatch_core.domain.results import Alternative, Generation, Position, Result
from ovbatch_core.domain.rows import Fields
from ovbatch_core.errors import ErrorCode

_OUR_FAULTS = (ErrorCode.ENGINE_CRASHED, ErrorCode.NUMERICAL_ERROR)


class Reply(NamedTuple):
    """All that a response body is made of."""

    request_body: Fields
    result: Result
    request_id: str
    model: str
    created: float


def status_code(error_code: str) -> int:
    return 500 if error_code in _OUR_FAULTS else 400


def error_body(failure: Result) -> Fields:
    kind = "server_error" if failure.error_code in _OUR_FAULTS else "invalid_request_error"
    return {"error": {"message": failure.error_message, "type": kind, "param": None, "code": failure.error_code}}


def completion_body(reply: Reply) -> Fields:
    return _generation_body(reply, "cmpl", "text_completion", map(_text_choice, reply.result.generations))


def chat_body(reply: Reply) -> Fields:
    each = enumerate(reply.result.generations)
    choices = (_chat_choice(generation, f"{reply.request_id}/{index}") for index, generation in each)
    return _generation_body(reply, "chatcmpl", "chat.completion", choices)


def embeddings_body(reply: Reply) -> Fields:
    """The vectors in it are NumPy arrays."""
    as_base64 = reply.request_body.get("encoding_format") == "base64"
    data = [_embedding(index, vector, as_base64) for index, vector in enumerate(reply.result.vectors)]
    return {"object": "list", "data": data, "model": reply.model, **usage_fields(reply.result)}


def header(reply: Reply, id_prefix: str, kind: str) -> Fields:
    """What a completion or a chat has in common with each chunk of its stream."""
    return {
        "id": f"{id_prefix}-{reply.request_id}",
        "object": kind,
        "created": int(reply.created),
        "model": reply.model,
    }


def _generation_body(reply: Reply, id_prefix: str, kind: str, contents: Iterable[Fields]) -> Fields:
    choices = [
        {"index": index, **content, "finish_reason": generation.finish_reason}
        for index, (generation, content) in enumerate(zip(reply.result.generations, contents, strict=True))
    ]
    return header(reply, id_prefix, kind) | {"choices": choices} | generation_usage(reply.result)


def generation_usage(result: Result) -> Fields:
    return usage_fields(result, completion_tokens=result.completion_tokens)


def usage_fields(result: Result, **more: int) -> Fields:
    counts = {"prompt_tokens": result.prompt_tokens, "total_tokens": result.prompt_tokens + result.completion_tokens}
    return _with_truncation(result, counts | more)


def input_output_usage(result: Result, reasoning_tokens: int = 0) -> Fields:
    """As the Responses and Decisions APIs spell it."""
    usage = {
        "input_tokens": result.prompt_tokens,
        # A result does not record which of its tokens another request had computed.
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": result.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
        "total_tokens": result.prompt_tokens + result.completion_tokens,
    }
    return _with_truncation(result, usage)


def _with_truncation(result: Result, usage: Fields) -> Fields:
    return {"usage": usage} | ({"truncated": True} if result.truncated else {})


def _embedding(index: int, vector: bytes, as_base64: bool) -> Fields:
    embedding = base64.b64encode(vector).decode() if as_base64 else np.frombuffer(vector, "<f4")
    return {"object": "embedding", "index": index, "embedding": embedding}


def _text_choice(generation: Generation) -> Fields:
    positions = generation.positions
    return {
        "text": generation.text,
        "logprobs": None if positions is None else completion_logprobs(positions),
    }


def _chat_choice(generation: Generation, key: str) -> Fields:
    positions = generation.positions
    message: Fields = {"role": "assistant", "content": generation.text, "refusal": None}
    if generation.reasoning is not None:
        message["reasoning"] = generation.reasoning
    if generation.tool_calls:
        message |= {"content": generation.text or None, "tool_calls": chat_tool_calls(generation, key)}
    return {"message": message, "logprobs": None if positions is None else chat_logprobs(positions)}


def chat_tool_calls(generation: Generation, key: str) -> list[Fields]:
    """`key` names the generation, and so gives each of its calls an id."""
    return [
        {"id": f"call_{_digest(f'{key}/{index}')}", "type": "function", "function": asdict(call)}
        for index, call in enumerate(generation.tool_calls)
    ]


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=12).hexdigest()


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
    """A token's text; part of a character is written in escapes, as OpenAI does it."""
    try:
        return token.utf8.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.utf8)
