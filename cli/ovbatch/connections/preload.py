"""Tells from a small file's first rows which engine its job will need, before the database is even imported."""

from contextlib import suppress
from itertools import islice
from pathlib import Path

from ovbatch.connections.submission import Submission
from ovbatch_core.domain.jobs import JobOptions
from ovbatch_core.domain.requests import GenerationRequest, Request
from ovbatch_core.errors import OvbatchError
from ovbatch_core.protocol import shapes
from ovbatch_core.settings import read_settings
from ovbatch_worker.engines.device import Device
from ovbatch_worker.models.cache import last_prepared
from ovbatch_worker.process.config import Preload

# Start-up hardly counts in a larger job, and opening its file twice could take longer than is gained.
_MAX_BYTES = 2_000_000
_ROWS_READ = 64
# Up to here, widening a model's 16-bit weights takes longer than the tenth of the job that it saves.
_SHORT_JOB_TOKENS = 1_000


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
            requests = [shapes.parse_request(shape, fields, submission.options) for fields in rows]
            is_short = device.is_cpu and model.precision == "exact" and _is_short(requests, submission.options)
            # The pipeline reads the model's files itself, and so always widens the weights.
            can_leave_pipeline = not model.state_values and not any(map(_is_seeded, requests))
            avoids_pipeline = any(map(_needs_logits, requests)) or (is_short and can_leave_pipeline)
            return Preload(model=model, device=device, avoids_pipeline=avoids_pipeline, keeps_16_bit=is_short)
    return None


def _is_small_file(submission: Submission) -> bool:
    path, *others = map(Path, submission.paths)
    is_stream = str(path) == "-" or path.is_relative_to("/dev")  # which can be read only once
    is_file = not (others or is_stream) and submission.reading.query is None and path.is_file()
    return is_file and path.stat().st_size <= _MAX_BYTES


def _is_short(requests: list[Request], options: JobOptions) -> bool:
    costs = [request.cost(options) for request in requests]
    return len(costs) < _ROWS_READ and sum(cost.prefix_tokens + cost.own_tokens for cost in costs) <= _SHORT_JOB_TOKENS


def _needs_logits(request: Request) -> bool:
    return not isinstance(request, GenerationRequest) or request.needs_logits


def _is_seeded(request: Request) -> bool:
    return isinstance(request, GenerationRequest) and request.sampling.seed is not None
