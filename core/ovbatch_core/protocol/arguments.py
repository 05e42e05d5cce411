"""A job's named arguments, which the command line, the Python client and the REST API share, as its options."""

from collections.abc import Mapping
from typing import Any

from ovbatch_core.domain.jobs import JobOptions
from ovbatch_core.domain.read_options import ReadOptions
from ovbatch_core.errors import RowError, UsageError
from ovbatch_core.json_codec import escape_surrogates
from ovbatch_core.protocol.fields import validated
from ovbatch_core.protocol.questions import job_questions

_OF_THE_JOB = (
    *("truncate", "prefix", "prompt_name", "chunk", "overlap", "reuse"),
    *("calibrate", "gold_column", "match", "group_by", "flatten"),
)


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
    try:
        return validated(JobOptions, job | {"defaults": rest}), validated(ReadOptions, file)
    except RowError as error:
        raise UsageError(f"the option {error.message}") from None
