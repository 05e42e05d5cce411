"""What a file's columns are for: from their names, in any case, and from what the user has said."""

import difflib
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

from ovbatch_core.domain.read_options import ReadOptions
from ovbatch_core.errors import UsageError
from ovbatch_core.protocol import kinds, messages
from ovbatch_core.protocol.fields import quote_value
from ovbatch_core.readers.template import BRACES, Template

IDS = ("custom_id", "id")
INPUTS = frozenset[str]().union(*kinds.PLAIN_INPUTS.values())
# How a table's cell is read, by the field that it fills.
TEXT_FIELDS = {*IDS, "model", *(name for kind in kinds.KINDS.values() for name in kind.texts)}
STRUCTURED_FIELDS = {
    *("body", "stop", "stop_token_ids", "logit_bias", "response_format", "chat_template_kwargs"),
    *(name for kind in kinds.KINDS.values() for name in kind.structures),
}
OPENAI = ("method", "url", "body")

_SEPARATORS = re.compile(r"[\s-]+")


@lru_cache(maxsize=4096)
def folded(name: str) -> str:
    """The same for "Max Tokens ", "max-tokens" and "max_tokens"."""
    return _SEPARATORS.sub("_", name.strip(" \t\r\n\xa0\u200b\ufeff").casefold())


def closest_name(name: str, among: Collection[str]) -> str | None:
    by_folded = {folded(other): other for other in among}
    close = difflib.get_close_matches(folded(name)[:100], by_folded, n=1, cutoff=0.84)
    return by_folded[close[0]] if close else None


_FIELD_OF_KIND = {"complete": "prompt", "chat": "messages", "embed": "text", "score": "text", "label": "text"}


@dataclass(frozen=True)
class Layout:
    """How to read the rows that have one set of columns."""

    names: dict[str, str]  # the name that each column goes on under
    sources: list[str]  # the columns that the input is made of, where it is not already in its field
    target: str | None  # the field that they make
    carried: list[str]  # the columns that no request reads
    used: set[str]  # the fields that a request reads

    @cached_property
    def holds_messages(self) -> bool:
        """Whether the source is a whole conversation, and not the text of one message."""
        name = folded(self.sources[0]) if self.sources else None
        return name == "messages" or (name == messages.SHAREGPT and self.target == "messages")

    @cached_property
    def renamed(self) -> dict[str, str]:
        return {new: old for old, new in self.names.items() if old != new}


class Columns:
    def __init__(self, options: ReadOptions) -> None:
        self._options = options
        self.template = None if options.template is None else Template(options.template)
        if options.template is not None and options.text_column is not None:
            raise UsageError("--template and --text-column both say what the input is; give one of them")
        if options.system is not None and options.kind not in (None, "chat"):
            raise UsageError(f"--system makes chats, so it does not go with --kind {options.kind}")
        text_column = [] if options.text_column is None else [options.text_column]
        self._wanted = self.template.names if self.template else text_column
        self._named = self._wanted + ([] if options.id_column is None else [options.id_column])
        self._known = {*IDS, *INPUTS, *map(folded, self._named)}
        self._target = _FIELD_OF_KIND.get(options.kind or ("chat" if options.system is not None else ""))

    def knows(self, name: str) -> bool:
        return folded(name) in self._known

    def finds_input_in(self, names: Sequence[str]) -> bool:
        present = set(map(folded, names))
        has_named = all(folded(name) in present for name in self._named)
        return has_named and bool(self._wanted or _kinds(present) or present.issuperset(OPENAI))

    def explain_missing_input(self, names: Sequence[str]) -> str:
        """Why the input is not among these columns, and which flag would help."""
        has = f"the columns are {', '.join(map(quote_value, names[:12]))}{', ...' * (len(names) > 12)}"
        for name in self._named:
            if folded(name) not in map(folded, names):
                flag = "--template" if self.template else "--text-column"
                flag = flag if name in self._wanted else "--id-column"
                close = closest_name(name, names)
                hint = f"; did you mean {quote_value(close)}?" if close else f"; {BRACES}" * (flag == "--template")
                return f"{flag} names the column {quote_value(name)}, but {has}{hint}"
        if "choices" in map(folded, names):
            return f'{has}, and "choices" goes with "context"; give the question\'s column that name'
        return f"{has}, and a row needs {kinds.EXPECTED}; choose one with --text-column, or use --template"

    def roles(self, names: Sequence[str]) -> dict[str, str]:
        """The field of a request that each column fills, or "place" for one that goes into the template."""
        layout = self.layout(names)
        used = _used({layout.target} if layout.target else set(layout.names.values())) | {"model"}
        source = "place" if self.template else "messages" if layout.holds_messages else "text"
        return dict.fromkeys(layout.sources, source) | {name: to for name, to in layout.names.items() if to in used}

    def layout(self, names: Sequence[str]) -> Layout:
        """For columns among which it finds the input."""
        sources, target = self._input(names)
        roles = {}
        if self._options.id_column is not None:
            roles[_column(self._options.id_column, names, "--id-column")] = "custom_id"
        present = set(map(folded, names))
        used = _used({target} if target else present)
        for field in used & present - set(IDS if roles else ()) - {target}:
            name = _column(field, names, "--id-column" if field in IDS else "--text-column")
            if field in IDS or name not in sources:
                roles.setdefault(name, field)
        # A carried column gets another name where its own would make it a part of the request.
        taken = used | set(_competing_kinds(target, present))
        renamed = {name: roles.get(name) or _unused_name(name, taken, names) for name in names}
        carried = [name for name in names if name not in roles and name not in sources]
        return Layout(renamed, sources, target, carried, used)

    def _input(self, names: Sequence[str]) -> tuple[list[str], str | None]:
        if self._wanted:
            sources = [_column(name, names, "--text-column") for name in self._wanted]
            is_prompt = self.template or folded(sources[0]) == "prompt"
            usual = "prompt" if is_prompt else "messages" if folded(sources[0]) == "messages" else "text"
            return sources, self._target or usual
        present = set(map(folded, names))
        found = _kinds(present)
        if self._target is None or (self._options.kind == "score" and {"choices", "continuation"} & set(found)):
            return [], None
        possible = [kind for kind in ("messages", "prompt", "text") if kind in found]
        if not possible or (possible == ["messages"] and self._target != "messages"):
            flag = {None: "--system", "label": "--question"}.get(self._options.kind, f"--kind {self._options.kind}")
            raise UsageError(f'{flag} needs a "text" or "prompt" column; name one with --text-column')
        field = self._target if self._target in possible else next(kind for kind in possible if kind != "messages")
        (name,) = kinds.input_fields(field, present)
        return [_column(name, names, "--text-column")], self._target


def _used(present: set[str]) -> set[str]:
    """The fields that a request reads from a row that has these."""
    found = _kinds(present)
    read = ((*kinds.input_fields(kind, present), *kinds.KINDS[kind].options) for kind in found)
    return set(IDS).union(*read) if found else {*IDS, *OPENAI}


def _kinds(present: set[str]) -> list[str]:
    found = [kind for kind, inputs in kinds.PLAIN_INPUTS.items() if present >= inputs]
    return found or (["messages"] if messages.SHAREGPT in present and not present.issuperset(OPENAI) else [])


def _competing_kinds(target: str | None, present: set[str]) -> list[str]:
    """The kinds that a row would be taken for instead of the target, or refused for beside it."""
    if target is None:
        return []
    return [kind for kind in _kinds(present) if target == "text" or kind in ("prompt", "messages")]


def _column(wanted: str, names: Sequence[str], flag: str) -> str:
    if wanted in names:
        return wanted
    first, *others = (name for name in names if folded(name) == folded(wanted))
    if others:
        raise UsageError(
            f"{quote_value(first)} and {quote_value(others[0])} could both be {quote_value(wanted)}; choose with {flag}"
        )
    return first


def _unused_name(name: str, taken: set[str], names: Sequence[str]) -> str:
    free = name
    while free in taken or (free != name and free in names):
        free = f"input_{free}"
    return free
