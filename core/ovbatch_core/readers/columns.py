"""What a file's columns are for: from their names, in any case, and from what the user has said."""

import difflib
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

from ovbatch_core.domain.read_options import ReadOptions
from ovbatch_core.errors import UsageError
from ovbatch_core.protocol import kinds, messages, sampling
from ovbatch_core.protocol import kinds as plain_requests
from ovbatch_core.protocol.fields import quote_value
from ovbatch_core.protocol.shared_options import OPTIONS
from ovbatch_core.readers.template import BRACES, Template

IDS = ("custom_id", "id")
INPUTS = tuple(dict.fromkeys(name for names in kinds.KINDS.values() for name in names))
TEXTS = TEXT_FIELDS = (*IDS, "text", "prompt", "context", "continuation", "model")
STRUCTURED_FIELDS = (
    *("messages", "choices", "body"),
    *("stop", "stop_token_ids", "logit_bias", "response_format", "chat_template_kwargs"),
)
OPENAI = ("method", "url", "body")

# Other tools' names for our options.
_OTHER_NAMES = {
    **dict.fromkeys(("max_new_tokens", "max_length", "max_output_tokens", "num_predict", "n_predict"), "max_tokens"),
    **dict.fromkeys(("max_gen_toks", "max_gen_len", "max_tokens_to_sample"), "max_tokens"),
    **dict.fromkeys(("stop_sequences", "stop_strings", "stop_words", "until"), "stop"),
    **dict.fromkeys(("json_schema", "guided_json", "structured_outputs", "response_schema"), "response_format"),
    **dict.fromkeys(("guided_choice", "guided_regex", "guided_grammar", "guided_decoding"), "response_format"),
    **dict.fromkeys(("num_return_sequences", "candidate_count"), "n"),
    **dict.fromkeys(("temp", "do_sample"), "temperature"),
    **dict.fromkeys(("enable_thinking", "think"), "chat_template_kwargs"),
    **dict.fromkeys(("options", "parameters", "generation_config", "generation_kwargs"), "sampling_params"),
    **dict.fromkeys(("gen_kwargs", "inference_config", "extra_body"), "sampling_params"),
    "eos_token_id": "stop_token_ids",
    "prompt_logprobs": "echo",
    "random_seed": "seed",
    "repeat_penalty": "repetition_penalty",
}
# What changes the answer in vLLM, SGLang, transformers, llama.cpp or Ollama, and has no counterpart here.
_OF_ANY_INPUT = {"add_special_tokens", "truncate_prompt_tokens", "lora_request", "lora_path", "adapter_id"}
_OF_GENERATION = {
    *("min_tokens", "min_new_tokens", "min_length", "bad_words", "bad_words_ids", "allowed_token_ids"),
    *("suppress_tokens", "logits_processors", "no_repeat_ngram_size", "grammar", "ebnf", "regex"),
    *("use_beam_search", "num_beams", "length_penalty", "typical_p", "top_a", "mirostat", "repeat_last_n"),
    *("skip_special_tokens", "include_stop_str_in_output", "chat_template", "documents"),
    *("image", "images", "multi_modal_data", "safe_prompt", *sampling.REFUSED),
}
_OF_TEXTS = {
    **dict.fromkeys(("dimensions", "truncate_dim", "output_dimension"), "--dimensions"),
    **dict.fromkeys(("prompt_name", "input_type", "task_type"), "--prompt-name"),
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


def doubts(names: Collection[str], inputs: Collection[str]) -> Iterator[str]:
    """What is likely a mistake among the columns that are only carried, in a row whose input is in `inputs`."""
    generates = any(name in inputs for name in ("prompt", *messages.FIELDS))
    for name in names:
        carried, key = f"the column {quote_value(name)} is only carried through", folded(name)
        if key == messages.SHAREGPT:
            yield f"{carried}; to answer it, pass --text-column {key} --kind chat"
        elif key in _OF_ANY_INPUT or (generates and key in _OF_GENERATION and name not in sampling.REFUSED):
            yield f"{carried}; there is no such option"
        elif not generates:
            if "text" in inputs and key in _OF_TEXTS:
                yield f"{carried}; to set it for all rows, pass {_OF_TEXTS[key]}"
        elif key in ("system", "system_prompt"):
            yield f'{carried}; put it into "messages", or pass --system'
        elif meant := _OTHER_NAMES.get(key) or likely(name, OPTIONS):
            yield f'{carried}; did you mean the option "{meant}"?'


_FIELD_OF_KIND = {"complete": "prompt", "chat": "messages", "embed": "text", "score": "text"}


@dataclass(frozen=True)
class Layout:
    """How to read the rows that have one set of columns."""

    names: dict[str, str]  # the name that each column goes on under
    sources: list[str]  # the columns that the input is made of, where it is not already in its field
    target: str | None  # the field that they make
    doubts: list[str]

    @cached_property
    def holds_messages(self) -> bool:
        """Whether the source is a whole conversation, and not the text of one message."""
        name = folded(self.sources[0]) if self.sources else None
        return name == "messages" or (name == messages.SHAREGPT and self.target == "messages")

    @cached_property
    def renamed(self) -> dict[str, str]:
        return {new: old for old, new in self.names.items() if old != new}


class Columns:
    def __init__(self, reading: ReadOptions) -> None:
        self._reading = reading
        self.template = None if reading.template is None else Template(reading.template)
        if reading.template is not None and reading.text_column is not None:
            raise UsageError("--template and --text-column both say what the input is; give one of them")
        if reading.system is not None and reading.kind not in (None, "chat"):
            raise UsageError(f"--system makes chats, so it does not go with --kind {reading.kind}")
        text_column = [] if reading.text_column is None else [reading.text_column]
        self._wanted = self.template.names if self.template else text_column
        self._named = self._wanted + ([] if reading.id_column is None else [reading.id_column])
        self._known = {*IDS, *INPUTS, *map(folded, self._named)}
        self._target = _FIELD_OF_KIND.get(reading.kind or ("chat" if reading.system is not None else ""))

    def knows(self, name: str) -> bool:
        return folded(name) in self._known

    def finds_input_in(self, names: Sequence[str]) -> bool:
        present = set(map(folded, names))
        has_named = all(folded(name) in present for name in self._named)
        return has_named and bool(self._wanted or _kinds(present) or present.issuperset(OPENAI))

    def lack(self, names: Sequence[str]) -> str:
        """Why the input is not among these columns, and the flag that settles it."""
        has = f"the columns are {', '.join(map(quote_value, names[:12]))}{', ...' * (len(names) > 12)}"
        for name in self._named:
            if folded(name) not in map(folded, names):
                flag = "--template" if self.template else "--text-column"
                flag = flag if name in self._wanted else "--id-column"
                close = likely(name, names)
                hint = f"; did you mean {quote_value(close)}?" if close else f"; {BRACES}" * (flag == "--template")
                return f"{flag} names the column {quote_value(name)}, but {has}{hint}"
        if "choices" in map(folded, names):
            return f'{has}, and "choices" goes with "context"; give the question\'s column that name'
        return f"{has}, and a row needs {plain_requests.EXPECTED}; choose one with --text-column, or use --template"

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
        if self._reading.id_column is not None:
            roles[_column(self._reading.id_column, names, "--id-column")] = "custom_id"
        present = set(map(folded, names))
        used = _used({target} if target else present)
        for field in used & present - set(IDS if roles else ()) - {target}:
            name = _column(field, names, "--id-column" if field in IDS else "--text-column")
            if field in IDS or name not in sources:
                roles.setdefault(name, field)
        # A column that would be taken for a part of the request, and is none, steps aside.
        taken = used | set(_rivals(target, present))
        renamed = {name: roles.get(name) or _free(name, taken, names) for name in names}
        carried = [name for name in names if name not in roles and name not in sources]
        doubted = list(doubts(carried, used))
        if "gold" in used - present:
            answers = (name for name in carried if folded(name) in ("answer", "label", "target"))
            doubted += [
                f'{quote_value(name)} is only carried through; for an accuracy, name it "gold"' for name in answers
            ]
        return Layout(renamed, sources, target, doubted)

    def _input(self, names: Sequence[str]) -> tuple[list[str], str | None]:
        if self._wanted:
            sources = [_column(name, names, "--text-column") for name in self._wanted]
            is_prompt = self.template or folded(sources[0]) == "prompt"
            usual = "prompt" if is_prompt else "messages" if folded(sources[0]) == "messages" else "text"
            return sources, self._target or usual
        present = set(map(folded, names))
        kinds = _kinds(present)
        if self._target is None or (self._reading.kind == "score" and {"choices", "continuation"} & set(kinds)):
            return [], None
        possible = [kind for kind in ("messages", "prompt", "text") if kind in kinds]
        if not possible or (possible == ["messages"] and self._target != "messages"):
            flag = f"--kind {self._reading.kind}" if self._reading.kind else "--system"
            raise UsageError(f'{flag} needs a "text" or "prompt" column; name one with --text-column')
        field = self._target if self._target in possible else next(kind for kind in possible if kind != "messages")
        (name,) = plain_requests.input_fields(field, present)
        return [_column(name, names, "--text-column")], self._target


def _used(present: set[str]) -> set[str]:
    """The fields that a request reads from a row that has these."""
    kinds = _kinds(present)
    used = {*IDS, *(name for kind in kinds for name in plain_requests.input_fields(kind, present))}
    if "prompt" in kinds or "messages" in kinds:
        used.update(OPTIONS)
    if "choices" in kinds:
        used.add("gold")
    return used if kinds else used | set(OPENAI)


def _kinds(present: set[str]) -> list[str]:
    kinds = [kind for kind, names in plain_requests.KINDS.items() if present.issuperset(names)]
    return kinds or (["messages"] if messages.SHAREGPT in present and not present.issuperset(OPENAI) else [])


def _rivals(target: str | None, present: set[str]) -> list[str]:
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


def _free(name: str, taken: set[str], names: Sequence[str]) -> str:
    free = name
    while free in taken or (free != name and free in names):
        free = f"input_{free}"
    return free
