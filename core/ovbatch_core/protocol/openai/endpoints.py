"""The table of the inference endpoints. The routes, the batch lines and the aliases of paths all read it."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from itertools import dropwhile
from typing import Any, Literal

from pydantic import BaseModel, Field

from ovbatch_core.domain.jobs import JobOptions
from ovbatch_core.domain.requests import EmbeddingRequest, Request
from ovbatch_core.domain.rows import Fields
from ovbatch_core.errors import ErrorCode, RowError
from ovbatch_core.protocol import sampling
from ovbatch_core.protocol.fields import (
    invalid_value,
    parse_prompts,
    quote_value,
    suggest_field,
    validated,
    without_nulls,
)
from ovbatch_core.protocol.openai import decisions, events, pooling, responses
from ovbatch_core.protocol.openai.envelope import Envelope
from ovbatch_core.protocol.openai.responses_api import request as response_request
from ovbatch_core.protocol.openai.responses_api.body import response_body
from ovbatch_core.protocol.openai.responses_api.events import ResponseStream

# These cannot change an answer.
IGNORED = {
    "metadata",
    "model",
    "parallel_tool_calls",  # but by a chat that has tools
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "stream_options",
    "user",
}
_VERSIONS = ("v1", "v2", "v3")  # OpenVINO Model Server has these endpoints under /v3, and Cohere reranks under /v2
_URL = re.compile(r"(?:https?://[^/]+/)?(?P<path>[^?]*)(?:\?api-version=[^&]*)?")

_Prompts = str | list[str] | list[int] | list[list[int]]


@dataclass(frozen=True, kw_only=True)
class Endpoint:
    url: str
    operation: str  # its name in the OpenAPI document
    kind: str  # the kind of row whose result columns its batch lines get
    body: type[BaseModel]  # its docstring describes the route
    other_fields: Collection[str] = ()  # those that the parser knows, and that the OpenAPI document leaves out
    parser: Callable[[Fields, JobOptions], Request]
    render: Callable[[responses.Reply], Fields]
    stream: Callable[[responses.Reply], events.EventStream] | None = None

    @cached_property
    def known_fields(self) -> set[str]:
        return {*self.body.model_fields, *self.other_fields, *IGNORED}

    def parse(self, body: Fields, job: JobOptions) -> Request:
        for name, value in body.items():
            if value is not None and name not in self.known_fields:
                message = f"{self.url} has no field {quote_value(name)}; {suggest_field(name, self.known_fields)}"
                raise RowError(ErrorCode.UNSUPPORTED_FIELD, message)
        return self.parser(body, job)

    def parse_direct(self, body: Fields) -> Request:
        """Unlike the line of a batch, it may ask for a stream."""
        return self.parse(body | {"stream": None} if self.stream else body, JobOptions())


class CompletionBody(sampling.CompletionOptions, Envelope):
    """Continue or score prompts, given as text or as token ids."""

    prompt: _Prompts
    temperature: float = Field(1.0, ge=0, le=2)


def _parse_completion(body: Fields, job: JobOptions) -> Request:
    return sampling.parse_completion(parse_prompts("prompt", body.get("prompt")), body, job, "openai")


class ChatBody(sampling.FullChatOptions, Envelope):
    """Answer a conversation."""

    messages: list[Fields] = Field(examples=[[{"role": "user", "content": "Hello"}]])
    temperature: float = Field(1.0, ge=0, le=2)


def _parse_chat(body: Fields, job: JobOptions) -> Request:
    return sampling.parse_chat("messages", body, job, "openai")


class EmbeddingOptions(BaseModel):
    dimensions: int | None = Field(None, ge=1)
    encoding_format: Literal["float", "base64"] = "float"


class EmbeddingBody(EmbeddingOptions):
    """Give a vector for each input."""

    model: str | None = None
    input: _Prompts


def _parse_embeddings(body: Fields, job: JobOptions) -> Request:
    options = validated(EmbeddingOptions, job.defaults | without_nulls(body) | job.overrides)
    return EmbeddingRequest(parse_prompts("input", body.get("input")), options.dimensions)


COMPLETIONS = Endpoint(
    url="/v1/completions",
    operation="create_completion",
    kind="prompt",
    body=CompletionBody,
    other_fields=sampling.REFUSED,
    parser=_parse_completion,
    render=responses.completion_body,
    stream=events.CompletionStream,
)
CHAT = Endpoint(
    url="/v1/chat/completions",
    operation="create_chat_completion",
    kind="messages",
    body=ChatBody,
    other_fields=sampling.REFUSED,
    parser=_parse_chat,
    render=responses.chat_body,
    stream=events.ChatStream,
)
RESPONSES = Endpoint(
    url="/v1/responses",
    operation="create_response",
    kind="responses",
    body=response_request.ResponseBody,
    other_fields=response_request.OTHER_FIELDS,
    parser=response_request.parse_response,
    render=response_body,
    stream=ResponseStream,
)
EMBEDDINGS = Endpoint(
    url="/v1/embeddings",
    operation="create_embeddings",
    kind="input",
    body=EmbeddingBody,
    parser=_parse_embeddings,
    render=responses.embeddings_body,
)
DECISIONS = Endpoint(
    url="/v1/decisions",
    operation="create_decision",
    kind="questions",
    body=decisions.DecisionBody,
    parser=decisions.parse_decision,
    render=decisions.decision_body,
)
RERANK = Endpoint(
    url="/v1/rerank",
    operation="rerank",
    kind="documents",
    body=pooling.RerankBody,
    other_fields=pooling.OTHER_FIELDS,
    parser=pooling.parse_rerank,
    render=pooling.rerank_body,
)
SCORE = Endpoint(
    url="/v1/score",
    operation="score_pairs",
    kind="queries",
    body=pooling.ScoreBody,
    other_fields=pooling.SCORE_FIELDS,
    parser=pooling.parse_score,
    render=pooling.score_body,
)
CLASSIFY = Endpoint(
    url="/v1/classify",
    operation="classify",
    kind="classify",
    body=pooling.ClassifyBody,
    other_fields=pooling.OTHER_FIELDS,
    parser=pooling.parse_classify,
    render=pooling.classify_body,
)
ENDPOINTS = {each.url: each for each in (COMPLETIONS, CHAT, RESPONSES, EMBEDDINGS, DECISIONS, RERANK, SCORE, CLASSIFY)}
_VERSIONED = {"batches", "files", "models", *(url.split("/")[2] for url in ENDPOINTS)}


def canonical_path(path: str) -> str:
    """From the base URLs that people configure: with no /v1, with /v1 twice, with /v2 or /v3, or as Azure has them."""
    parts = [part for part in path.split("/") if part]
    if parts[:1] == ["openai"]:
        parts = parts[1:]
    if parts[:1] == ["deployments"]:
        parts = parts[2:]
    is_versioned = bool(parts) and (parts[0] in _VERSIONS or parts[0] in _VERSIONED)
    return "/" + "/".join([*["v1"] * is_versioned, *dropwhile(_VERSIONS.__contains__, parts)])


def find_endpoint(url: Any) -> Endpoint | None:
    found = _URL.fullmatch(url) if isinstance(url, str) else None
    return (ENDPOINTS.get(url) or ENDPOINTS.get(canonical_path(found["path"]))) if found else None


def parse_url(url: Any) -> Endpoint:
    if endpoint := find_endpoint(url):
        return endpoint
    raise RowError(ErrorCode.UNKNOWN_URL, f'"url" is {quote_value(url)}; it must be one of {", ".join(ENDPOINTS)}')


def parse_line(fields: Fields, job: JobOptions) -> Request:
    """One line of a batch file."""
    endpoint, method, body = parse_url(fields.get("url")), fields.get("method", "POST"), fields.get("body")
    if not isinstance(method, str) or method.upper() != "POST":
        raise invalid_value("method", method, '"POST"')
    if not isinstance(body, dict):
        raise invalid_value("body", body, "an object")
    return endpoint.parse(body, job)
