"""Checks an answer against the whole of its schema, formats too."""

from collections.abc import Iterable
from typing import Any

import jsonschema_rs

from ovbatch_core.json_codec import DECODER
from ovbatch_core.json_schemas.dialects import DRAFT_7, DRAFT_2019, DRAFT_2020, Schema, subschemas

_MESSAGE_CHARACTERS = 200


class Validator:
    def __init__(self, schema: Schema) -> None:
        """Reads the schema by its own draft, or else by the newest in which it is valid. Raises ValueError for none."""
        # An old draft knows few formats, and would pass over the others.
        names = {name for part in subschemas(schema) if isinstance(name := part.get("format"), str)}
        formats = {name: _validator({"format": name}).is_valid for name in names}
        errors = []
        for self.draft in dict.fromkeys((schema["$schema"], DRAFT_2020, DRAFT_2019, DRAFT_7)):
            try:
                self._validator = _validator(schema | {"$schema": self.draft}, formats=formats)
            except jsonschema_rs.ValidationError as error:
                errors.append(f"at {_json_path(error.instance_path)}, " * bool(error.instance_path) + error.message)
            else:
                return
        raise ValueError(errors[0])

    def violation(self, answer: str) -> str | None:
        """The first rule that the answer breaks, and where."""
        try:
            value = DECODER.decode(answer)
        except ValueError as error:
            return f"the answer is not JSON: {error}"
        try:
            self._validator.validate(value)
        except jsonschema_rs.ValidationError as error:
            message = error.message[:_MESSAGE_CHARACTERS] + "..." * (len(error.message) > _MESSAGE_CHARACTERS)
            return f'the answer breaks "{error.kind.name}" at {_json_path(error.instance_path)}: {message}'
        return None


def is_known_format(name: str) -> bool:
    try:
        _validator({"format": name}, ignore_unknown_formats=False)
    except jsonschema_rs.ValidationError:
        return False
    return True


def _validator(schema: Schema, **options: Any) -> jsonschema_rs.Validator:
    # Unless it is offline, it fetches a `$ref` from the network or the disk.
    return jsonschema_rs.validator_for(schema, validate_formats=True, offline=True, **options)


def _json_path(path: Iterable[str | int]) -> str:
    """As a JSONPath, such as $.tags[2]."""
    return "$" + "".join(f".{step}" if str(step).isidentifier() else f"[{step!r}]" for step in path)
