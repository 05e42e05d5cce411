"""The models that the operator serves. A request's `model` is only ever looked up here, and never opened."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any, get_args

from ovbatch_api.errors import ApiError
from ovbatch_core.constants import Precision
from ovbatch_core.domain.rows import Fault, Fields, Record
from ovbatch_core.domain.workers import Registration, WorkerStatus
from ovbatch_core.errors import ErrorCode, RowError
from ovbatch_core.jobs.validation import RefusedInputError
from ovbatch_core.protocol import sampling_params, shapes
from ovbatch_core.protocol.fields import quote_value

_MAY_HOLD_TOKENS = ("prompt", "input", "context", "continuation", "choices", "stop_token_ids")


@dataclass(frozen=True)
class Served:
    model: str
    precision: Precision


@dataclass(frozen=True)
class Alias:
    pattern: str  # as in a shell: gpt-4o*
    model: str


class ServedModels:
    """What is served at one moment: the models that the server was given, and those of the workers."""

    def __init__(self, declared: Sequence[Served], aliases: Sequence[Alias], statuses: Sequence[WorkerStatus]) -> None:
        self.aliases = aliases
        # The worker of an `ovbatch run` takes no other work, and a model that failed to prepare has no fingerprint.
        workers = [one for one in statuses if one.registration.job_id is None and one.registration.fingerprint]
        self._alive = [worker.registration for worker in workers if worker.is_alive]
        known = {_served_by(worker.registration) for worker in workers} | set(declared)
        self.served = sorted(known, key=lambda served: (served.model, get_args(Precision).index(served.precision)))
        self.models = sorted({served.model for served in known})

    def find(self, name: str, precision: Precision | None = None) -> Served:
        """With no precision asked for, the best that has a worker."""
        aliased = (alias.model for alias in self.aliases if fnmatchcase(name, alias.pattern))
        model = name if name in self.models else next(aliased, name)
        choices = [served for served in self.served if served.model == model and precision in (None, served.precision)]
        if not choices:
            raise self._not_served(name, precision if model in self.models else None)
        return max(choices, key=lambda served: (self.able_worker_count(served) > 0, self.worker_count(served) > 0))

    def worker_count(self, served: Served) -> int:
        """Includes those that have a problem, since one that cannot use the storage still answers direct requests."""
        return sum(_served_by(worker) == served for worker in self._alive)

    def able_worker_count(self, served: Served) -> int:
        return sum(_served_by(worker) == served and worker.problem is None for worker in self._alive)

    def _not_served(self, name: str, precision: Precision | None) -> ApiError:
        names = [s.model if s.precision == "exact" else f"{s.model} at {s.precision}" for s in self.served]
        names += [f"{alias.pattern} (an alias of {alias.model})" for alias in self.aliases]
        available = f"the served models are {', '.join(names)}" if names else "no worker serves any model yet"
        at_precision = f" at the precision {precision}" if precision else ""
        message = f"the model {quote_value(name)} is not served here{at_precision}; {available}"
        if names and not precision:
            message += "; `ovbatch serve --alias PATTERN=MODEL` answers to other names"
        return ApiError(404, "model_not_found", message, param="model")


def _served_by(worker: Registration) -> Served:
    return Served(worker.model, worker.precision)


def refuse_foreign_tokens(request: Fields, name: str, served: Served) -> None:
    """Under an alias, token ids were made by another model's tokenizer, and would mean other text here."""
    if name == served.model:
        return
    for field in ("logit_bias", *_MAY_HOLD_TOKENS):
        if request.get(field) and (field == "logit_bias" or _holds_tokens(request[field])):
            message = f'"{field}" has token ids, and {quote_value(name)} is an alias of a model with other tokens'
            raise RowError(ErrorCode.UNSUPPORTED_FIELD, f"{message}; send text, or name {served.model} itself")


def _holds_tokens(value: Any) -> bool:
    return isinstance(value, list) and any(type(entry) is int or _holds_tokens(entry) for entry in value)


def with_served_models(
    records: Iterable[Record],
    served_models: ServedModels,
    model: str | None,
    precision: Precision | None,
    on_first_model: Callable[[Served], None] = lambda served: None,
) -> Iterator[Record]:
    """`model` overrides the rows' own. Ingest takes no model from a record that has an error."""
    find = lru_cache(maxsize=64)(served_models.find)
    has_model = False
    for record in records:
        shape = shapes.shape_of(record.fields)
        name = model or shapes.model_of(shape, record.fields)
        if record.error or not name:
            yield record
            continue
        try:
            served = find(name, precision)
        except ApiError as error:
            if not has_model:
                fault = Fault(record.line, error.code, str(error), record.origin)
                raise RefusedInputError(str(fault), [fault]) from None
            yield record._replace(error=RowError(ErrorCode.MODEL_MISMATCH, str(error)))
            continue
        if not has_model:
            on_first_model(served)
            has_model = True
        yield record if name == served.model else _unaliased(record, shape == "openai", name, served)


def _unaliased(record: Record, is_openai: bool, name: str, served: Served) -> Record:
    request = record.fields.get("body") if is_openai else record.fields
    if not isinstance(request, dict):
        return record
    try:
        refuse_foreign_tokens(request, name, served)
        refuse_foreign_tokens(sampling_params.nested(request) or {}, name, served)
    except RowError as error:
        return record._replace(error=error)
    if "model" in request:
        request["model"] = served.model
    return record
