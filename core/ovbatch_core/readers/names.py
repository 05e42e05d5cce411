"""The column names that mean something to a request, and the ones that were probably meant to."""

import difflib
import re
from collections.abc import Collection, Iterator
from functools import lru_cache

from ovbatch_core.rows import plain_requests
from ovbatch_core.rows.shared_options import OPTIONS
from ovbatch_core.rows.values import shown

IDS = ("custom_id", "id")
INPUTS = tuple(dict.fromkeys(name for names in plain_requests.KINDS.values() for name in names))
OPENAI = ("method", "url", "body")

_OTHER_TOOLS = {
    **dict.fromkeys(("max_new_tokens", "max_length", "max_output_tokens", "num_predict"), "max_tokens"),
    **dict.fromkeys(("stop_sequences", "stop_strings"), "stop"),
    **dict.fromkeys(("json_schema", "guided_json"), "response_format"),
    "num_return_sequences": "n",
    "temp": "temperature",
}
_SEPARATORS = re.compile(r"[\s-]+")


@lru_cache(maxsize=4096)
def folded(name: str) -> str:
    """The same for "Max Tokens ", "max-tokens" and "max_tokens"."""
    return _SEPARATORS.sub("_", name.strip(" \t\r\n\xa0\u200b\ufeff").casefold())


def likely(name: str, among: Collection[str]) -> str | None:
    by_folded = {folded(other): other for other in among}
    close = difflib.get_close_matches(folded(name)[:100], by_folded, n=1, cutoff=0.84)
    return by_folded[close[0]] if close else None


def doubts(names: Collection[str]) -> Iterator[str]:
    """What is likely a mistake among the columns that a prompt or a chat only carries."""
    for name in names:
        carried = f"the column {shown(name)} is only carried through"
        if folded(name) in ("system", "system_prompt"):
            yield f'{carried}; put it into "messages", or pass --system'
        elif meant := _OTHER_TOOLS.get(folded(name)) or likely(name, OPTIONS):
            yield f'{carried}; did you mean the option "{meant}"?'
