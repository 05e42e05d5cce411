"""The options that a plain row gives under `sampling_params`, as Ray Data, vLLM and SGLang have them."""

from collections.abc import Collection
from typing import Any

from ovbatch_core.domain.rows import Fields
from ovbatch_core.json_codec import parse_nested
from ovbatch_core.protocol.fields import (
    invalid_value,
    suggest_field,
    unsupported_field,
    without_nulls,
)

FIELD = "sampling_params"
TOKEN_LIMITS = ("max_tokens", "max_completion_tokens")

# What those tools write for a setting that was left alone, which is also what happens here.
_DEFAULTS_ELSEWHERE: dict[str, Any] = {
    "bad_words": [],
    "detokenize": True,
    "echo": False,
    "include_stop_str_in_output": False,
    "length_penalty": 1,
    "min_new_tokens": 0,
    "min_tokens": 0,
    "no_stop_trim": False,
    "skip_special_tokens": True,
    "spaces_between_special_tokens": True,
    "use_beam_search": False,
}


def nested(fields: Fields) -> Fields | None:
    """None where the column holds no object, and so is only data."""
    value = fields.get(FIELD)
    value = parse_nested(value) if isinstance(value, str) else value
    return without_nulls(value) if isinstance(value, dict) else None


def outranked(fields: Fields, name: str) -> str | None:
    """The row's own option that counts instead of the nested one of this name."""
    rivals = TOKEN_LIMITS if name in (*TOKEN_LIMITS, "max_new_tokens") else (name,)
    return next((rival for rival in rivals if fields.get(rival) is not None), None)


def nested_options(fields: Fields, known: Collection[str]) -> tuple[Fields, dict[str, str]]:
    """The nested options that count, and for each the name that the row gives it. One that is not known is refused."""
    given = nested(fields)
    if given is None and isinstance(text := fields.get(FIELD), str) and text.lstrip().startswith("{"):
        raise invalid_value(FIELD, text, "an object in valid JSON")
    options, names = {}, {}
    for name, value in (given or {}).items():
        option = "max_tokens" if name == "max_new_tokens" and "max_tokens" not in (given or ()) else name
        if option not in known:
            if value != _DEFAULTS_ELSEWHERE.get(name):
                raise unsupported_field(f"{FIELD}.{name}", suggest_field(name, known))
        elif not outranked(fields, name):
            options[option], names[option] = value, f"{FIELD}.{name}"
    # vLLM gives the number of alternatives in `logprobs`, for a chat too.
    if "top_logprobs" in known and type(options.get("logprobs")) is int:
        options = {"top_logprobs": options["logprobs"]} | options | {"logprobs": True}
        names.setdefault("top_logprobs", names["logprobs"])
    return options, names
