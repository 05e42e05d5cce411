"""What can be asked of a row of either shape: its shape, kind, id, model, request and other columns."""

import json

from ovbatch_core.domain.jobs import JobOptions, Shape
from ovbatch_core.domain.requests import Request
from ovbatch_core.domain.rows import GOLD, GROUP, Fields
from ovbatch_core.protocol import kinds
from ovbatch_core.protocol.grading.graders import Grader
from ovbatch_core.protocol.openai import endpoints

_OPENAI_FIELDS = ("custom_id", "method", "url", "body")


def shape_of(fields: Fields) -> Shape | None:
    is_request = isinstance(fields.get("body"), dict) and endpoints.find_endpoint(fields.get("url"))
    if not is_request and kinds.kind_of(fields):
        return "plain"
    if isinstance(fields.get("body"), dict) or ("method" in fields and "url" in fields):
        return "openai"
    return None


def kind_of(shape: Shape | None, fields: Fields) -> str | None:
    """The kind of a row is named after the field that holds its input."""
    if shape == "openai":
        endpoint = endpoints.find_endpoint(fields.get("url"))
        return endpoint.kind if endpoint else None
    return kinds.kind_of(fields)


def parse_request(shape: Shape | None, fields: Fields, options: JobOptions) -> Request:
    if shape == "openai":
        return endpoints.parse_line(fields, options)
    return kinds.parse_row(fields, options)


def grader_of(shape: Shape | None, fields: Fields, options: JobOptions) -> Grader:
    """For a row that can run."""
    return kinds.KINDS[kind_of(shape, fields) or ""].grader(options)


def model_of(shape: Shape | None, fields: Fields) -> str | None:
    holder = fields.get("body") if shape == "openai" else fields
    model = holder.get("model") if isinstance(holder, dict) else None
    return model if isinstance(model, str) and model else None


def custom_id_of(fields: Fields) -> str | None:
    value = fields.get(_id_field(fields))
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def other_columns(shape: Shape | None, fields: Fields) -> Fields:
    """Everything but the id and the model's input, to be carried into the results."""
    used = _OPENAI_FIELDS if shape == "openai" else kinds.input_fields(kind_of(shape, fields), fields)
    own = (_id_field(fields), GOLD, GROUP)
    return {name: value for name, value in fields.items() if name not in used and name not in own}


def _id_field(fields: Fields) -> str:
    return "id" if fields.get("custom_id") is None and "id" in fields else "custom_id"
