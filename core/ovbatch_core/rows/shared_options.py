"""Completions and chats whose options are checked once for all the rows that have the same ones."""

from functools import lru_cache

from ovbatch_core.jobs import JobOptions
from ovbatch_core.json_text import DECODER, dump_json
from ovbatch_core.requests import Chat, Complete, Prompt
from ovbatch_core.rows import Fields, generation, messages, sampling_params

OPTIONS = frozenset(
    [*generation.CompletionOptions.model_fields, *generation.ChatOptions.model_fields, sampling_params.FIELD]
)
_READ = OPTIONS | generation.REFUSED.keys()


def complete(prompts: tuple[Prompt, ...], fields: Fields, job: JobOptions, defaults: Fields) -> Complete:
    alike = _complete(_key(fields, job, defaults))
    return Complete(prompts, alike.sampling, alike.echo, job.text_column or "prompt")


def chat(name: str, fields: Fields, job: JobOptions, defaults: Fields) -> Chat:
    conversation, prefix_mark = messages.parse(name, fields.get(name))
    alike = _chat(_key(fields, job, defaults), prefix_mark)
    return Chat(conversation, alike.sampling, alike.template_arguments, job.text_column or name)


def _key(fields: Fields, job: JobOptions, defaults: Fields) -> bytes:
    return dump_json(({name: fields[name] for name in fields if name in _READ}, job.defaults, job.overrides, defaults))


@lru_cache(maxsize=8)
def _complete(key: bytes) -> Complete:
    return generation.complete(*_arguments(key))


@lru_cache(maxsize=8)
def _chat(key: bytes, prefix_mark: str | None) -> Chat:
    return generation.chat(*_arguments(key), prefix_mark)


def _arguments(key: bytes) -> tuple[Fields, JobOptions, Fields]:
    fields, of_job, overrides, of_shape = DECODER.decode(key.decode())
    return fields, JobOptions(defaults=of_job, overrides=overrides), of_shape
