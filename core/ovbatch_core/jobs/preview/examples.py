"""A row's input and answer as short texts for a person to read, whatever its kind."""

from itertools import islice
from typing import Any

import numpy as np

from ovbatch_core.domain.jobs import Job
from ovbatch_core.domain.results import Result
from ovbatch_core.domain.rows import Fields, Row
from ovbatch_core.protocol import kinds, shapes
from ovbatch_core.protocol.flat_results import FlatRecords, output_line

Example = dict[str, str]  # by column

_MAX_ENTRIES = 16
_MAX_CHARACTERS = 20_000


def example(job: Job, row: Row, result: Result) -> Example:
    answer = {"error_code": result.error_code} if result.error_code else _answer(job, row, result)
    inputs = " | ".join(map(_text, _inputs(job, row.fields)))
    return {"input": inputs} | {name: _text(value) for name, value in answer.items() if name != "input"}


def _inputs(job: Job, fields: Fields) -> list[Any]:
    kind = shapes.kind_of(job.shape, fields)
    if job.shape == "openai":
        body = fields.get("body")
        return [body[name] for name in body if name in ("input", kind)] if isinstance(body, dict) else []
    names = kinds.input_fields(kind, fields)
    values = (value for name, value in fields.items() if name in names)
    return sorted(values, key=lambda value: not isinstance(value, str))  # a question before its choices


def _answer(job: Job, row: Row, result: Result) -> Fields:
    """The columns with a single value, such as the best choice, if there are any: lists hold the details."""
    columns = FlatRecords(job).answer(row, result)
    if not columns:
        body = output_line(job, row, result)["response"]["body"]
        return {name: value for name, value in body.items() if isinstance(value, list)}
    if job.options.flatten and isinstance(parsed := columns.get("parsed"), dict) and parsed:
        grade = {} if columns.get("correct") is None else {"correct": columns["correct"]}
        return dict(islice(parsed.items(), _MAX_ENTRIES)) | grade
    return {name: value for name, value in columns.items() if isinstance(value, str | int | float)} or columns


def _text(value: Any) -> str:
    if isinstance(value, float | np.floating):
        return f"{value:.3f}"
    if isinstance(value, dict):
        return ", ".join(f"{name}: {_text(entry)}" for name, entry in value.items())
    if not isinstance(value, list | np.ndarray):
        return str(value)[:_MAX_CHARACTERS]
    if len(value) and isinstance(value[-1], dict) and "content" in value[-1]:
        return _text(value[-1]["content"])  # of a chat, the turn that is answered
    return f"[{', '.join(map(_text, value[:_MAX_ENTRIES]))}{', …' * (len(value) > _MAX_ENTRIES)}]"
