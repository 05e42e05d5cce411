"""Results as OpenAI's response bodies, logprobs and batch output lines."""

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np

from ovbatch_core.domain.jobs import Job
from ovbatch_core.domain.results import Alternative, Generation, Position, Result
from ovbatch_core.domain.rows import Fields, Row
from ovbatch_core.errors import ErrorCode
from ovbatch_core.protocol import shapes
from ovbatch_core.protocol.openai.endpoints import CHAT, EMBEDDINGS, endpoint_of

_OUR_FAULTS = (ErrorCode.ENGINE_CRASHED, ErrorCode.NUMERICAL_ERROR)


def output_line(job: Job, row: Row, result: Result) -> Fields:
    request_id = f"{job.id.removeprefix('batch_')}-{row.number}"
    if result.error_code:
        error = {"code": result.error_code, "message": result.error_message}
        status, body = status_code(result.error_code), error_body(result)
    else:
        error, status = None, 200
        body = response_body(
            endpoint_of(row.fields["url"]) or "",
            row.fields["body"],
            result,
            request_id=request_id,
            model=job.model or "",
            created=job.created_at,
        )
    return {
        "id": f"batch_req_{request_id}",
        "custom_id": shapes.custom_id_of(row.fields),
        "response": {"status_code": status, "request_id": request_id, "body": body},
        "error": error,
    }


def status_code(error_code: str) -> int:
    return 500 if error_code in _OUR_FAULTS else 400


def error_body(failure: Result) -> Fields:
    kind = "server_error" if failure.error_code in _OUR_FAULTS else "invalid_request_error"
    return {"error": {"message": failure.error_message, "type": kind, "param": None, "code": failure.error_code}}


def response_body(url: str, request: Fields, result: Result, *, request_id: str, model: str, created: float) -> Fields:
    """The answer of the endpoint `url` to the body `request`. Vectors in it are numpy arrays."""
    usage = {
        "prompt_tokens": result.prompt_tokens,
        "total_tokens": result.prompt_tokens + result.completion_tokens,
    }
    marks = {"truncated": True} if result.truncated else {}
    if url == EMBEDDINGS:
        as_base64 = request.get("encoding_format") == "base64"
        data = [_embedding(index, vector, as_base64) for index, vector in enumerate(result.vectors)]
        return {"object": "list", "data": data, "model": model, "usage": usage, **marks}
    prefix, kind, choice = (
        ("chatcmpl", "chat.completion", _chat_choice) if url == CHAT else ("cmpl", "text_completion", _text_choice)
    )
    return {
        "id": f"{prefix}-{request_id}",
        "object": kind,
        "created": int(created),
        "model": model,
        "choices": [
            {"index": index, **choice(generation), "finish_reason": generation.finish_reason}
            for index, generation in enumerate(result.generations)
        ],
        "usage": {**usage, "completion_tokens": result.completion_tokens},
        **marks,
    }


def _embedding(index: int, vector: bytes, as_base64: bool) -> Fields:
    embedding = base64.b64encode(vector).decode() if as_base64 else np.frombuffer(vector, "<f4")
    return {"object": "embedding", "index": index, "embedding": embedding}


def _text_choice(generation: Generation) -> Fields:
    positions = generation.positions
    return {
        "text": generation.text,
        "logprobs": None if positions is None else completion_logprobs(positions),
    }


def _chat_choice(generation: Generation) -> Fields:
    positions = generation.positions
    reasoning = {} if generation.reasoning is None else {"reasoning": generation.reasoning}
    return {
        "message": {"role": "assistant", "content": generation.text, "refusal": None, **reasoning},
        "logprobs": None if positions is None else chat_logprobs(positions),
    }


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
