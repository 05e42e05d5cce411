"""Results as flat records: the JSONL of plain rows, and the columns of every table."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from ovbatch_core.domain.jobs import Job
from ovbatch_core.domain.results import Result
from ovbatch_core.domain.rows import Fields, Row
from ovbatch_core.json_codec import DECODER, storable
from ovbatch_core.protocol import sampling_params, shapes
from ovbatch_core.protocol.openai.responses import chat_logprobs, completion_logprobs

FIRST_FIELDS = ("row", "custom_id")
LAST_FIELDS = ("truncated", "prompt_tokens", "completion_tokens", "error_code", "error_message")
_OPTIONAL_IN_GENERATION = ("parsed", "completions", "finish_reasons", "logprobs", "reasoning")
OPTIONAL_FIELDS = (*_OPTIONAL_IN_GENERATION, "embeddings")
"""What an answer has only where its row asked for it."""

_COLUMNS_OF_PIECES = ("chunk", "chunk_start", "chunk_end", "embedding")  # in a database table
_ONLY_FOR_OPENAI = ("id", "response", "error", "embeddings")

_ANSWER_FIELDS = {
    "prompt": ("completion", "finish_reason"),
    "messages": ("completion", "finish_reason"),
    "continuation": ("logprob", "is_greedy", "scored_tokens"),
    "choices": ("choice_logprobs", "choice_is_greedy", "choice_tokens", "best"),
    "text": ("logprob", "scored_tokens", "perplexity"),
    "input": ("embedding",),
    "chunks": ("chunks",),
}


class FlatRecords:
    """Turns one job's rows and results into records."""

    def __init__(self, job: Job) -> None:
        self._job = job
        answers = [name for kind in job.kinds for name in _ANSWER_FIELDS[self._settled(kind)]]
        self.answer_fields = tuple(dict.fromkeys(answers))
        optional = _OPTIONAL_IN_GENERATION if "completion" in answers else ()
        wire = _ONLY_FOR_OPENAI if job.shape == "openai" else ()
        pieces = _COLUMNS_OF_PIECES if "chunks" in answers else ()
        self.result_fields = {*FIRST_FIELDS, *answers, *optional, *wire, *pieces, *LAST_FIELDS}

    @property
    def json_schema(self) -> Any:
        """The one that the job gives to the rows that have none."""
        return (self._job.options.defaults.get("response_format", {}).get("json_schema") or {}).get("schema")

    def record(self, row: Row, result: Result) -> Fields:
        return {
            "row": row.number,
            "custom_id": shapes.custom_id_of(row.fields),
            **self.answer(row, result),
            "truncated": result.truncated,
            "prompt_tokens": result.prompt_tokens,
            "completion_tokens": result.completion_tokens,
            "error_code": result.error_code,
            "error_message": result.error_message,
            **self.carried(row),
        }

    def carried(self, row: Row) -> Fields:
        """The input's other columns. One that has a result field's name gets `input_` before it."""
        columns = shapes.other_columns(self._job.shape, row.fields)
        return {self.carried_name(name, columns): value for name, value in columns.items()}

    def carried_name(self, name: str, neighbours: Collection[str]) -> str:
        free = name
        # In any case, since DuckDB and SQLite take "Row" and "row" for one name.
        while free.lower() in self.result_fields or (free != name and free in neighbours):
            free = f"input_{free}"
        return free

    def answer(self, row: Row, result: Result) -> Fields:
        kind = shapes.kind_of(self._job.shape, row.fields)
        if kind is None or kind not in self._job.kinds:
            return dict.fromkeys(self.answer_fields)
        names = _ANSWER_FIELDS[self._settled(kind)]
        is_json = "completion" in names and self._asks_for_json(row)
        if result.error_code:
            return dict.fromkeys((*names, "parsed") if is_json else names)
        if result.vectors:
            return _embedded(result)
        if result.generations:
            parsed = {"parsed": _parsed(result.generations[0].text)} if is_json else {}
            return _generated(result, is_chat=kind == "messages") | parsed
        scored = _scored(result)
        return {name: scored[name] for name in names}

    def _settled(self, kind: str) -> str:
        if kind == "text" and self._job.options.chunk:
            return "chunks"
        is_embedded = self._job.embedding_width or self._job.options.text_kind == "embed"
        return "input" if kind == "text" and is_embedded else kind

    def _asks_for_json(self, row: Row) -> bool:
        options = self._job.options
        sources = (options.overrides, row.fields, sampling_params.nested(row.fields) or {}, options.defaults)
        wanted = next(filter(None, (source.get("response_format") for source in sources)), None)
        return self._job.shape == "plain" and isinstance(wanted, dict) and wanted.get("type") != "text"


def _parsed(text: str) -> Any:
    """None for a row that had finished before a retry gave its job a schema."""
    try:
        return storable(DECODER.decode(text))
    except (ValueError, RecursionError):
        return None


def _embedded(result: Result) -> Fields:
    vectors = [np.frombuffer(vector, "<f4") for vector in result.vectors]
    if result.spans:
        pieces = zip(result.spans, vectors, strict=True)
        return {"chunks": [{"start": start, "end": end, "embedding": vector} for (start, end), vector in pieces]}
    return {"embedding": vectors[0], "embeddings": vectors} if len(vectors) > 1 else {"embedding": vectors[0]}


def _generated(result: Result, *, is_chat: bool) -> Fields:
    first = result.generations[0]
    fields: Fields = {"completion": first.text, "finish_reason": first.finish_reason}
    if len(result.generations) > 1:
        fields["completions"] = [generation.text for generation in result.generations]
        fields["finish_reasons"] = [generation.finish_reason for generation in result.generations]
    if first.positions is not None:
        render = chat_logprobs if is_chat else completion_logprobs
        each = [render(generation.positions or ()) for generation in result.generations]
        fields["logprobs"] = each if len(each) > 1 else each[0]
    if first.reasoning is not None:
        fields["reasoning"] = first.reasoning
    return fields


def _scored(result: Result) -> Fields:
    first = result.likelihoods[0]
    logprobs = [likelihood.logprob for likelihood in result.likelihoods]
    return {
        "logprob": first.logprob,
        "is_greedy": first.is_greedy,
        "scored_tokens": first.tokens,
        "perplexity": math.exp(-first.logprob / first.tokens),
        "choice_logprobs": logprobs,
        "choice_is_greedy": [likelihood.is_greedy for likelihood in result.likelihoods],
        "choice_tokens": [likelihood.tokens for likelihood in result.likelihoods],
        "best": logprobs.index(max(logprobs)),
    }
