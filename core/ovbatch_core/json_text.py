"""JSON as ovbatch writes it: UTF-8, compact, and with each float32 in its shortest spelling."""

import json
from typing import Any

import orjson


def dump_json(value: Any) -> bytes:
    """Raises UnicodeEncodeError for text that holds half of a surrogate pair."""
    try:
        return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)
    except TypeError:
        # orjson stops at 64-bit integers, and an id or a hash in a user's column can be wider.
        text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=lambda array: array.tolist())
        return text.encode()
