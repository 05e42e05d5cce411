"""Tells from a small file's first rows which engine its job will need, before the database is even imported."""

from contextlib import suppress
from itertools import islice
from pathlib import Path

from ovbatch.connections.submission import Submission
from ovbatch_core.domain.requests import GenerationRequest
from ovbatch_core.errors import OvbatchError
from ovbatch_core.protocol import shapes
from ovbatch_core.settings import read_settings
from ovbatch_worker.engines.device import Device
from ovbatch_worker.models.cache import last_prepared
from ovbatch_worker.process.config import Preload

# Start-up hardly counts in a larger job, and opening its file twice could take longer than is gained.
_MAX_BYTES = 2_000_000
_ROWS_READ = 64


def preload_for(submission: Submission, device: Device, base: str | None) -> Preload | None:
    """None where it cannot tell. Whatever is wrong is left for the job to report."""
    with suppress(OvbatchError, OSError):
        settings = read_settings()
        if settings.url or settings.broker_url or not _is_small_file(submission):
            return None
        with submission.open() as source:
            rows = [record.fields for record in islice(source.records(lambda _: None), _ROWS_READ) if not record.error]
        shape = next(filter(None, map(shapes.shape_of, rows)), None)
        name = submission.model or (shape and shapes.model_of(shape, rows[0]))
        if shape and name and (model := last_prepared(name, settings.model_cache, submission.precision, base)):
            requests = (shapes.parse_request(shape, fields, submission.options) for fields in rows)
            needs_logits = any(not isinstance(each, GenerationRequest) or each.needs_logits for each in requests)
            return Preload(model=model, device=device, needs_logits=needs_logits)
    return None


def _is_small_file(submission: Submission) -> bool:
    path, *others = map(Path, submission.paths)
    is_stream = str(path) == "-" or path.is_relative_to("/dev")  # which can be read only once
    is_file = not (others or is_stream) and submission.reading.query is None and path.is_file()
    return is_file and path.stat().st_size <= _MAX_BYTES
