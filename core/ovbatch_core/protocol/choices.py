"""Choices as published evaluation files hold them."""

from collections.abc import Iterable
from typing import Any

from ovbatch_core.json_codec import as_text


def split_choices(value: Any) -> tuple[Any, list[str]]:
    """The choices, and their own labels if they have any. A value of no known shape is left for validation."""
    match value:
        case {"text": list(texts), "label": list(labels)} if len(texts) == len(labels):
            pass
        case [_, *_] if all(isinstance(entry, dict) and entry.keys() >= {"text", "label"} for entry in value):
            texts, labels = [entry["text"] for entry in value], [entry["label"] for entry in value]
        case dict() if not any(isinstance(entry, list | dict) for entry in value.values()):
            # A Parquet struct has a null for each label that only other rows use.
            labels = [label for label, text in value.items() if text is not None]
            texts = [value[label] for label in labels]
        case list():
            texts, labels = value, []
        case _:
            return value, []
    return [as_text(text) if isinstance(text, int | float) else text for text in texts], list(map(as_text, labels))


def choice_lengths(choices: Iterable[Any]) -> list[int]:
    """As lm-eval's acc_norm counts characters: without the space that joins a choice to its context."""
    return [max(len(choice.removeprefix(" ") if isinstance(choice, str) else choice), 1) for choice in choices]


def with_space(context: str, choice: str) -> str:
    """The choice as it follows the context: after one space, unless either has other white space there."""
    if not context or context[-1].isspace():
        return choice.lstrip(" ")
    return choice if choice[0].isspace() else f" {choice}"
