"""Which of a row's choices or a question's labels a gold value names."""

import string
from collections.abc import Mapping, Sequence
from typing import Any

from ovbatch_core.constants import GoldForm
from ovbatch_core.domain.questions import Question
from ovbatch_core.json_codec import as_text

Readings = dict[str, int]
"""The index that a gold stands for in each form that fits it. The first one counts."""

_BOOLEANS = {**dict.fromkeys(("yes", "true", "1"), True), **dict.fromkeys(("no", "false", "0"), False)}


def is_blank(gold: Any) -> bool:
    return gold in (None, []) or (isinstance(gold, str) and not gold.strip())


def cell_text(value: Any) -> str:
    """A table with an empty cell holds its other whole numbers as floats."""
    return as_text(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def read_choice(gold: Any, texts: Sequence[str], own_labels: Sequence[str], form: GoldForm | None) -> Readings:
    found = _readings(gold, texts)
    if own_labels:
        # Where choices are labelled from 1, a number is not also an index from 0.
        replaced = "index" if any(label.isdigit() for label in own_labels) else "letter"
        found |= {replaced: None if form is None else found[replaced], "label": _find(gold, own_labels)}
    usual = ("label", "text", "letter", "index") if isinstance(gold, str) else ("label", "index", "text")
    return _in_order(found, ("label", "letter") if form == "letter" else (form,) if form else usual)


def read_label(gold: Any, question: Question, form: GoldForm | None) -> Readings:
    texts = [label.text for label in question.labels]
    found = _readings(gold, texts)
    if form:
        return _in_order(found, (form,))
    if found["text"] is not None:
        return _in_order(found, ("text",))
    meanings, meant = [_BOOLEANS.get(text.lower()) for text in texts], _BOOLEANS.get(cell_text(gold).lower())
    found["boolean"] = meanings.index(meant) if meant is not None and meant in meanings else None
    has_index = question.type != "predicate" and not any(text.isdigit() for text in texts)
    return _in_order(found, ("boolean", "index") if has_index else ("boolean",))


def read_gold_field(gold: Any, texts: Sequence[str]) -> Readings:
    """With no grading flag, `gold` is the right choice's exact text or its index. Anything else is only a column."""
    if isinstance(gold, str) and gold.strip() in texts:
        return {"text": texts.index(gold.strip())}
    return _in_order({"index": _position(gold, len(texts), 0)}, ("index",))


def _readings(gold: Any, texts: Sequence[str]) -> dict[str, int | None]:
    return {
        "text": _find(gold, texts),
        "letter": _find(cell_text(gold).strip("()."), list(string.ascii_uppercase[: len(texts)])),
        "index": _position(gold, len(texts), 0),
        "index-from-1": _position(gold, len(texts), 1),
    }


def _find(gold: Any, texts: Sequence[str]) -> int | None:
    """Letter case is ignored, unless it tells two texts apart."""
    for wanted in (as_text(gold).strip(), cell_text(gold)):
        if wanted in texts:
            return texts.index(wanted)
    alike = [index for index, text in enumerate(texts) if text.strip().casefold() == wanted.casefold()]
    return alike[0] if len(alike) == 1 else None


def _position(gold: Any, count: int, first: int) -> int | None:
    return {str(first + index): index for index in range(count)}.get(str(gold).removesuffix(".0"))


def _in_order(found: Mapping[str, int | None], forms: Sequence[str]) -> Readings:
    return {form: index for form in forms if (index := found.get(form)) is not None}
