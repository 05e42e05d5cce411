"""Lets a group of flags be declared once, as a dataclass, for every command that takes it."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Any


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer each field of a dataclass parameter as a flag, and hands the command the dataclass."""

    @functools.wraps(command)
    def wrapper(**values: Any) -> None:
        command(**_grouped_values(command, values))

    parameters = _flat_parameters(command)
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def _is_group(annotation: Any) -> bool:
    return is_dataclass(annotation)


def _flat_parameters(owner: Callable[..., Any]) -> list[inspect.Parameter]:
    own, nested = [], []
    for parameter in inspect.signature(owner).parameters.values():
        if _is_group(parameter.annotation):
            nested += _flat_parameters(parameter.annotation)
        else:
            own.append(parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY))
    return own + nested


def _grouped_values(owner: Callable[..., Any], values: dict[str, Any]) -> dict[str, Any]:
    types = {name: parameter.annotation for name, parameter in inspect.signature(owner).parameters.items()}
    return {
        name: cls(**_grouped_values(cls, values)) if _is_group(cls) else values[name] for name, cls in types.items()
    }
