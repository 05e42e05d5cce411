"""Lets a group of flags be declared once, as a dataclass, for every command that takes it."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Any


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer each field of a dataclass parameter as a flag, and hands the command the dataclass."""

    @functools.wraps(command)
    def flat(**values: Any) -> None:
        command(**_gathered(command, values))

    parameters = _spread(command)
    flat.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    flat.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return flat


def _is_group(annotation: Any) -> bool:
    return is_dataclass(annotation)


def _spread(owner: Callable[..., Any]) -> list[inspect.Parameter]:
    own, nested = [], []
    for parameter in inspect.signature(owner).parameters.values():
        if _is_group(parameter.annotation):
            nested += _spread(parameter.annotation)
        else:
            own.append(parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY))
    return own + nested


def _gathered(owner: Callable[..., Any], values: dict[str, Any]) -> dict[str, Any]:
    kinds = {name: parameter.annotation for name, parameter in inspect.signature(owner).parameters.items()}
    return {name: kind(**_gathered(kind, values)) if _is_group(kind) else values[name] for name, kind in kinds.items()}
