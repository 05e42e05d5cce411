"""Completions, chat and embeddings that are answered at once, by the workers that also run the batches."""

import asyncio
import json
import time
from collections.abc import Iterator

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, Field
from starlette.requests import ClientDisconnect

from ovbatch_api.errors import ApiError
from ovbatch_api.parsing.json_body import JsonBody, described_by
from ovbatch_api.services.direct_requests import PendingRequest, no_worker
from ovbatch_api.services.models import ServedModels, refuse_foreign_tokens
from ovbatch_api.state import AppState, State
from ovbatch_core.domain.jobs import JobOptions
from ovbatch_core.domain.results import Result
from ovbatch_core.domain.rows import Fields
from ovbatch_core.errors import ErrorCode
from ovbatch_core.json_codec import dump_json
from ovbatch_core.protocol import fields, sampling
from ovbatch_core.protocol.openai.endpoints import CHAT, COMPLETIONS, EMBEDDINGS, EmbeddingOptions, parse_body
from ovbatch_core.protocol.openai.responses import response_body

router = APIRouter(tags=["direct"])

Prompts = str | list[str] | list[int] | list[list[int]]


class StreamOptions(BaseModel):
    include_usage: bool = False


class Envelope(BaseModel):
    """The fields that are for the server. The rest of a body is for the worker."""

    model: str | None = Field(None, description="May be left out where one model is served.")
    stream: bool = Field(False, description="Answer with server-sent events, once the result is ready.")
    stream_options: StreamOptions = StreamOptions()


class CompletionRequest(sampling.CompletionOptions, Envelope):
    prompt: Prompts
    temperature: float = Field(1.0, ge=0, le=2)


class ChatRequest(sampling.ChatOptions, Envelope):
    messages: list[Fields] = Field(examples=[[{"role": "user", "content": "Hello"}]])
    temperature: float = Field(1.0, ge=0, le=2)


class EmbeddingRequest(EmbeddingOptions):
    model: str | None = None
    input: Prompts


@router.post(COMPLETIONS, openapi_extra=described_by(CompletionRequest))
async def create_completion(request: Request, body: JsonBody, server: State) -> Response:
    """Continue or score prompts, given as text or as token ids."""
    return await _answer(COMPLETIONS, request, body, server)


@router.post(CHAT, openapi_extra=described_by(ChatRequest))
async def create_chat_completion(request: Request, body: JsonBody, server: State) -> Response:
    """Answer a conversation."""
    return await _answer(CHAT, request, body, server)


@router.post(EMBEDDINGS, openapi_extra=described_by(EmbeddingRequest))
async def create_embeddings(request: Request, body: JsonBody, server: State) -> Response:
    """Give a vector for each input."""
    return await _answer(EMBEDDINGS, request, body, server)


async def _answer(url: str, request: Request, body: Fields, server: AppState) -> Response:
    envelope = fields.validated(Envelope, body)
    if url != EMBEDDINGS:
        body.pop("stream", None)
    request_id, line = await run_in_threadpool(_place, url, body, envelope, server)
    result = await _unless_abandoned(line, request)
    if result.error_code:
        raise ApiError.of_row(result.error_code, result.error_message or "")

    def render() -> Response:
        reply = response_body(url, body, result, request_id=request_id, model=line.served.model, created=time.time())
        headers = {"x-request-id": request_id}
        if envelope.stream:
            events = as_events(reply, include_usage=envelope.stream_options.include_usage)
            return Response(events, headers=headers, media_type="text/event-stream")
        return Response(dump_json(reply), headers=headers, media_type="application/json")

    return await run_in_threadpool(render)


def _place(url: str, body: Fields, envelope: Envelope, server: AppState) -> tuple[str, PendingRequest]:
    served_models = server.served_models()
    name = envelope.model or _only_model(served_models)
    served = served_models.find(name)
    parse_body(url, body, JobOptions())
    refuse_foreign_tokens(body, name, served)
    if not served_models.worker_count(served):
        raise no_worker(served)
    line = PendingRequest(served)
    return server.pending_requests.place(line, url, body), line


def _only_model(served_models: ServedModels) -> str:
    if len(served_models.models) != 1:
        message = f'"model" is missing; the served models are {", ".join(served_models.models) or "none"}'
        raise ApiError(400, ErrorCode.INVALID_VALUE.value, message, param="model")
    return served_models.models[0]


async def _unless_abandoned(line: PendingRequest, request: Request) -> Result:
    answer = asyncio.wrap_future(line.answer)
    # The body has been read, so the only message that can still come is the disconnect.
    departure = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait((answer, departure), return_when=asyncio.FIRST_COMPLETED)
        if not answer.done():
            raise ClientDisconnect
        return answer.result()
    finally:
        answer.cancel()
        departure.cancel()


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
