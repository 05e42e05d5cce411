"""The options of a completion or a chat, which both shapes of row spell the same way."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from ovbatch_core.domain.jobs import JobOptions, Shape
from ovbatch_core.domain.requests import ChatRequest, CompletionRequest, Prompt, Sampling
from ovbatch_core.domain.rows import Fields
from ovbatch_core.errors import ErrorCode, RowError, UsageError
from ovbatch_core.json_codec import DECODER, dump_json
from ovbatch_core.protocol import sampling_params
from ovbatch_core.protocol.fields import (
    quote_value,
    unsupported_field,
    validated,
    without_nulls,
)
from ovbatch_core.protocol.messages import parse_messages
from ovbatch_core.protocol.tools import parse_tool_use

MAX_ALTERNATIVES = 20
MAX_CHOICES = 128
# OpenAI's chat has no limit of its own, but a model that never stops would hold the cache for a whole context.
_CHAT_DEFAULTS: dict[Shape, Fields] = {"plain": {"max_tokens": 256}, "openai": {"max_tokens": 1024, "temperature": 1.0}}
_COMPLETION_DEFAULTS: dict[Shape, Fields] = {
    "plain": {"max_tokens": 256},
    "openai": {"max_tokens": 16, "temperature": 1.0},
}
TURN_OPTIONS = ("continue_final_message", "add_generation_prompt")
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

# Fields that would change the answer and that are not honoured, each with the values that ask for nothing.
# A chat honours those that are among its options.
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
_ADVICE = {
    **dict.fromkeys(("tools", "tool_choice"), "only a chat can call tools"),
    **dict.fromkeys(("functions", "function_call"), 'use "tools" and "tool_choice" in a chat'),
}


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _without_null_keys(value: Any) -> Any:
    """In Parquet, each row's object has the keys of all the others."""
    return without_nulls(value) if isinstance(value, dict) else value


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
    logit_bias: Annotated[dict[int, Annotated[float, Field(ge=-100, le=100)]], BeforeValidator(_without_null_keys)] = {}
    response_format: _ResponseFormat | None = None


class CompletionOptions(Options):
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_ALTERNATIVES)


class ChatOptions(Options):
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_ALTERNATIVES)
    chat_template_kwargs: Annotated[dict[str, Any], BeforeValidator(_without_null_keys)] = {}
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None


class FullChatOptions(ChatOptions):
    reasoning_effort: ReasoningEffort | None = None
    tools: Any = Field(None, description="A list of functions.")
    tool_choice: Any = Field(None, description='"none", "auto", "required", or an object that names functions.')
    parallel_tool_calls: Any = Field(None, description="If false, an answer has one call at most.")


class _Defaults(Options):
    instruction: str | None = None
    dimensions: int | None = Field(None, ge=1, strict=True)
    chat_template_kwargs: dict[str, Any] = {}
    tools: Any = None
    tool_choice: Any = None
    parallel_tool_calls: bool = True


Chosen = TypeVar("Chosen", bound=Options)
Names = Mapping[str, str]  # for each option that the row or a retry gives, its name there


OPTIONS = frozenset([*CompletionOptions.model_fields, *ChatOptions.model_fields, sampling_params.FIELD])
# Options of a chat that count only under exactly these names. Version 1.0 carried a column such as "Tools".
EXACT_OPTIONS = frozenset(FullChatOptions.model_fields) - OPTIONS
_READ = OPTIONS | EXACT_OPTIONS | REFUSED.keys()


def parse_completion(prompts: tuple[Prompt, ...], fields: Fields, job: JobOptions, shape: Shape) -> CompletionRequest:
    return CompletionRequest(prompts, *_completion_options(_layers(fields, job), shape), job.text_column or "prompt")


def parse_chat(name: str, fields: Fields, job: JobOptions, shape: Shape) -> ChatRequest:
    """`name` is the field that holds the messages."""
    messages, prefix_mark = parse_messages(name, fields.get(name))
    return chat_of(messages, job.text_column or name, fields, job, shape, prefix_mark)


def chat_of(
    messages: tuple[Fields, ...],
    name: str,
    fields: Fields,
    job: JobOptions,
    shape: Shape,
    prefix_mark: str | None = None,
) -> ChatRequest:
    """`prefix_mark` is the key by which the last message asks to be continued."""
    return replace(_chat_options(_layers(fields, job), shape, prefix_mark), messages=messages, input_field=name)


def _layers(fields: Fields, job: JobOptions) -> bytes:
    """The job's, the row's and a retry's options. As JSON they key a cache, since most rows share them."""
    return dump_json((job.defaults, {name: fields[name] for name in fields if name in _READ}, job.overrides))


@lru_cache(maxsize=8)
def _completion_options(layers: bytes, shape: Shape) -> tuple[Sampling, bool]:
    options, names = _merged(CompletionOptions, _COMPLETION_DEFAULTS[shape], *DECODER.decode(layers.decode()))
    if options.echo and _json_schema(options, names):
        raise _not_with_schema("echo", names)
    return _sampling(options, names, options.logprobs, shape), options.echo


@lru_cache(maxsize=8)
def _chat_options(layers: bytes, shape: Shape, prefix_mark: str | None) -> ChatRequest:
    """All of a request but its messages."""
    defaults, fields, overrides = DECODER.decode(layers.decode())
    options, names = _merged(FullChatOptions, _CHAT_DEFAULTS[shape], defaults, fields, overrides)
    if options.top_logprobs and not options.logprobs:
        raise RowError(ErrorCode.INVALID_VALUE, f'"{names["top_logprobs"]}" needs "logprobs": true beside it')
    of_job, of_retry = (layer.get("chat_template_kwargs", {}) for layer in (defaults, overrides))
    arguments = {"enable_thinking": False} | of_job | options.chat_template_kwargs
    effort_field = None
    if options.reasoning_effort and "enable_thinking" not in of_retry:
        effort_field = names["reasoning_effort"]
        arguments |= _effort_arguments(options, effort_field, fields)
    arguments |= of_retry
    if "chat_template" in arguments:
        raise unsupported_field(f"{names.get('chat_template_kwargs', 'chat_template_kwargs')}.chat_template")
    arguments |= without_nulls({name: getattr(options, name) for name in TURN_OPTIONS})
    if prefix_mark or arguments.get("continue_final_message"):
        continuing = {"continue_final_message": True, "add_generation_prompt": False}
        for name, needed in continuing.items():
            if bool(arguments.setdefault(name, needed)) != needed:
                asking = prefix_mark or names.get("continue_final_message", "continue_final_message")
                message = f'"{names.get(name, name)}" is {quote_value(not needed)}, which contradicts "{asking}"'
                raise RowError(ErrorCode.INVALID_VALUE, f"{message}; remove one of them")
    sampling = _sampling(options, names, options.top_logprobs if options.logprobs else None, shape)
    tool_use = parse_tool_use(options.tools, options.tool_choice, options.parallel_tool_calls, shape)
    if tool_use and (options.ignore_eos or "tools" in arguments):
        other = names.get("ignore_eos", "ignore_eos") if options.ignore_eos else "chat_template_kwargs.tools"
        raise _not_together(other, names.get("tools", "tools"))
    return ChatRequest((), sampling, arguments, effort_field=effort_field, tool_use=tool_use)


def _effort_arguments(options: FullChatOptions, name: str, fields: Fields) -> Fields:
    thinks = options.reasoning_effort != "none"
    if fields.get("chat_template_kwargs") and options.chat_template_kwargs.get("enable_thinking", thinks) != thinks:
        message = f'"{name}" contradicts "chat_template_kwargs.enable_thinking"; remove one of them'
        raise RowError(ErrorCode.INVALID_VALUE, message)
    return {"enable_thinking": thinks, "reasoning_effort": options.reasoning_effort}


def _merged(
    model: type[Chosen], of_shape: Fields, defaults: Fields, fields: Fields, overrides: Fields
) -> tuple[Chosen, Names]:
    """In rising rank: the shape's defaults, the job's, the row's `sampling_params`, its own fields, and a retry's."""
    nested, nested_names = sampling_params.nested_options(fields, model.model_fields | REFUSED)
    own = without_nulls(fields)
    retried = {name: value for name, value in overrides.items() if name != "chat_template_kwargs"}
    names = nested_names | {name: name for name in own | retried}
    chosen: Fields = {}
    for layer in (of_shape, defaults, nested, own, retried):
        if "max_tokens" in layer:
            chosen.pop("max_completion_tokens", None)
        chosen |= layer
    for name in sorted(chosen.keys() & REFUSED.keys() - model.model_fields.keys()):
        if chosen[name] not in REFUSED[name]:
            raise unsupported_field(names.get(name, name), _ADVICE.get(name, "remove it"))
    if chosen.get("logprobs") is False:
        del chosen["logprobs"]
    return validated(model, chosen, names), names


def _sampling(options: Options, names: Names, logprobs: int | None, shape: Shape) -> Sampling:
    limit_name = "max_tokens" if options.max_completion_tokens is None else "max_completion_tokens"
    schema = _json_schema(options, names)
    if schema and options.ignore_eos:
        raise _not_with_schema("ignore_eos", names)
    return Sampling(
        max_tokens=getattr(options, limit_name),
        max_tokens_is_default=limit_name == "max_tokens" and limit_name not in names,
        max_tokens_field=names.get(limit_name, limit_name),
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
        needs_whole_json=bool(schema) and shape == "plain",  # a plain row's JSON comes back parsed
    )


def _json_schema(options: Options, names: Names) -> str | None:
    wanted = options.response_format
    if wanted is None or wanted.type == "text":
        return None
    if wanted.type == "json_object":
        return json.dumps({"type": "object", "additionalProperties": True})
    if wanted.json_schema is None:
        name = names.get("response_format", "response_format")
        raise RowError(ErrorCode.INVALID_VALUE, f'"{name}.json_schema" is missing')
    return json.dumps(wanted.json_schema.definition)


def _not_with_schema(name: str, names: Names) -> RowError:
    return _not_together(*(names.get(each, each) for each in (name, "response_format")))


def _not_together(one: str, other: str) -> RowError:
    message = f'"{one}" is not supported together with "{other}"; remove one of them'
    return RowError(ErrorCode.UNSUPPORTED_FIELD, message)


def check_defaults(defaults: Mapping[str, Any]) -> None:
    """Refuses a job's bad default once, instead of on every row."""
    if unknown := defaults.keys() - _Defaults.model_fields.keys():
        raise UsageError(f"there is no option {min(unknown)!r}; there are {', '.join(sorted(_Defaults.model_fields))}")
    if nulls := [name for name, value in defaults.items() if value is None]:
        raise UsageError(f'the option "{nulls[0]}" is null; leave it out')
    try:
        _json_schema(validated(_Defaults, defaults), {})
        if "tools" in defaults:
            parse_tool_use(defaults["tools"], defaults.get("tool_choice"), None, "plain")
    except RowError as error:
        raise UsageError(f"the default {error.message}") from None
