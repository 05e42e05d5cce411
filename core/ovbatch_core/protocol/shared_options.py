"""Completions and chats whose options are checked once for all the rows that have the same ones."""

from functools import lru_cache

from ovbatch_core.domain.jobs import JobOptions
from ovbatch_core.domain.requests import ChatRequest, CompletionRequest, Prompt
from ovbatch_core.domain.rows import Fields
from ovbatch_core.json_codec import DECODER, dump_json
from ovbatch_core.protocol import messages, sampling, sampling_params

OPTIONS = frozenset(
    [*sampling.CompletionOptions.model_fields, *sampling.ChatOptions.model_fields, sampling_params.FIELD]
)
_READ = OPTIONS | sampling.REFUSED.keys()


def complete(prompts: tuple[Prompt, ...], fields: Fields, job: JobOptions, defaults: Fields) -> CompletionRequest:
    alike = _complete(_key(fields, job, defaults))
    return CompletionRequest(prompts, alike.sampling, alike.echo, job.text_column or "prompt")


def chat(name: str, fields: Fields, job: JobOptions, defaults: Fields) -> ChatRequest:
    conversation, prefix_mark = messages.parse(name, fields.get(name))
    alike = _chat(_key(fields, job, defaults), prefix_mark)
    return ChatRequest(conversation, alike.sampling, alike.template_arguments, job.text_column or name)


def _key(fields: Fields, job: JobOptions, defaults: Fields) -> bytes:
    return dump_json(({name: fields[name] for name in fields if name in _READ}, job.defaults, job.overrides, defaults))


@lru_cache(maxsize=8)
def _complete(key: bytes) -> CompletionRequest:
    return sampling.complete(*_arguments(key))


@lru_cache(maxsize=8)
def _chat(key: bytes, prefix_mark: str | None) -> ChatRequest:
    return sampling.chat(*_arguments(key), prefix_mark)


def _arguments(key: bytes) -> tuple[Fields, JobOptions, Fields]:
    fields, of_job, overrides, of_shape = DECODER.decode(key.decode())
    return fields, JobOptions(defaults=of_job, overrides=overrides), of_shape
