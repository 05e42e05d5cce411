"""Results as flat records: the JSONL of plain rows, and the columns of every table."""

import math

import numpy as np

from ovbatch_core.jobs import Job
from ovbatch_core.results import Result
from ovbatch_core.rows import Fields, Row, shapes
from ovbatch_core.rows.openai_logprobs import chat_logprobs, completion_logprobs

FIRST_FIELDS = ("row", "custom_id")
LAST_FIELDS = ("truncated", "prompt_tokens", "completion_tokens", "error_code", "error_message")
OPTIONAL_FIELDS = ("completions", "finish_reasons", "logprobs", "reasoning")
"""What a generated answer has only where its row asked for it."""

_ANSWER_FIELDS = {
    "prompt": ("completion", "finish_reason"),
    "messages": ("completion", "finish_reason"),
    "continuation": ("logprob", "is_greedy", "scored_tokens"),
    "choices": ("choice_logprobs", "choice_is_greedy", "choice_tokens", "best"),
    "text": ("logprob", "scored_tokens", "perplexity"),
    "input": ("embedding",),
}


class FlatRecords:
    """Turns one job's rows and results into records."""

    def __init__(self, job: Job) -> None:
        self._job = job
        answers = [name for kind in job.kinds for name in _ANSWER_FIELDS[self._settled(kind)]]
        self.answer_fields = tuple(dict.fromkeys(answers))
        optional = OPTIONAL_FIELDS if "completion" in answers else ()
        response = ("response",) if job.shape == "openai" else ()
        self._taken = {*FIRST_FIELDS, *answers, *optional, *response, *LAST_FIELDS}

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
        return {self._free_name(name, columns): value for name, value in columns.items()}

    def answer(self, row: Row, result: Result) -> Fields:
        kind = shapes.kind_of(self._job.shape, row.fields)
        if kind is None or kind not in self._job.kinds:
            return dict.fromkeys(self.answer_fields)
        names = _ANSWER_FIELDS[self._settled(kind)]
        if result.error_code:
            return dict.fromkeys(names)
        if result.vectors:
            return {"embedding": np.frombuffer(result.vectors[0], "<f4")}
        if result.generations:
            return _generated(result, is_chat=kind == "messages")
        scored = _scored(result)
        return {name: scored[name] for name in names}

    def _settled(self, kind: str) -> str:
        return "input" if kind == "text" and self._job.embedding_width else kind

    def _free_name(self, name: str, columns: Fields) -> str:
        free = name
        while free in self._taken or (free != name and free in columns):
            free = f"input_{free}"
        return free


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
