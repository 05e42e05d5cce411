"""Completions and chats whose options are checked once for all the rows that have the same ones."""

from functools import lru_cache

from ovbatch_core.jobs import JobOptions
from ovbatch_core.json_text import DECODER, dump_json
from ovbatch_core.requests import Chat, Complete, Prompt
from ovbatch_core.rows import Fields, generation, values

OPTIONS = frozenset(generation.CompletionOptions.model_fields | generation.ChatOptions.model_fields)
_READ = OPTIONS | generation.REFUSED.keys()


def complete(prompts: tuple[Prompt, ...], fields: Fields, job: JobOptions, defaults: Fields) -> Complete:
    alike = _complete(_key(fields, job, defaults))
    return Complete(prompts, alike.sampling, alike.echo)


def chat(fields: Fields, job: JobOptions, defaults: Fields) -> Chat:
    messages, alike = values.messages(fields.get("messages")), _chat(_key(fields, job, defaults))
    return Chat(messages, alike.sampling, alike.template_arguments)


def _key(fields: Fields, job: JobOptions, defaults: Fields) -> bytes:
    return dump_json(({name: fields[name] for name in fields if name in _READ}, job.defaults, job.overrides, defaults))


@lru_cache(maxsize=8)
def _complete(key: bytes) -> Complete:
    return generation.complete((), *_arguments(key))


@lru_cache(maxsize=8)
def _chat(key: bytes) -> Chat:
    fields, job, defaults = _arguments(key)
    return generation.chat(fields | {"messages": [{"role": "user", "content": ""}]}, job, defaults)


def _arguments(key: bytes) -> tuple[Fields, JobOptions, Fields]:
    fields, of_job, overrides, of_shape = DECODER.decode(key.decode())
    return fields, JobOptions(defaults=of_job, overrides=overrides), of_shape
