"""A few requests of each kind, for each kind of model."""

import json
from dataclasses import replace

from ovbatch_core.domain.questions import YES_OR_NO, Label, Question
from ovbatch_core.domain.requests import (
    ChatRequest,
    ClassifyRequest,
    CompletionRequest,
    DecisionRequest,
    Request,
    RerankRequest,
    Sampling,
    ScoreRequest,
    TextRequest,
)
from ovbatch_core.domain.tools import Tool, ToolUse
from ovbatch_worker.engines.accuracy import TEXTS
from ovbatch_worker.models.prepared import PreparedModel

# Sampling and penalties are worked out on the host, and would only hide whether two devices agree.
_GREEDY = Sampling(max_tokens=12)
_SCHEMA = json.dumps({"type": "object", "properties": {"topic": {"type": "string"}}, "required": ["topic"]})
_TOOL = Tool(name="file", description="Files a text.", parameters=_SCHEMA, is_enforced=True)
_QUESTIONS = (
    Question("choice", "What is it about?", (Label("nature"), Label("arithmetic"), Label("computer code"))),
    Question("predicate", "Is it in English?", YES_OR_NO),
)
_QUERY = "How do plants breathe?"


def requests_by_kind(model: PreparedModel, opening: str) -> dict[str, list[Request]]:
    """Every text begins with `opening`, so that another opening finds none of them in a cache."""
    texts = [f"{opening} {text}" for text in TEXTS]
    long = " ".join([opening, *TEXTS * 3])  # more than one step, and many cache blocks
    if model.kind == "language":
        return _language_requests(texts[:4], long)
    if model.kind == "embedding":
        return {"embedding": [TextRequest(text) for text in (*texts, long)]}
    if len(model.labels) > 1:
        return {"classification": [ClassifyRequest((*texts, long))]}
    return {"reranking": [RerankRequest((_QUERY,), (*texts, long))]}


def _language_requests(texts: list[str], long: str) -> dict[str, list[Request]]:
    chats = [({"role": "user", "content": text},) for text in texts]
    with_logprobs = replace(_GREEDY, logprobs=2)
    return {
        "completion": [CompletionRequest((text,), _GREEDY) for text in texts],
        "long completion": [CompletionRequest((long,), _GREEDY)],
        "chat": [ChatRequest(chat, _GREEDY) for chat in chats],
        "logprobs": [CompletionRequest((text,), with_logprobs, echo=True) for text in texts],
        "choices": [ScoreRequest(f"On the whole: {text}", (" That is so.", " That is not so.")) for text in texts],
        "long text": [TextRequest(long)],
        "labels": [DecisionRequest(text, _QUESTIONS) for text in texts[:2]],
        "JSON schema": [ChatRequest(chat, replace(with_logprobs, json_schema=_SCHEMA)) for chat in chats],
        "tool call": [ChatRequest(chats[0], with_logprobs, tool_use=ToolUse(tools=(_TOOL,), is_required=True))],
        "reranking": [RerankRequest((_QUERY,), tuple(texts[:2]))],
    }
