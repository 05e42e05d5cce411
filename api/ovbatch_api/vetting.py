"""Holds a batch's rows to the models that are served, on their way to intake."""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache

from ovbatch_api.catalogue import Catalogue, Served, refuse_foreign_tokens
from ovbatch_api.errors import ApiError
from ovbatch_core.constants import Precision
from ovbatch_core.domain.rows import Fault, Record
from ovbatch_core.errors import ErrorCode, RowError
from ovbatch_core.jobs.validation import RefusedInputError
from ovbatch_core.protocol import sampling_params, shapes


def vetted(
    records: Iterable[Record],
    catalogue: Catalogue,
    model: str | None,
    precision: Precision | None,
    on_first_model: Callable[[Served], None] = lambda served: None,
) -> Iterator[Record]:
    """`model` overrides the rows' own. Intake takes no model from a record that has an error."""
    find = lru_cache(maxsize=64)(catalogue.find)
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
                fault = Fault(record.line, error.code, str(error))
                raise RefusedInputError(f"line {record.line}: {error}", [fault]) from None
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
