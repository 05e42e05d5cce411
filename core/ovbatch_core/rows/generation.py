"""The options of a completion or a chat, which both shapes of row spell the same way."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from ovbatch_core.errors import ErrorCode, RowError, UsageError
from ovbatch_core.jobs import JobOptions
from ovbatch_core.requests import Chat, Complete, Prompt, Sampling
from ovbatch_core.rows import Fields, values

MAX_ALTERNATIVES = 20
MAX_CHOICES = 128

# Fields that would change the answer and that nothing here honours, each with the values that ask for nothing.
REFUSED: dict[str, tuple[Any, ...]] = {
    "audio": (),
    "best_of": (1,),
    "function_call": ("none",),
    "functions": ([],),
    "modalities": (["text"],),
    "moderation": (),
    "reasoning_effort": (),
    "stream": (False,),
    "suffix": ("",),
    "tool_choice": ("none",),
    "tools": ([],),
    "verbosity": (),
    "web_search_options": (),
}


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class _NamedSchema(BaseModel):
    definition: dict[str, Any] = Field(alias="schema")


class _ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None


class Options(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    max_tokens: int | None = Field(None, ge=0)
    max_completion_tokens: int | None = Field(None, ge=0)
    temperature: float = Field(0.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1, lt=2**31)
    min_p: float = Field(0.0, ge=0, le=1)
    seed: int | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stop: Annotated[tuple[str, ...], BeforeValidator(_listed)] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}
    response_format: _ResponseFormat | None = None


class CompletionOptions(Options):
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_ALTERNATIVES)


class ChatOptions(Options):
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_ALTERNATIVES)
    chat_template_kwargs: dict[str, Any] = {}


class _Defaults(Options):
    dimensions: int | None = Field(None, ge=1, strict=True)
    chat_template_kwargs: dict[str, Any] = {}


def complete(prompts: tuple[Prompt, ...], fields: Fields, job: JobOptions, defaults: Fields) -> Complete:
    """`defaults` are those of the row's shape, and the job's own come before them."""
    asked = _asked(fields, job)
    options = values.validated(CompletionOptions, defaults | job.defaults | asked)
    if options.echo and _json_schema(options):
        raise _not_with_schema("echo")
    alternatives = None if asked.get("logprobs") is False else options.logprobs
    return Complete(prompts, _sampling(options, asked, alternatives), options.echo)


def chat(fields: Fields, job: JobOptions, defaults: Fields) -> Chat:
    messages, asked = values.messages(fields.get("messages")), _asked(fields, job)
    options = values.validated(ChatOptions, defaults | job.defaults | asked)
    if options.top_logprobs and not options.logprobs:
        raise RowError(ErrorCode.INVALID_VALUE, '"top_logprobs" needs "logprobs": true beside it')
    arguments = {"enable_thinking": False} | job.defaults.get("chat_template_kwargs", {}) | options.chat_template_kwargs
    if "chat_template" in arguments:
        raise RowError(ErrorCode.UNSUPPORTED_FIELD, '"chat_template_kwargs.chat_template" is not supported; remove it')
    return Chat(messages, _sampling(options, asked, options.top_logprobs if options.logprobs else None), arguments)


def _asked(fields: Fields, job: JobOptions) -> Fields:
    asked = values.given(fields)
    for name in sorted(asked.keys() & REFUSED.keys()):
        if asked[name] not in REFUSED[name]:
            raise RowError(ErrorCode.UNSUPPORTED_FIELD, f'"{name}" is not supported; remove it')
    if "max_tokens" in job.overrides:
        asked.pop("max_completion_tokens", None)
    return asked | job.overrides


def _sampling(options: Options, asked: Fields, logprobs: int | None) -> Sampling:
    limit = options.max_tokens if options.max_completion_tokens is None else options.max_completion_tokens
    assert limit is not None, "both shapes of row have a default"
    schema = _json_schema(options)
    if schema and options.ignore_eos:
        raise _not_with_schema("ignore_eos")
    return Sampling(
        max_tokens=limit,
        max_tokens_is_default="max_tokens" not in asked and options.max_completion_tokens is None,
        max_tokens_field="max_tokens" if options.max_completion_tokens is None else "max_completion_tokens",
        temperature=options.temperature,
        top_p=options.top_p,
        top_k=max(options.top_k, 0),
        min_p=options.min_p,
        seed=options.seed,
        n=options.n,
        stop=tuple(stop for stop in options.stop if stop),
        stop_token_ids=options.stop_token_ids,
        ignore_eos=options.ignore_eos,
        repetition_penalty=options.repetition_penalty,
        presence_penalty=options.presence_penalty,
        frequency_penalty=options.frequency_penalty,
        logit_bias=options.logit_bias,
        logprobs=logprobs,
        json_schema=schema,
    )


def _json_schema(options: Options) -> str | None:
    wanted = options.response_format
    if wanted is None or wanted.type == "text":
        return None
    if wanted.type == "json_object":
        return json.dumps({"type": "object", "additionalProperties": True})
    if wanted.json_schema is None:
        raise RowError(ErrorCode.INVALID_VALUE, '"response_format.json_schema" is missing')
    return json.dumps(wanted.json_schema.definition)


def _not_with_schema(name: str) -> RowError:
    message = f'"{name}" is not supported together with "response_format"; remove one of them'
    return RowError(ErrorCode.UNSUPPORTED_FIELD, message)


def check_defaults(defaults: Mapping[str, Any]) -> None:
    """Refuses a job's bad default once, instead of on every row."""
    if unknown := defaults.keys() - _Defaults.model_fields.keys():
        raise UsageError(f"there is no option {min(unknown)!r}; there are {', '.join(sorted(_Defaults.model_fields))}")
    if nulls := [name for name, value in defaults.items() if value is None]:
        raise UsageError(f'the option "{nulls[0]}" is null; leave it out')
    try:
        _json_schema(values.validated(_Defaults, defaults))
    except RowError as error:
        raise UsageError(f"the default {error.message}") from None
