"""The successful results of an earlier job, by request, for a new job to copy."""

import pickle
from collections.abc import Callable

from ovbatch_core.backend import Backend
from ovbatch_core.domain.jobs import Job, JobOptions
from ovbatch_core.domain.requests import Request
from ovbatch_core.domain.results import Result
from ovbatch_core.domain.rows import ReusedResult, Row
from ovbatch_core.errors import RowError
from ovbatch_core.jobs.disk_map import DiskMap
from ovbatch_core.jobs.export import Export
from ovbatch_core.json_schemas import check_answer
from ovbatch_core.protocol import messages, sampling, sampling_params, shapes

# These change an answer and are no part of a request. --truncate does too, but only the answers that it marks.
_FLAGS = {
    name: f"--{name.replace('_', '-')}" for name in ("prefix", "prompt_name", "chunk", "overlap", "stable_chunks")
}


class EarlierResults:
    """Indexed on disk, so a row is found wherever it has moved to, in an input of any size."""

    def __init__(self, backend: Backend, job: Job, warn: Callable[[str], None]) -> None:
        self._results = DiskMap()
        self._fingerprint: str | None = None
        if job.options.reuse is None:
            return
        export = Export(backend, backend.jobs.seen_by(job.team).get(job.options.reuse))
        earlier = export.job
        if reason := _incompatibility(earlier, job):
            warn(f"No result of {earlier.id} is reused, as {reason}.")
            return
        if earlier.options.overrides:
            warn(f"{earlier.id} was retried with other options, so the rows that they could change are not reused.")
        self._fingerprint = earlier.fingerprint
        truncates_alike = earlier.options.truncate == job.options.truncate
        for answered in export.windows():
            for row, result in answered:
                if "1" in export.formats and _was_misread_in_format_1(earlier, row, result):
                    continue
                if not result.error_code and (truncates_alike or not result.truncated) and (key := _key(earlier, row)):
                    self._results.add(key, pickle.dumps(result))

    def __bool__(self) -> bool:
        return self._fingerprint is not None

    def find(self, request: Request) -> ReusedResult | None:
        if not (self._fingerprint and (key := request.cache_key()) and (found := self._results.get(key))):
            return None
        result: Result = pickle.loads(found)
        try:
            # It may come from a release that did not check it against its schema.
            for generation in result.generations if (schema := request.json_schema) else ():
                if not generation.tool_calls:
                    check_answer(schema or "", generation.text)
        except RowError:
            return None
        return ReusedResult(self._fingerprint, result)


def _incompatibility(earlier: Job, job: Job) -> str | None:
    if earlier.fingerprint is None:
        return "it has none"
    if earlier.precision != job.precision and (earlier.precision, job.precision) != ("exact", "auto"):
        return f"it ran with --precision {earlier.precision}"
    if earlier.precision == "auto" and (earlier.options.calibrate or job.options.calibrate):
        return "--calibrate changes which labels are close, and it ran with --precision auto"
    if job.options.text_kind == ("score" if earlier.embedding_width else "embed"):
        return "it ran on another kind of model"
    differing = [flag for name, flag in _FLAGS.items() if getattr(earlier.options, name) != getattr(job.options, name)]
    return f"it ran with another {' and '.join(differing)}" if differing else None


def _was_misread_in_format_1(job: Job, row: Row, result: Result) -> bool:
    """Version 1.0 ignored these settings, so its result is not the answer to what the row asks."""
    if not result.generations:
        return bool(result.vectors and result.truncated and job.options.truncate)
    fields = row.fields["body"] if job.shape == "openai" else row.fields
    chat = fields.get("messages")
    is_prefix = isinstance(chat, list) and isinstance(chat[-1], dict) and messages.is_prefix(chat[-1])
    return is_prefix or any(fields.get(name) is not None for name in (sampling_params.FIELD, *sampling.TURN_OPTIONS))


def _key(job: Job, row: Row) -> bytes | None:
    """Nothing records whether a row ran before or after a retry, so it counts only if both asked the same."""

    def key_with(options: JobOptions) -> bytes | None:
        return shapes.parse_request(job.shape, row.fields, options).cache_key()

    try:
        key = key_with(job.options)
        is_certain = not job.options.overrides or key == key_with(job.options.model_copy(update={"overrides": {}}))
    except RowError:
        return None
    return key if is_certain else None
