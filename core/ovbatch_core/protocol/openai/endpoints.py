"""OpenAI's request bodies and batch lines, read into requests."""

import re
from typing import Any, Literal

from pydantic import BaseModel, Field

from ovbatch_core.domain.jobs import JobOptions
from ovbatch_core.domain.requests import EmbeddingRequest, Request
from ovbatch_core.domain.rows import Fields
from ovbatch_core.errors import ErrorCode, RowError
from ovbatch_core.protocol import fields as values
from ovbatch_core.protocol import sampling, shared_options

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
EMBEDDINGS = "/v1/embeddings"

# Azure has no /v1, or /openai and a deployment's name in its place. OpenVINO Model Server has /v3.
_URL = re.compile(
    r"(?:https?://[^/]+)?/*(?:openai/)?(?:deployments/[^/]+/)?(?:v[13]/)*"
    r"(completions|chat/completions|embeddings)/*(?:\?api-version=[^&]*)?"
)

# OpenAI's chat has no limit of its own, and one model that rambles would hold the cache for a whole context.
CHAT_MAX_TOKENS = 1024

IGNORED = {
    "metadata",
    "model",
    "parallel_tool_calls",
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
"""Fields that cannot change the answer."""


class EmbeddingOptions(BaseModel):
    dimensions: int | None = Field(None, ge=1)
    encoding_format: Literal["float", "base64"] = "float"


KNOWN_FIELDS = {
    COMPLETIONS: {"prompt", *sampling.CompletionOptions.model_fields, *sampling.REFUSED, *IGNORED},
    CHAT: {"messages", *sampling.ChatOptions.model_fields, *sampling.REFUSED, *IGNORED},
    EMBEDDINGS: {"input", *EmbeddingOptions.model_fields, *IGNORED},
}


def endpoint_of(url: Any) -> str | None:
    """Which of the three endpoints a URL means."""
    found = _URL.fullmatch(url) if isinstance(url, str) else None
    return f"/v1/{found[1]}" if found else None


def parse_line(fields: Fields, job: JobOptions) -> Request:
    """One line of a batch file."""
    url, method, body = endpoint_of(fields.get("url")), fields.get("method", "POST"), fields.get("body")
    if url is None:
        message = f'"url" is {values.quote_value(fields.get("url"))}; it must be one of {", ".join(KNOWN_FIELDS)}'
        raise RowError(ErrorCode.UNKNOWN_URL, message)
    if not isinstance(method, str) or method.upper() != "POST":
        raise values.invalid("method", method, '"POST"')
    if not isinstance(body, dict):
        raise values.invalid("body", body, "an object")
    return parse_body(url, body, job)


def parse_body(url: str, body: Fields, job: JobOptions) -> Request:
    """The body of a request to one of the three endpoints."""
    _refuse_unknown_fields(url, body)
    if url == EMBEDDINGS:
        options = values.validated(EmbeddingOptions, {**job.defaults, **values.given(body), **job.overrides})
        return EmbeddingRequest(values.prompts("input", body.get("input")), options.dimensions)
    if url == CHAT:
        return shared_options.chat("messages", body, job, {"max_tokens": CHAT_MAX_TOKENS, "temperature": 1.0})
    prompts = values.prompts("prompt", body.get("prompt"))
    return shared_options.complete(prompts, body, job, {"max_tokens": 16, "temperature": 1.0})


def _refuse_unknown_fields(url: str, body: Fields) -> None:
    for name, value in body.items():
        if value is not None and name not in KNOWN_FIELDS[url]:
            advice = values.advice(name, KNOWN_FIELDS[url])
            raise RowError(ErrorCode.UNSUPPORTED_FIELD, f"{url} has no field {values.quote_value(name)}; {advice}")
