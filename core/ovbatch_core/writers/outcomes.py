"""Results as what a comparison needs of them, which takes the rows' inputs too: one JSON line for each row."""

import base64
from dataclasses import dataclass, field
from typing import Any, BinaryIO, Literal

from ovbatch_core.domain.jobs import Job
from ovbatch_core.domain.questions import decide
from ovbatch_core.domain.requests import DecisionRequest
from ovbatch_core.domain.results import Result
from ovbatch_core.domain.rows import GOLD, GROUP, Fields, Row
from ovbatch_core.jobs.export import Export
from ovbatch_core.json_codec import as_text, dump_json
from ovbatch_core.protocol import shapes
from ovbatch_core.protocol.choices import split_choices
from ovbatch_core.protocol.flat_results import FlatRecords
from ovbatch_core.protocol.grading.gold import cell_text
from ovbatch_core.protocol.grading.graders import ChoicesGrader

Kind = Literal["completions", "labels", "choices", "logprobs", "embeddings"]


@dataclass(frozen=True, kw_only=True)
class RowOutcome:
    row: int
    custom_id: str | None
    input: Fields
    carried: Fields
    error_code: str | None
    kind: Kind | None = None  # None for a row that failed, or whose answer cannot be compared
    answer: Any = None  # vectors are in base64
    scored_tokens: int = 0
    correct: bool | None = None
    gold: list[str] = field(default_factory=list)  # as the user gave it, and as the text of the choice that it names


def write_outcomes(export: Export, stream: BinaryIO) -> None:
    job, flat = export.job, FlatRecords(export.job)
    for window in export.windows():
        for row, result in window:
            carried = shapes.other_columns(job.shape, row.fields)
            outcome = RowOutcome(
                row=row.number,
                custom_id=shapes.custom_id_of(row.fields),
                input=_input(job, row, carried),
                carried=carried,
                error_code=result.error_code,
                **({} if result.error_code else _answer(job, row, result, flat) | _grade(job, row, result)),
            )
            stream.write(dump_json(vars(outcome)) + b"\n")


def _input(job: Job, row: Row, carried: Fields) -> Fields:
    if job.shape == "openai" and isinstance(body := row.fields.get("body"), dict):
        return {name: value for name, value in body.items() if name != "model"}
    others = {*carried, "id", "custom_id", GOLD, GROUP}
    return {name: value for name, value in row.fields.items() if name not in others}


def _answer(job: Job, row: Row, result: Result, flat: FlatRecords) -> Fields:
    if result.vectors:
        return {"kind": "embeddings", "answer": [base64.b64encode(vector).decode() for vector in result.vectors]}
    columns = flat.answer(row, result)
    if any(generation.tool_calls for generation in result.generations):
        # Without their ids, which differ where a carried column does.
        calls = [[one.text, *(vars(call) for call in one.tool_calls)] for one in result.generations]
        return {"kind": "completions", "answer": calls}
    if result.generations:
        answer = columns.get("completions", columns.get("parsed"))
        return {"kind": "completions", "answer": columns["completion"] if answer is None else answer}
    if isinstance(request := shapes.parse_request(job.shape, row.fields, job.options), DecisionRequest):
        labels = [decision.label for decision in decide(request.questions, result, job.options.label_bias)]
        return {"kind": "labels", "answer": labels if len(labels) > 1 else labels[0]}
    if "label" in columns:
        return {"kind": "labels", "answer": columns.get("labels", columns["label"])}
    if "best" in columns:
        return {"kind": "choices", "answer": _choice_text(row, columns["best"])}
    if "logprob" in columns:
        return {"kind": "logprobs", "answer": columns["logprob"], "scored_tokens": columns["scored_tokens"]}
    return {}


def _grade(job: Job, row: Row, result: Result) -> Fields:
    grader = shapes.grader_of(job.shape, row.fields, job.options)
    counts = grader.grade(row.fields, result).counts
    if not counts.graded:
        return {}
    gold = [cell_text(row.fields[GOLD if job.options.gold_column else "gold"])]
    if isinstance(grader, ChoicesGrader):
        gold.append(_choice_text(row, next(iter(grader.read_gold(row.fields)[1].values()))))
    return {"correct": bool(counts.correct), "gold": gold}


def _choice_text(row: Row, index: int) -> str:
    """Not its index, since two jobs may list the choices in different orders."""
    return as_text(split_choices(row.fields["choices"])[0][index]).strip()
