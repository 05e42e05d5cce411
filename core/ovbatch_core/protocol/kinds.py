"""Plain rows, read into requests."""

from collections.abc import Container
from dataclasses import replace

from ovbatch_core.domain.jobs import JobOptions
from ovbatch_core.domain.requests import ChatRequest, CompletionRequest, Prompt, Request, ScoreRequest, TextRequest
from ovbatch_core.domain.rows import Fields
from ovbatch_core.errors import ErrorCode, RowError
from ovbatch_core.protocol import fields as values
from ovbatch_core.protocol import messages, shared_options

DEFAULTS = {"max_tokens": 256, "temperature": 0.0}

# Each kind of row with the fields that it is made of. "text" is last: beside another kind it is only a column.
KINDS = {
    "prompt": ("prompt",),
    "messages": ("messages",),
    "continuation": ("context", "continuation"),
    "choices": ("context", "choices"),
    "text": ("text",),
}
EXPECTED = '"prompt", "messages", "text", or "context" with "continuation" or "choices"'


def kind_of(fields: Fields) -> str | None:
    """A table that mixes kinds has nulls in the other kinds' columns, so a filled field outranks a null one."""
    first = None
    for kind in KINDS:
        if kind in fields and KINDS[kind][0] in fields:
            if fields[kind] is not None:
                return kind
            first = first or kind
    # Beside any other kind, ShareGPT's column is only data.
    return first or ("messages" if messages.SHAREGPT in fields else None)


def input_fields(kind: str | None, names: Container[str]) -> tuple[str, ...]:
    """Those of a row's fields that its input is made of."""
    return (messages.SHAREGPT,) if kind == "messages" and kind not in names else KINDS.get(kind or "", ())


def parse_row(fields: Fields, job: JobOptions) -> Request:
    match kind_of(fields):
        case "prompt":
            _refuse_both(fields, "prompt", "messages")
            prompt = values.prompt("prompt", fields["prompt"])
            return _with_whole_json(shared_options.complete((prompt,), fields, job, DEFAULTS))
        case "messages":
            (name,) = input_fields("messages", fields)
            return _with_whole_json(shared_options.chat(name, fields, job, DEFAULTS))
        case "continuation":
            _refuse_both(fields, "continuation", "choices")
            return _score(fields, (values.prompt("continuation", fields["continuation"]),))
        case "choices":
            return _score(fields, values.prompt_list("choices", fields["choices"]))
        case "text":
            dimensions = (job.defaults | job.overrides).get("dimensions")
            return TextRequest(values.text("text", fields["text"]), dimensions, job.text_column or "text")
    message = f"the row has the fields {values.quote_value(list(fields))} and needs {EXPECTED}"
    raise RowError(ErrorCode.INVALID_ROW, message)


def _refuse_both(fields: Fields, one: str, other: str) -> None:
    if fields.get(other) is not None:
        raise RowError(ErrorCode.INVALID_ROW, f'the row has both "{one}" and "{other}"; keep one of them')


def _score(fields: Fields, continuations: tuple[Prompt, ...]) -> ScoreRequest:
    context = "" if fields["context"] == "" else values.prompt("context", fields["context"])
    if any(type(continuation) is not type(context) for continuation in continuations):
        message = "the context and its continuations must be all text or all lists of token ids"
        raise RowError(ErrorCode.INVALID_VALUE, message)
    return ScoreRequest(context, continuations, _gold(fields) if fields.get("choices") else None)


def _gold(fields: Fields) -> int | None:
    """The index of the right choice, where `gold` gives it or that choice's text. Anything else is only a column."""
    gold, choices = fields.get("gold"), fields["choices"]
    if isinstance(gold, str):
        texts = [str(choice).strip() for choice in choices]
        if gold.strip() in texts:
            return texts.index(gold.strip())
    spelt = [str(index) for index in range(len(choices))]
    index = str(gold).removesuffix(".0")
    return spelt.index(index) if index in spelt else None


def _with_whole_json(request: CompletionRequest | ChatRequest) -> Request:
    """A plain row's JSON comes back parsed, and half of it cannot."""
    if request.sampling.json_schema is None:
        return request
    return replace(request, sampling=replace(request.sampling, needs_whole_json=True))
