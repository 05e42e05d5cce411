"""The options of a completion or a chat, which both shapes of row spell the same way."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from ovbatch_core.domain.jobs import JobOptions
from ovbatch_core.domain.requests import ChatRequest, CompletionRequest, Sampling
from ovbatch_core.domain.rows import Fields
from ovbatch_core.errors import ErrorCode, RowError, UsageError
from ovbatch_core.protocol import fields as values
from ovbatch_core.protocol import sampling_params

MAX_ALTERNATIVES = 20
MAX_CHOICES = 128
TURN_OPTIONS = ("continue_final_message", "add_generation_prompt")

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


def _without_nulls(value: Any) -> Any:
    """In Parquet, each row's object has the keys of all the others."""
    return values.given(value) if isinstance(value, dict) else value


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
    logit_bias: Annotated[dict[int, Annotated[float, Field(ge=-100, le=100)]], BeforeValidator(_without_nulls)] = {}
    response_format: _ResponseFormat | None = None


class CompletionOptions(Options):
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_ALTERNATIVES)


class ChatOptions(Options):
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_ALTERNATIVES)
    chat_template_kwargs: Annotated[dict[str, Any], BeforeValidator(_without_nulls)] = {}
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None


class _Defaults(Options):
    dimensions: int | None = Field(None, ge=1, strict=True)
    chat_template_kwargs: dict[str, Any] = {}


Chosen = TypeVar("Chosen", bound=Options)
Names = Mapping[str, str]  # for each option that the row or a retry gives, its name there


def complete(fields: Fields, job: JobOptions, defaults: Fields) -> CompletionRequest:
    """The request, but for its prompts. `defaults` are those of the row's shape."""
    options, names = _chosen(CompletionOptions, fields, job, defaults)
    if options.echo and _json_schema(options, names):
        raise _not_with_schema("echo", names)
    return CompletionRequest((), _sampling(options, names, options.logprobs), options.echo)


def chat(fields: Fields, job: JobOptions, defaults: Fields, prefix_mark: str | None) -> ChatRequest:
    """The request, but for its messages. `prefix_mark` is the key by which the last of them asks to be continued."""
    options, names = _chosen(ChatOptions, fields, job, defaults)
    if options.top_logprobs and not options.logprobs:
        raise RowError(ErrorCode.INVALID_VALUE, f'"{names["top_logprobs"]}" needs "logprobs": true beside it')
    of_job, of_retry = (layer.get("chat_template_kwargs", {}) for layer in (job.defaults, job.overrides))
    arguments = {"enable_thinking": False} | of_job | options.chat_template_kwargs | of_retry
    if "chat_template" in arguments:
        raise values.unsupported(f"{names.get('chat_template_kwargs', 'chat_template_kwargs')}.chat_template")
    arguments |= values.given({name: getattr(options, name) for name in TURN_OPTIONS})
    if prefix_mark or arguments.get("continue_final_message"):
        continuing = {"continue_final_message": True, "add_generation_prompt": False}
        for name, needed in continuing.items():
            if bool(arguments.setdefault(name, needed)) != needed:
                asking = prefix_mark or names.get("continue_final_message", "continue_final_message")
                message = f'"{names.get(name, name)}" is {values.quote_value(not needed)}, which contradicts "{asking}"'
                raise RowError(ErrorCode.INVALID_VALUE, f"{message}; remove one of them")
    return ChatRequest((), _sampling(options, names, options.top_logprobs if options.logprobs else None), arguments)


def _chosen(model: type[Chosen], fields: Fields, job: JobOptions, defaults: Fields) -> tuple[Chosen, Names]:
    """A retry outranks the row, the row its `sampling_params`, those the job, and the job the shape."""
    nested, nested_names = sampling_params.lifted(fields, model.model_fields | REFUSED)
    own = values.given(fields)
    retried = {name: value for name, value in job.overrides.items() if name != "chat_template_kwargs"}
    names = nested_names | {name: name for name in own | retried}
    chosen: Fields = {}
    for layer in (defaults, job.defaults, nested, own, retried):
        if "max_tokens" in layer:
            chosen.pop("max_completion_tokens", None)
        chosen |= layer
    for name in sorted(chosen.keys() & REFUSED.keys()):
        if chosen[name] not in REFUSED[name]:
            raise values.unsupported(names[name])
    if chosen.get("logprobs") is False:
        del chosen["logprobs"]
    return values.validated(model, chosen, names), names


def _sampling(options: Options, names: Names, logprobs: int | None) -> Sampling:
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
    one, other = (names.get(each, each) for each in (name, "response_format"))
    message = f'"{one}" is not supported together with "{other}"; remove one of them'
    return RowError(ErrorCode.UNSUPPORTED_FIELD, message)


def check_defaults(defaults: Mapping[str, Any]) -> None:
    """Refuses a job's bad default once, instead of on every row."""
    if unknown := defaults.keys() - _Defaults.model_fields.keys():
        raise UsageError(f"there is no option {min(unknown)!r}; there are {', '.join(sorted(_Defaults.model_fields))}")
    if nulls := [name for name, value in defaults.items() if value is None]:
        raise UsageError(f'the option "{nulls[0]}" is null; leave it out')
    try:
        _json_schema(values.validated(_Defaults, defaults), {})
    except RowError as error:
        raise UsageError(f"the default {error.message}") from None
