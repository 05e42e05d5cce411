"""Checks on single values of a row, with errors that name the field."""

import difflib
import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from ovbatch_core.domain.requests import Prompt
from ovbatch_core.errors import ErrorCode, RowError

Model = TypeVar("Model", bound=BaseModel)

MAX_PROMPTS = 2048  # in one row; OpenAI's own limit for embeddings


def quote_value(value: Any) -> str:
    """A value as an error message quotes it: in JSON, and short."""
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= 60 else f"{text[:57]}..."


def invalid_value(name: str, value: Any, expected: str) -> RowError:
    return RowError(ErrorCode.INVALID_VALUE, f'"{name}" is {quote_value(value)}; it must be {expected}')


def unsupported_field(name: str, advice: str = "remove it") -> RowError:
    return RowError(ErrorCode.UNSUPPORTED_FIELD, f"{quote_value(name)} is not supported; {advice}")


def suggest_field(name: str, known: Collection[str]) -> str:
    """What to do about a field that is not among the known ones."""
    likely = difflib.get_close_matches(name, sorted(known), n=1, cutoff=0.82)
    return f'did you mean "{likely[0]}"?' if likely else "remove it"


def with_column_names(error: RowError, renamed: Mapping[str, str]) -> RowError:
    """An error begins with its field's name. This puts the name of the user's column in its place."""
    message = re.sub(r'(?<=^")\w+', lambda field: renamed.get(field[0], field[0]), error.message)
    return RowError(error.code, message)


def without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A null stands for a field that was left out."""
    return {name: value for name, value in fields.items() if value is not None}


def validated(model: type[Model], fields: Mapping[str, Any], names: Mapping[str, str] | None = None) -> Model:
    """The fields as a pydantic model. `names` has those that the user wrote otherwise."""
    try:
        return model.model_validate(without_nulls(fields))
    except ValidationError as error:
        fault = error.errors()[0]
        path = [str(part) for part in fault["loc"]]
        name = ".".join([(names or {}).get(first, first) for first in path[:1]] + path[1:])
        if fault["type"] == "missing":
            raise RowError(ErrorCode.INVALID_VALUE, f'"{name}" is missing') from None
        reason = fault["msg"][0].lower() + fault["msg"][1:]
        raise RowError(ErrorCode.INVALID_VALUE, f'"{name}" is {quote_value(fault["input"])}: {reason}') from None


def required(name: str, value: Any) -> Any:
    if value is None:
        raise RowError(ErrorCode.EMPTY_INPUT, f'"{name}" is null or missing')
    if value in ("", []):
        raise RowError(ErrorCode.EMPTY_INPUT, f'"{name}" is empty')
    return value


def parse_text(name: str, value: Any) -> str:
    if not isinstance(required(name, value), str):
        raise invalid_value(name, value, "text")
    return str(value)


def parse_prompt(name: str, value: Any) -> Prompt:
    """Text, or a list of token ids."""
    if isinstance(required(name, value), str):
        return str(value)
    if isinstance(value, list) and all(type(token) is int for token in value):
        return tuple(value)
    raise invalid_value(name, value, "text or a list of token ids")


def parse_prompt_list(name: str, value: Any) -> tuple[Prompt, ...]:
    if not isinstance(required(name, value), list):
        raise invalid_value(name, value, "a list")
    return tuple(parse_prompt(place, entry) for place, entry in _entries(name, value))


def parse_texts(name: str, value: Any) -> tuple[str, ...]:
    """One text or a list of them. An empty one in a list is kept, so that it does not cost the others."""
    if not isinstance(required(name, value), list):
        return (parse_text(name, value),)
    return tuple(entry if entry == "" else parse_text(place, entry) for place, entry in _entries(name, value))


def _entries(name: str, value: list[Any]) -> Iterator[tuple[str, Any]]:
    if len(value) > MAX_PROMPTS:
        message = f'"{name}" has {len(value):,} entries and the limit is {MAX_PROMPTS:,}; split the row'
        raise RowError(ErrorCode.INVALID_VALUE, message)
    return ((f"{name}[{index}]", entry) for index, entry in enumerate(value))


def parse_prompts(name: str, value: Any) -> tuple[Prompt, ...]:
    """One prompt or a list of them, as OpenAI's `prompt` and `input` allow."""
    if isinstance(required(name, value), list) and type(value[0]) is not int:
        return parse_prompt_list(name, value)
    return (parse_prompt(name, value),)
