"""Normalises schemas, as people write them, to the form that the grammar compiler and the validator require."""

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

Schema = dict[str, Any]

DRAFT_4 = "http://json-schema.org/draft-04/schema#"
DRAFT_7 = "http://json-schema.org/draft-07/schema#"
DRAFT_2019 = "https://json-schema.org/draft/2019-09/schema"
DRAFT_2020 = "https://json-schema.org/draft/2020-12/schema"
_DRAFTS = {
    "draft-04": DRAFT_4,
    "draft-06": "http://json-schema.org/draft-06/schema#",
    "draft-07": DRAFT_7,
    "2019-09": DRAFT_2019,
}

_NAMED_SUBSCHEMAS = {"$defs", "definitions", "dependencies", "dependentSchemas", "patternProperties", "properties"}
_SUBSCHEMAS = {
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
    *("additionalItems", "contains", "items", "prefixItems", "unevaluatedItems"),
    *("additionalProperties", "propertyNames", "unevaluatedProperties"),
}
# These say nothing of which answers are valid, yet a mistake in one would have the schema refused.
_ANNOTATIONS = ("$comment", "$schema", "default", "deprecated", "description", "examples", "title")
_EXCLUSIVE_BOUNDS = {"exclusiveMinimum": "minimum", "exclusiveMaximum": "maximum"}
# As in [\w-.], which JavaScript reads as a hyphen and the validator as a broken range.
_HYPHEN_AFTER_CLASS = re.compile(r"(?<!\\)(\\[dswDSW])-")


def subschemas(schema: Schema) -> Iterator[Schema]:
    """The schema and all within it, outer ones first. The caller may change each as it comes."""
    yield schema
    for keyword, value in schema.items():
        if keyword in _NAMED_SUBSCHEMAS and isinstance(value, dict):
            value = list(value.values())
        elif keyword not in _SUBSCHEMAS:
            continue
        for inner in value if isinstance(value, list) else [value]:
            if isinstance(inner, dict):
                yield from subschemas(inner)


def normalise(schema: Schema) -> Schema:
    """Changes the schema in place. Its `$schema` is then the draft that it names, or else the newest."""
    draft = next((uri for name, uri in _DRAFTS.items() if name in str(schema.get("$schema"))), DRAFT_2020)
    for part in subschemas(schema):
        for keyword in _ANNOTATIONS:
            part.pop(keyword, None)
        if part.get("uniqueItems") is False:
            del part["uniqueItems"]
        if isinstance(part.get("pattern"), str):
            part["pattern"] = _HYPHEN_AFTER_CLASS.sub(r"\1\\-", part["pattern"])
        if isinstance(reference := part.get("$ref"), str) and reference.startswith("#/"):
            # The validator takes only a strict URI, which "#/$defs/Größe" and "#/$defs/Page[Item]" are not.
            part["$ref"] = "#" + quote(reference[1:], safe="/%$")
        _list_required(part)
        if draft != DRAFT_4:
            _make_exclusive_bounds_numeric(part)
    return schema | {"$schema": draft}


def _list_required(schema: Schema) -> None:
    """Draft 3 marks a property with `"required": true`. Later ones want a list, with no name twice."""
    names, properties = schema.pop("required", []), schema.get("properties")
    names = [] if isinstance(names, bool) else names
    if isinstance(names, list) and all(isinstance(name, str) for name in names):
        for name, inner in properties.items() if isinstance(properties, dict) else ():
            if isinstance(inner, dict) and inner.get("required") is True:
                names.append(name)
        names = list(dict.fromkeys(names))
    if names:
        schema["required"] = names


def _make_exclusive_bounds_numeric(schema: Schema) -> None:
    """Draft 4 and OpenAPI 3.0 write `"minimum": 0, "exclusiveMinimum": true`."""
    for exclusive, inclusive in _EXCLUSIVE_BOUNDS.items():
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and inclusive in schema:
            schema[exclusive] = schema.pop(inclusive)
