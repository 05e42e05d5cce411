"""Reads a request's body as JSON that can be stored, whatever Content-Type came with it."""

import json
from typing import Annotated, Any

import orjson
from fastapi import Depends, Request
from pydantic import BaseModel

from ovbatch_core.domain.rows import Fields
from ovbatch_core.errors import ErrorCode, RowError
from ovbatch_core.json_codec import MAX_NESTING, is_deeper
from ovbatch_core.protocol.fields import quote_value


def _parse_object(content: bytes) -> Fields:
    try:
        # orjson refuses what could not be written again: NaN, bytes that are not UTF-8, half a surrogate pair.
        value = orjson.loads(content)
    except orjson.JSONDecodeError as error:
        raise RowError(ErrorCode.INVALID_JSON, f"the body is not valid JSON: {error}") from None
    if is_deeper(value, MAX_NESTING):
        raise RowError(ErrorCode.INVALID_JSON, f"the body is nested more than {MAX_NESTING} deep")
    if not isinstance(value, dict):
        raise RowError(ErrorCode.INVALID_JSON, f"the body must be a JSON object, and this is {quote_value(value)}")
    # But it rounds integers that are wider than 64 bits.
    return dict(json.loads(content))


async def _json_body(request: Request) -> Fields:
    return _parse_object(await request.body() or b"{}")


JsonBody = Annotated[Fields, Depends(_json_body)]


def described_by(model: type[BaseModel], media_type: str = "application/json") -> Fields:
    """The OpenAPI entry of a body that its route reads by itself."""
    schema = model.model_json_schema()
    definitions = schema.pop("$defs", {})

    def inlined(node: Any) -> Any:
        if isinstance(node, dict):
            target = definitions[node["$ref"].rpartition("/")[2]] if "$ref" in node else node
            return {name: inlined(entry) for name, entry in target.items()}
        return [inlined(entry) for entry in node] if isinstance(node, list) else node

    return {"requestBody": {"required": True, "content": {media_type: {"schema": inlined(schema)}}}}
