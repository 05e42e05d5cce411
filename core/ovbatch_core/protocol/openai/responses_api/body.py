"""A result as a response object."""

from collections.abc import Sequence

from ovbatch_core.domain.results import Generation, Position
from ovbatch_core.domain.rows import Fields
from ovbatch_core.protocol.fields import without_nulls
from ovbatch_core.protocol.messages import listed
from ovbatch_core.protocol.openai.responses import Reply, chat_logprobs, chat_tool_calls, input_output_usage

# What a response repeats of its request, with the values for a request that leaves them out.
_REPEATED: Fields = {
    **dict.fromkeys(("instructions", "max_output_tokens", "metadata", "reasoning", "temperature", "top_p")),
    "parallel_tool_calls": True,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
}


def response_body(reply: Reply) -> Fields:
    (generation,) = reply.result.generations
    is_cut = generation.finish_reason == "length"
    return unfinished_body(reply) | {
        "status": "incomplete" if is_cut else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
        "output": _output(reply, generation),
        **input_output_usage(reply.result, generation.reasoning_tokens),
    }


def unfinished_body(reply: Reply) -> Fields:
    asked = without_nulls(reply.request_body)
    choice = asked.get("tool_choice")
    return {
        "id": f"resp_{reply.request_id}",
        "object": "response",
        "created_at": int(reply.created),
        "model": reply.model,
        "status": "in_progress",
        "store": False,
        "output": [],
        **dict.fromkeys(("error", "incomplete_details", "usage")),
        **{name: asked.get(name, default) for name, default in _REPEATED.items()},
        "tools": [{"type": "function"} | _flat(tool) for tool in listed(asked.get("tools")) or ()],
        **({"tool_choice": {"type": "function"} | _flat(choice)} if isinstance(choice, dict) else {}),
    }


def _flat(tool: Fields) -> Fields:
    """A request may also spell it as a chat does."""
    return tool["function"] if isinstance(tool.get("function"), dict) else without_nulls(tool)


def _output(reply: Reply, generation: Generation) -> list[Fields]:
    status = "incomplete" if generation.finish_reason == "length" else "completed"
    items = []
    if generation.reasoning:
        items.append(reasoning_item(reply, "completed", [reasoning_part(generation.reasoning)]))
    if generation.text or not generation.tool_calls:
        positions = (generation.positions or ())[generation.reasoning_tokens :]
        items.append(message_item(reply, status, [text_part(generation.text, positions)]))
    for call in chat_tool_calls(generation, reply.request_id):
        ids = {"id": call["id"].replace("call_", "fc_"), "call_id": call["id"]}
        items.append({**ids, "type": "function_call", "status": "completed", **call["function"]})
    return items


def reasoning_item(reply: Reply, status: str, parts: list[Fields]) -> Fields:
    return {"id": f"rs_{reply.request_id}", "type": "reasoning", "status": status, "summary": [], "content": parts}


def message_item(reply: Reply, status: str, parts: list[Fields]) -> Fields:
    return {"id": f"msg_{reply.request_id}", "type": "message", "status": status, "role": "assistant", "content": parts}


def reasoning_part(text: str) -> Fields:
    return {"type": "reasoning_text", "text": text}


def text_part(text: str, positions: Sequence[Position] = ()) -> Fields:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": chat_logprobs(positions)["content"]}
