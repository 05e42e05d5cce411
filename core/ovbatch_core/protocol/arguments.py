"""A job's named arguments, which the command line, the Python client and the REST API share, as its options."""

from collections.abc import Mapping, Sequence
from typing import Any

from ovbatch_core.domain.jobs import JobOptions
from ovbatch_core.domain.questions import Question
from ovbatch_core.domain.read_options import ReadOptions
from ovbatch_core.errors import RowError, UsageError
from ovbatch_core.json_codec import escape_surrogates
from ovbatch_core.protocol.fields import quote_value, validated
from ovbatch_core.protocol.grading.matching import parse_match
from ovbatch_core.protocol.questions import job_questions

_OF_THE_JOB = (
    *("truncate", "prefix", "prompt_name", "chunk", "overlap", "stable_chunks", "reuse"),
    *("calibrate", "gold_as", "match", "flatten"),
)
JOB_AND_FILE_ARGUMENTS = ("choices_column", "gold_column", "group_by")


def parse_arguments(arguments: Mapping[str, Any]) -> tuple[JobOptions, ReadOptions]:
    """An argument that is about neither the job nor its file is a default for the rows' requests."""
    for name, value in arguments.items():
        if escape_surrogates(value) != value:
            raise UsageError(f"--{name.replace('_', '-')} holds bytes that are not UTF-8")
    rest = dict(arguments)
    job = {name: rest.pop(name, None) for name in _OF_THE_JOB}
    file = {name: rest.pop(name, None) for name in ReadOptions.model_fields}
    job["questions"] = job_questions(*(rest.pop(name, None) for name in ("question", "labels", "questions")))
    if job["questions"]:
        if file["kind"] not in (None, "label"):
            raise UsageError(f"a question makes labels, so it does not go with --kind {file['kind']}")
        job["system"], file["system"], file["kind"] = file["system"], None, "label"
    elif job["calibrate"] or file["kind"] == "label":
        raise UsageError(f"{'--calibrate' if job['calibrate'] else '--kind label'} needs a --question or --questions")
    _check_grading(job, file)
    if job["questions"] and file["gold_column"] is not None:
        job["gold_question"], file["gold_column"] = _graded_question(job["questions"], str(file["gold_column"]))
    job |= {name: file[name] for name in JOB_AND_FILE_ARGUMENTS}
    try:
        return validated(JobOptions, job | {"defaults": rest}), validated(ReadOptions, file)
    except RowError as error:
        raise UsageError(f"the option {error.message}") from None


def _check_grading(job: Mapping[str, Any], file: Mapping[str, Any]) -> None:
    if job["match"] is not None:
        parse_match(str(job["match"]))
    for name in ("match", "gold_as"):
        if job[name] is not None and file["gold_column"] is None:
            raise UsageError(f"--{name.replace('_', '-')} needs a --gold-column, which holds the right answers")


def _graded_question(questions: Sequence[Question], gold: str) -> tuple[int, str]:
    """The index of the question that the gold answers, and the gold's column."""
    names = [(question.name or "label").lower() for question in questions]
    if "correct" in names:
        raise UsageError('--gold-column adds the column "correct", so no question can have that name; rename it')
    name, _, column = gold.partition("=")
    if name.lower() in names:
        return names.index(name.lower()), column or gold
    if len(names) > 1:
        raise UsageError(
            f"--gold-column {quote_value(gold)} does not say which question it answers; "
            f"write it as QUESTION=COLUMN, with one of {', '.join(map(quote_value, names))}"
        )
    return 0, gold
