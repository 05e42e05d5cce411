"""Completions, chat and embeddings that are answered at once, by the workers that also run the batches."""

import asyncio
import time

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, Field
from starlette.requests import ClientDisconnect

from ovbatch_api.bodies import JsonBody, described_by
from ovbatch_api.catalogue import Catalogue, refuse_foreign_tokens
from ovbatch_api.errors import ApiError
from ovbatch_api.events import as_events
from ovbatch_api.services import Server, Services
from ovbatch_api.switchboard import Line, no_worker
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
async def create_completion(request: Request, body: JsonBody, server: Server) -> Response:
    """Continue or score prompts, given as text or as token ids."""
    return await _answer(COMPLETIONS, request, body, server)


@router.post(CHAT, openapi_extra=described_by(ChatRequest))
async def create_chat_completion(request: Request, body: JsonBody, server: Server) -> Response:
    """Answer a conversation."""
    return await _answer(CHAT, request, body, server)


@router.post(EMBEDDINGS, openapi_extra=described_by(EmbeddingRequest))
async def create_embeddings(request: Request, body: JsonBody, server: Server) -> Response:
    """Give a vector for each input."""
    return await _answer(EMBEDDINGS, request, body, server)


async def _answer(url: str, request: Request, body: Fields, server: Services) -> Response:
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


def _place(url: str, body: Fields, envelope: Envelope, server: Services) -> tuple[str, Line]:
    catalogue = server.catalogue()
    name = envelope.model or _only_model(catalogue)
    served = catalogue.find(name)
    parse_body(url, body, JobOptions())
    refuse_foreign_tokens(body, name, served)
    if not catalogue.worker_count(served):
        raise no_worker(served)
    line = Line(served)
    return server.switchboard.place(line, url, body), line


def _only_model(catalogue: Catalogue) -> str:
    if len(catalogue.models) != 1:
        message = f'"model" is missing; the served models are {", ".join(catalogue.models) or "none"}'
        raise ApiError(400, ErrorCode.INVALID_VALUE.value, message, param="model")
    return catalogue.models[0]


async def _unless_abandoned(line: Line, request: Request) -> Result:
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
