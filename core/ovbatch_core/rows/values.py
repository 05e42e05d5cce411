"""Checks on single values of a row, with errors that name the field."""

import json
from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from ovbatch_core.errors import ErrorCode, RowError
from ovbatch_core.requests import Prompt

Model = TypeVar("Model", bound=BaseModel)

MAX_PROMPTS = 2048  # in one row; OpenAI's own limit for embeddings
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


def shown(value: Any) -> str:
    """A value as an error message quotes it: in JSON, and short."""
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= 60 else f"{text[:57]}..."


def invalid(name: str, value: Any, expected: str) -> RowError:
    return RowError(ErrorCode.INVALID_VALUE, f'"{name}" is {shown(value)}; it must be {expected}')


def given(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A null stands for a field that was left out."""
    return {name: value for name, value in fields.items() if value is not None}


def validated(model: type[Model], fields: Mapping[str, Any]) -> Model:
    """The fields as a pydantic model."""
    try:
        return model.model_validate(given(fields))
    except ValidationError as error:
        fault = error.errors()[0]
        name = ".".join(str(part) for part in fault["loc"])
        if fault["type"] == "missing":
            raise RowError(ErrorCode.INVALID_VALUE, f'"{name}" is missing') from None
        reason = fault["msg"][0].lower() + fault["msg"][1:]
        raise RowError(ErrorCode.INVALID_VALUE, f'"{name}" is {shown(fault["input"])}: {reason}') from None


def required(name: str, value: Any) -> Any:
    if value is None:
        raise RowError(ErrorCode.EMPTY_INPUT, f'"{name}" is null or missing')
    if value in ("", []):
        raise RowError(ErrorCode.EMPTY_INPUT, f'"{name}" is empty')
    return value


def text(name: str, value: Any) -> str:
    if not isinstance(required(name, value), str):
        raise invalid(name, value, "text")
    return str(value)


def prompt(name: str, value: Any) -> Prompt:
    """Text, or a list of token ids."""
    if isinstance(required(name, value), str):
        return str(value)
    if isinstance(value, list) and all(type(token) is int for token in value):
        return tuple(value)
    raise invalid(name, value, "text or a list of token ids")


def prompt_list(name: str, value: Any) -> tuple[Prompt, ...]:
    if not isinstance(required(name, value), list):
        raise invalid(name, value, "a list")
    if len(value) > MAX_PROMPTS:
        message = f'"{name}" has {len(value):,} entries and the limit is {MAX_PROMPTS:,}; split the row'
        raise RowError(ErrorCode.INVALID_VALUE, message)
    return tuple(prompt(f"{name}[{index}]", entry) for index, entry in enumerate(value))


def prompts(name: str, value: Any) -> tuple[Prompt, ...]:
    """One prompt or a list of them, as OpenAI's `prompt` and `input` allow."""
    if isinstance(required(name, value), list) and type(value[0]) is not int:
        return prompt_list(name, value)
    return (prompt(name, value),)


def messages(value: Any) -> tuple[dict[str, str], ...]:
    """A conversation in the form that chat templates take: known roles, and content as one string."""
    if not isinstance(required("messages", value), list):
        raise invalid("messages", value, "a list of messages")
    return tuple(_message(f"messages[{index}]", message) for index, message in enumerate(value))


def _message(name: str, message: Any) -> dict[str, str]:
    if not isinstance(message, dict):
        raise invalid(name, message, 'an object with "role" and "content"')
    for field in ("tool_calls", "tool_call_id", "function_call", "audio"):
        if message.get(field):
            raise RowError(ErrorCode.UNSUPPORTED_FIELD, f'"{name}.{field}" is not supported; remove it')
    role = message.get("role")
    if not isinstance(role, str) or role not in _ROLES:
        raise invalid(f"{name}.role", role, f"one of {', '.join(_ROLES)}")
    speaker = {"name": text(f"{name}.name", message["name"])} if message.get("name") else {}
    return {"role": _ROLES[role], "content": _content(f"{name}.content", message.get("content")), **speaker}


def _content(name: str, content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise invalid(name, content, "text or a list of text parts")
    for index, part in enumerate(content):
        if not (isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)):
            message = f'"{name}[{index}]" is {shown(part)}; only parts of the type "text" are supported'
            raise RowError(ErrorCode.UNSUPPORTED_FIELD, message)
    return "\n".join(part["text"] for part in content)
