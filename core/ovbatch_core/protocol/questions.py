"""Reads questions: in the shape of OpenAI's Decisions API, or in the shorter ones of the flags."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from ovbatch_core.domain.questions import YES_OR_NO, Label, Question
from ovbatch_core.errors import ErrorCode, RowError, UsageError
from ovbatch_core.json_codec import as_text
from ovbatch_core.protocol.fields import (
    invalid_value,
    parse_text,
    quote_value,
    required,
    suggest_field,
    unsupported_field,
)

# OpenAI's limits.
MAX_QUESTIONS = 400
MAX_LABELS = 255

# For each type of question, the key of its list of labels and the key of a label's text.
_LABEL_KEYS = {"choice": ("choices", "value"), "score": ("levels", "label"), "predicate": None}


def job_questions(question: str | None, labels: Any, questions: Any) -> tuple[Question, ...]:
    """From the arguments of these names. A question with no labels is answered with yes or no."""
    if questions is not None and (question is not None or labels is not None):
        raise UsageError("--questions holds all that is asked, so it does not go with --question or --labels")
    if labels is not None and question is None:
        raise UsageError('--labels needs a --question, such as "What is the topic of this text?"')
    try:
        if question is not None:
            listed = YES_OR_NO if labels is None else _parse_labels("labels", labels, "value")
            return (Question("predicate" if labels is None else "choice", parse_text("question", question), listed),)
        return () if questions is None else _with_names(parse_questions(questions))
    except RowError as error:
        raise UsageError(error.message) from None


def parse_questions(value: Any) -> tuple[Question, ...]:
    if not isinstance(required("questions", value), list) or len(value) > MAX_QUESTIONS:
        raise invalid_value("questions", value, f"a list of 1 to {MAX_QUESTIONS} questions")
    return tuple(_parse_question(f"questions[{index}]", entry) for index, entry in enumerate(value))


def parse_parts(name: str, value: Any) -> str:
    """A text, or OpenAI's list of its parts."""
    if not isinstance(value, list):
        return parse_text(name, value)
    return parse_text(name, "\n".join(_parse_part(f"{name}[{index}]", part) for index, part in enumerate(value)))


def _parse_part(name: str, part: Any) -> str:
    match part:
        case {"type": "input_text" | "output_text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "input_json", "data": value}:
            return as_text(value)
    raise RowError(ErrorCode.UNSUPPORTED_FIELD, f'"{name}" is {quote_value(part)}; only text and JSON are supported')


def _parse_question(name: str, entry: Any) -> Question:
    if not isinstance(entry, dict):
        raise invalid_value(name, entry, 'an object with "instructions"')
    kind = entry.get("type") or ("choice" if "choices" in entry else "score" if "levels" in entry else "predicate")
    if not isinstance(kind, str) or kind not in _LABEL_KEYS:
        raise invalid_value(f"{name}.type", kind, f"one of {', '.join(_LABEL_KEYS)}")
    keys = _LABEL_KEYS[kind]
    _refuse_other_keys(name, entry, ["type", "name", "instructions", *(keys or ())[:1]])
    return Question(
        kind,  # type: ignore[arg-type]
        parse_parts(f"{name}.instructions", entry.get("instructions")),
        _parse_labels(f"{name}.{keys[0]}", entry.get(keys[0]), keys[1]) if keys else YES_OR_NO,
        None if entry.get("name") is None else parse_text(f"{name}.name", entry["name"]),
    )


def _parse_labels(name: str, value: Any, text_key: str) -> tuple[Label, ...]:
    """A list, or a mapping from each label to its description."""
    if isinstance(value, Mapping):
        value = [{text_key: text, "description": description} for text, description in value.items()]
    if not isinstance(value, list | tuple) or not 2 <= len(value) <= MAX_LABELS:
        raise invalid_value(name, value, f"a list of 2 to {MAX_LABELS} labels")
    labels = tuple(_parse_label(f"{name}[{index}]", entry, text_key) for index, entry in enumerate(value))
    ((text, count),) = Counter(label.text.strip() for label in labels).most_common(1)
    if count > 1:
        raise RowError(ErrorCode.INVALID_VALUE, f'"{name}" has {quote_value(text)} {count} times; make each one unique')
    return labels


def _parse_label(name: str, entry: Any, text_key: str) -> Label:
    given = entry if isinstance(entry, dict) else {text_key: entry}
    _refuse_other_keys(name, given, [text_key, "description"])
    text, description = given.get(text_key), given.get("description")
    if not isinstance(text, str | int | float) or not as_text(text).strip():
        raise invalid_value(name, entry, f'a text, or an object with "{text_key}" and "description"')
    return Label(as_text(text), parse_text(f"{name}.description", description) if description else None)


def _refuse_other_keys(name: str, entry: Mapping[str, Any], known: Sequence[str]) -> None:
    for key, value in entry.items():
        if key not in known and value is not None:
            raise unsupported_field(f"{name}.{key}", f"{suggest_field(key, known)} (there are {', '.join(known)})")


def column_names(question: Question) -> dict[str, str]:
    """The name of each result column that a question gets."""
    parts = ["confidence", "probabilities", *(["score"] if question.type == "score" else [])]
    return {"label": question.name or "label"} | {
        part: f"{question.name}_{part}" if question.name else part for part in parts
    }


def _with_names(questions: tuple[Question, ...]) -> tuple[Question, ...]:
    """In a job, each question's name must give it columns of its own."""
    taken = {"row", "custom_id", "truncated", "prompt_tokens", "completion_tokens", "error_code", "error_message"}
    for index, question in enumerate(questions):
        names = {name.lower() for name in column_names(question).values()}
        if names & taken:
            message = f'"questions[{index}]" would get the column {quote_value(min(names & taken))}, which is taken'
            raise RowError(ErrorCode.INVALID_VALUE, f'{message}; give it another "name"')
        taken |= names
    return questions
