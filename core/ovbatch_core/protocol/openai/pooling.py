"""The endpoints that rerank, score pairs and classify, in the shapes of vLLM's and Cohere's APIs."""

from typing import Any

from pydantic import AliasChoices, BaseModel, Field

from ovbatch_core.domain.jobs import JobOptions
from ovbatch_core.domain.requests import ClassifyRequest, RerankRequest
from ovbatch_core.domain.rows import Fields
from ovbatch_core.errors import ErrorCode, RowError
from ovbatch_core.protocol.fields import parse_prompts, parse_text, parse_texts, validated, without_nulls
from ovbatch_core.protocol.openai.responses import Reply, usage_fields

# vLLM has had each of these names for the two sides of /v1/score.
QUERIES = ("queries", "text_1", "data_1")
DOCUMENTS = ("documents", "text_2", "data_2", "items")
_ACTIVATION = ("use_activation", "activation")
OTHER_FIELDS = (*_ACTIVATION, "priority", "request_id", "cache_salt")  # the last three cannot change an answer
SCORE_FIELDS = (*OTHER_FIELDS, *QUERIES, *DOCUMENTS)


class _Options(BaseModel):
    model: str | None = None
    use_activation: bool = Field(True, validation_alias=AliasChoices(*_ACTIVATION), description="False gives logits.")
    truncate_prompt_tokens: int = Field(-1, ge=-1, description="Cut to this length, and not to the model's.")

    @property
    def max_length(self) -> int | None:
        return self.truncate_prompt_tokens if self.truncate_prompt_tokens > 0 else None


class _PairOptions(_Options):
    instruction: str | None = Field(None, description="What relevant means, for a language model.")
    max_tokens_per_doc: int = Field(0, ge=0)


class _RerankOptions(_PairOptions):
    top_n: int = Field(0, ge=0, description="How many of the best to return. 0 returns all.")
    return_documents: bool = True


class RerankBody(_RerankOptions):
    """Order documents by their relevance to a query."""

    query: str
    documents: list[str | dict[str, str]]


class ScoreBody(_PairOptions):
    """Score each document against one query, or against a query of its own."""

    queries: str | list[str]
    documents: str | list[str]


class ClassifyBody(_Options):
    """Give the probability of each of a classifier's labels, for each input."""

    input: str | list[str] | list[int] | list[list[int]]


def parse_rerank(body: Fields, job: JobOptions) -> RerankRequest:
    options = validated(_RerankOptions, job.defaults | without_nulls(body))
    return _request((parse_text("query", body.get("query")),), _documents(body), options)


def parse_score(body: Fields, job: JobOptions) -> RerankRequest:
    first, second = _name_in(body, QUERIES), _name_in(body, DOCUMENTS)
    queries, documents = parse_texts(first, body.get(first)), parse_texts(second, body.get(second))
    if len(queries) not in (1, len(documents)):
        message = f'"{first}" has {len(queries):,} entries and "{second}" has {len(documents):,}'
        raise RowError(ErrorCode.INVALID_VALUE, f"{message}; give one query, or one for each document")
    return _request(queries, documents, validated(_PairOptions, job.defaults | without_nulls(body)))


def parse_classify(body: Fields, job: JobOptions) -> ClassifyRequest:
    options = validated(_Options, body)
    return ClassifyRequest(parse_prompts("input", body.get("input")), options.use_activation, options.max_length)


def rerank_body(reply: Reply) -> Fields:
    options, documents = validated(_RerankOptions, reply.request_body), _documents(reply.request_body)
    scores = reply.result.relevances
    results = [
        {"index": index, "relevance_score": scores[index]}
        | ({"document": {"text": documents[index]}} if options.return_documents else {})
        for index in reply.result.ranking[: options.top_n or None]
    ]
    return {"id": f"rerank-{reply.request_id}", "model": reply.model, "results": results, **usage_fields(reply.result)}


def score_body(reply: Reply) -> Fields:
    return _listing(reply, "score", [{"object": "score", "score": score} for score in reply.result.relevances])


def classify_body(reply: Reply) -> Fields:
    each = reply.result.classifications
    entries = [{"label": one.label, "probs": list(one.scores), "num_classes": len(one.scores)} for one in each]
    return _listing(reply, "classify", entries)


def _listing(reply: Reply, id_prefix: str, entries: list[Fields]) -> Fields:
    return {
        "id": f"{id_prefix}-{reply.request_id}",
        "object": "list",
        "created": int(reply.created),
        "model": reply.model,
        "data": [{"index": index, **entry} for index, entry in enumerate(entries)],
        **usage_fields(reply.result, completion_tokens=0),
    }


def _request(queries: tuple[str, ...], documents: tuple[str, ...], options: _PairOptions) -> RerankRequest:
    return RerankRequest(
        queries,
        documents,
        instruction=options.instruction or None,
        use_activation=options.use_activation,
        max_length=options.max_length,
        max_document_tokens=options.max_tokens_per_doc or None,
    )


def _documents(body: Fields) -> tuple[str, ...]:
    """Cohere's first API takes objects, and reads their "text"."""
    given: Any = body.get("documents")
    if isinstance(given, list):
        given = [each.get("text", each) if isinstance(each, dict) else each for each in given]
    return parse_texts("documents", given)


def _name_in(body: Fields, names: tuple[str, ...]) -> str:
    first, *others = [name for name in names if body.get(name) is not None] or names[:1]
    if others:
        raise RowError(ErrorCode.INVALID_VALUE, f'the request has both "{first}" and "{others[0]}"; keep one of them')
    return first
