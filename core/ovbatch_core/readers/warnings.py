"""What a row says that the model will not get, where only the row's values show it. Each is worth a warning."""

from collections.abc import Iterator
from typing import Any

from ovbatch_core.domain.rows import Fields
from ovbatch_core.protocol import messages, sampling, sampling_params, shapes
from ovbatch_core.protocol.fields import quote_value
from ovbatch_core.protocol.shared_options import OPTIONS

_CHAT_ONLY = sampling.ChatOptions.model_fields.keys() - sampling.CompletionOptions.model_fields.keys()
_PROMPT_ONLY = sampling.CompletionOptions.model_fields.keys() - sampling.ChatOptions.model_fields.keys()
_OF_OTHER_KIND = {"prompt": sorted(_CHAT_ONLY), "messages": sorted(_PROMPT_ONLY)}
_OF_A_BODY = OPTIONS | {"dimensions", "tools"}


def row_doubts(fields: Fields) -> Iterator[str]:
    shape = shapes.shape_of(fields)
    kind = shapes.kind_of(shape, fields)
    if shape == "openai":
        for name in sorted(fields.keys() & _OF_A_BODY):
            yield f'"{name}" is only carried through; an option belongs inside "body"'
        if kind == "messages" and isinstance(body := fields.get("body"), dict):
            yield from _of_chat(body, body.get("messages"))
    elif kind and kind != "text" and fields.get("text"):
        yield f'"{kind}" is the input and "text" is only carried through; to use it, pass --text-column text'
    if shape == "plain" and kind in _OF_OTHER_KIND:
        for name in filter(fields.get, _OF_OTHER_KIND[kind]):
            yield f'"{name}" is only carried through, since it is no option of a row with "{kind}"'
        nested = sampling_params.nested(fields)
        yield from _of_nested(fields, nested)
        if kind == "messages":
            yield from _of_chat((nested or {}) | fields, fields.get("messages", fields.get(messages.SHAREGPT)))


def _of_nested(fields: Fields, nested: Fields | None) -> Iterator[str]:
    if nested is None and fields.get(sampling_params.FIELD):
        yield f'"{sampling_params.FIELD}" is only carried through where it is no object'
    for name, value in (nested or {}).items():
        if (rival := sampling_params.outranked(fields, name)) and fields[rival] != value:
            nested_name = f"{sampling_params.FIELD}.{name}"
            yield f"{quote_value(rival)} and {quote_value(nested_name)} differ, and the first counts"


def _of_chat(options: Fields, conversation: Any) -> Iterator[str]:
    conversation = messages.listed(conversation)
    if not conversation or not isinstance(conversation, list):
        return
    for message in conversation:
        for key in messages.unread_keys(message) if isinstance(message, dict) else ():
            yield f"a message has {quote_value(key)}, which the model does not get"
    last, arguments = conversation[-1], options.get("chat_template_kwargs")
    if messages.role_of(last) == "assistant" and not messages.is_prefix(last):
        places = (options, arguments if isinstance(arguments, dict) else {})
        if all(place.get(name) is None for place in places for name in sampling.TURN_OPTIONS):
            yield (
                "a chat ends with the assistant's message, so the model answers in a further one; "
                'to have that message continued, add "continue_final_message": true'
            )
