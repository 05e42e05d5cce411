"""A chat model's reasoning between <think> and </think>: where it may stand, and how it is told from the answer."""

from dataclasses import replace

from ovbatch_core.domain.requests import ChatRequest
from ovbatch_worker.engines.base import LanguageTask, Preamble
from ovbatch_worker.inference.planner import Plan
from ovbatch_worker.models.tokenizer import Tokenizer


def split_reasoning(prompt: str, text: str) -> tuple[str | None, str]:
    """A reasoning model's thoughts and its answer."""
    if not (text.lstrip().startswith("<think>") or _opens_reasoning(prompt)):
        return None, text
    thoughts, _, answer = text.lstrip().removeprefix("<think>").partition("</think>")
    return thoughts.strip(), answer.lstrip()


def drops_leading_space(chat: ChatRequest, tokenizer: Tokenizer) -> bool:
    """SentencePiece begins a text with a space that is no part of it. A message that is continued has begun."""
    return tokenizer.adds_leading_space and not chat.template_arguments.get("continue_final_message")


def with_preamble(plan: Plan, tokenizer: Tokenizer) -> Plan:
    """The plan, with what a chat model may write before an answer that has a schema."""
    chat = plan.request
    if not isinstance(chat, ChatRequest) or chat.sampling.json_schema is None:
        return plan
    (part,) = plan.parts
    preamble: Preamble = "space" if drops_leading_space(chat, tokenizer) else "nothing"
    if _opens_reasoning(str(part.source)):
        preamble = "open_reasoning"
    elif chat.template_arguments.get("enable_thinking"):
        preamble = "optional_reasoning"
    tasks = tuple(replace(task, preamble=preamble) for task in part.tasks if isinstance(task, LanguageTask))
    return replace(plan, parts=(replace(part, tasks=tasks),))


def _opens_reasoning(prompt: str) -> bool:
    """Some templates write the opening tag themselves."""
    return prompt.rstrip().endswith("<think>")
