"""OpenAI's Decisions API: several questions about one input, each answered with probabilities."""

from typing import Any

from pydantic import BaseModel, Field

from ovbatch_core.domain.jobs import JobOptions
from ovbatch_core.domain.questions import Decision, decide
from ovbatch_core.domain.requests import DecisionRequest
from ovbatch_core.domain.rows import Fields
from ovbatch_core.protocol.fields import invalid_value, parse_text, required
from ovbatch_core.protocol.openai.responses import Reply, input_output_usage
from ovbatch_core.protocol.questions import parse_parts, parse_questions


class DecisionBody(BaseModel):
    """Answer questions about a text, each with the probabilities of its labels."""

    model: str | None = None
    input: str | list[Fields]
    questions: list[Fields] = Field(examples=[[{"type": "predicate", "instructions": "Is this a complaint?"}]])


def parse_decision(body: Fields, job: JobOptions) -> DecisionRequest:
    """System messages stay instructions. Any other conversation than one message of the user becomes a transcript."""
    given, questions = required("input", body.get("input")), parse_questions(body.get("questions"))
    if not isinstance(given, list):
        return DecisionRequest(parse_text("input", given), questions, input_field="input")
    items = [_parse_item(f"input[{index}]", item) for index, item in enumerate(given)]
    system = "\n\n".join(text for role, text in items if role == "system")
    turns = required("input", [(role, text) for role, text in items if role != "system"])
    is_one_message = [role for role, _ in turns] == ["user"]
    text = turns[0][1] if is_one_message else "\n".join(f"{role}: {text}" for role, text in turns)
    return DecisionRequest(text, questions, system or None, "input")


def _parse_item(name: str, item: Any) -> tuple[str, str]:
    match item:
        case {"role": "system" | "developer", "content": content}:
            return "system", parse_parts(f"{name}.content", content)
        case {"role": "assistant", "content": "" | []}:  # as before a tool call
            return "assistant", ""
        case {"role": "user" | "assistant" as role, "content": content}:
            return role, parse_parts(f"{name}.content", content)
        case {"type": "function_call", "name": str(tool), "arguments": str(arguments)} | {
            "type": "custom_tool_call",
            "name": str(tool),
            "input": str(arguments),
        }:
            return "assistant", f"{tool}({arguments})"
        case {"type": "function_call_output" | "custom_tool_call_output", "output": output}:
            return "tool", output if isinstance(output, str) else parse_parts(f"{name}.output", output)
    raise invalid_value(name, item, 'a message with "role" and "content", a tool call, or its output')


def decision_body(reply: Reply) -> Fields:
    asked = reply.request_body["questions"]
    answers = list(map(_answer, decide(parse_questions(asked), reply.result), asked))
    return {"model": reply.model, "answers": answers, **input_output_usage(reply.result)}


def _answer(decision: Decision, asked: Fields) -> Fields:
    question, probabilities = decision.question, decision.probabilities
    answer = {"type": question.type, "name": question.name}
    if question.type == "predicate":
        return answer | {"probability": probabilities[0]}
    if question.type == "score":
        entries: list[Fields] = [{"value": index, "label": label.text} for index, label in enumerate(question.labels)]
        chosen: Fields = {"score": decision.mean(range(len(entries)))}
    else:
        # A choice that was sent as true or false comes back as one.
        sent = (choice.get("value") if isinstance(choice, dict) else choice for choice in asked["choices"])
        pairs = zip(sent, question.labels, strict=True)
        entries = [{"value": value if isinstance(value, bool) else label.text} for value, label in pairs]
        chosen = {"choice": entries[decision.best]["value"]}
    listed = [entry | {"probability": p} for entry, p in zip(entries, probabilities, strict=True)]
    return answer | chosen | {"confidence": decision.confidence, "probabilities": listed}
