"""Makes a schema into a grammar for llguidance, and names the keywords that the grammar cannot enforce."""

import json
import re
from collections.abc import Iterator
from copy import deepcopy

from llguidance import LLMatcher

from ovbatch_core.json_schemas.dialects import Schema, subschemas
from ovbatch_core.json_schemas.validation import is_known_format

# One space at most, where models are used to it. Free white space lets a model write nothing else until its limit.
_OPTIONS = {"item_separator": ", ?", "key_separator": ": ?", "whitespace_flexible": False, "lenient": True}
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
# Even when lenient, the compiler refuses some values of these: a look-ahead, overlapping patterns, a 64-bit bound.
_TYPES_OF_FRAGILE_KEYWORDS = {
    "pattern": "string",
    "patternProperties": "object",
    **dict.fromkeys((*_BOUNDS, "multipleOf"), "number"),
}
# A model that wants 7 where a multiple of 6 is due goes on with 70, 700, 7000, until a bound makes it choose.
_BOUNDS_OF_MULTIPLES = {"minimum": -999_999_999_999_999, "maximum": 999_999_999_999_999}
_LARGEST_BOUNDED_MULTIPLE = 10_000  # with a much larger one, any bounds take the matcher past its limits


def compile_grammar(schema: Schema, draft: str) -> tuple[str, list[str]]:
    """The right side of a Lark rule, and warnings. Raises ValueError for a schema that no grammar can follow."""
    schema = deepcopy(schema) | {"$schema": draft}
    warnings = []
    for part in subschemas(schema):
        bounds = [part[name] for name in _BOUNDS if name in part]
        has_small_bounds = all(abs(bound) < _BOUNDS_OF_MULTIPLES["maximum"] for bound in bounds)
        if 0 < part.get("multipleOf", 0) <= _LARGEST_BOUNDED_MULTIPLE and has_small_bounds:
            part |= _BOUNDS_OF_MULTIPLES | part
        elif "multipleOf" in part and bounds:
            del part["multipleOf"]
            warnings.append(_unenforced('"multipleOf"'))
    is_refused, messages = _validate(schema)
    if is_refused:
        warnings += [_unenforced(f'"{keyword}"') for part in subschemas(schema) for keyword in _drop_refused(part)]
        is_refused, messages = _validate(schema)
    if is_refused:
        raise ValueError(messages[0])
    warnings += [warning for message in messages for warning in _reworded(message)]
    return _rule(schema), list(dict.fromkeys(warnings))


def _rule(schema: Schema) -> str:
    return f"%json {_with_options(schema)}"


def _with_options(schema: Schema) -> str:
    # The compiler takes its options from this key, so a user's own is overwritten.
    return json.dumps(schema | {"x-guidance": _OPTIONS})


def _validate(schema: Schema) -> tuple[bool, list[str]]:
    """Whether the compiler refuses it, and its error or its warnings."""
    return LLMatcher.validate_grammar_with_warnings(LLMatcher.grammar_from_json_schema(_with_options(schema)))


def _drop_refused(schema: Schema) -> list[str]:
    """Removes the keywords that the compiler refuses, and returns them."""
    refused = [
        keyword
        for keyword, kind in _TYPES_OF_FRAGILE_KEYWORDS.items()
        if keyword in schema and _validate({"type": schema.get("type", kind), keyword: schema[keyword]})[0]
    ]
    for keyword in refused:
        del schema[keyword]
    if "patternProperties" in refused:
        schema.pop("additionalProperties", None)  # it would apply to the keys that match a pattern too
    return refused


def _reworded(message: str) -> Iterator[str]:
    subject, _, details = re.sub(r" \(\d+ times\)$", "", message).partition(": ")
    if subject == "Unimplemented keys":
        yield from (_unenforced(f'"{keyword}"') for keyword in json.loads(details))
    elif subject == "Unknown format":
        name = f"the format {json.dumps(details[:100])}"
        yield _unenforced(name) if is_known_format(details) else f"{name} is unknown, so any string passes for it"
    elif message.startswith("oneOf"):
        yield _unenforced('that only one branch of "oneOf" matches')
    elif message.startswith("min/maxProperties"):
        yield _unenforced('"minProperties" or "maxProperties" beside optional properties')
    else:
        yield _unenforced(f"all of the schema ({json.dumps(message[:200])})")


def _unenforced(rule: str) -> str:
    return f"generation cannot enforce {rule}; an answer that breaks the rule fails with schema_violation"
