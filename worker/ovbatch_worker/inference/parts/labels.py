"""Plans a labelling: it writes the prompt for each question, and scores the labels as its continuations.

The text comes first, so that all questions about it share its tokens. The reply is begun for the model, up to the
place where a label stands. docs/labels.md shows what each choice of wording is worth.
"""

import re
from collections.abc import Iterator
from functools import lru_cache

from ovbatch_core.constants import Side
from ovbatch_core.domain.questions import Question
from ovbatch_core.domain.requests import DecisionRequest, Tokens
from ovbatch_core.errors import ErrorCode, RowError
from ovbatch_worker.engines.base import LanguageTask
from ovbatch_worker.inference.plan import Part
from ovbatch_worker.inference.reasoning import opens_reasoning
from ovbatch_worker.models.tokenizer import Tokenizer

_WHAT_IS = re.compile(r"(?:what|which|who)(?:'s| (is|are|was|were)) (the [^.?!\n]+)\?", re.IGNORECASE)


class LabelPlanner:
    def __init__(self, tokenizer: Tokenizer, max_length: int, truncate: Side | None) -> None:
        self._tokenizer = tokenizer
        self._max_length = max_length
        self._truncate = truncate
        self._labels = lru_cache(maxsize=1024)(self._encode_labels)

    def parts(self, request: DecisionRequest) -> Iterator[Part]:
        text = request.text
        while (excess := self._excess(prompts := self._prompts(text, request), request)) > 0:
            text = self._shortened(text, excess, request.input_field)
        for question, (prompt, context) in zip(request.questions, prompts, strict=True):
            for label in self._labels(question):
                tokens = context + label
                yield Part(prompt, tokens, (LanguageTask(tokens, score_from=len(context)),), text != request.text)

    def _prompts(self, text: str, request: DecisionRequest) -> list[tuple[str, Tokens]]:
        tokenizer, is_bare = self._tokenizer, not self._tokenizer.has_chat_template
        prompts = (label_prompt(text, question, request.system, tokenizer) for question in request.questions)
        return [
            (each, tokenizer.excerpt(each, 2 * self._max_length, special_tokens=is_bare).tokens) for each in prompts
        ]

    def _excess(self, prompts: list[tuple[str, Tokens]], request: DecisionRequest) -> int:
        labels = (max(map(len, self._labels(question))) for question in request.questions)
        return max(len(tokens) + label for (_, tokens), label in zip(prompts, labels, strict=True)) - self._max_length

    def _shortened(self, text: str, excess: int, name: str) -> str:
        """Only the text is cut: without the question or the template around it, the scores would mean nothing."""
        problem = f'"{name}" with the question is longer than the {self._max_length:,} tokens that the model takes'
        if not self._truncate or not text:
            remedy = "shorten the text, or in a job pass --truncate" if text else "shorten the question and its labels"
            raise RowError(ErrorCode.CONTEXT_LENGTH_EXCEEDED, f"{problem}; {remedy}")
        whole = self._tokenizer.excerpt(text, self._max_length, self._truncate, special_tokens=False)
        # Past the model's length the excess may be a guess, so it is measured again.
        count = self._max_length - 1 if len(whole.tokens) >= self._max_length else max(len(whole.tokens) - excess, 0)
        # SentencePiece puts a space of its own first, and cutting only that would leave the text as it was.
        cuts = (whole.cut_to(fewer, self._truncate) for fewer in range(count, -1, -1))
        texts = (b"".join(map(self._tokenizer.token_bytes, cut)).decode(errors="ignore").strip() for cut in cuts)
        return next(shorter for shorter in texts if shorter != text)

    def _encode_labels(self, question: Question) -> list[Tokens]:
        """As they are tokenised after the start of the reply."""
        start = reply_start(question)
        skipped = len(self._tokenizer.encode(start, special_tokens=False))
        texts = (f"{start} {label.text.strip()}" for label in question.labels)
        return [tuple(self._tokenizer.encode(text, special_tokens=False)[skipped:]) for text in texts]


def label_prompt(text: str, question: Question, system: str | None, tokenizer: Tokenizer) -> str:
    message = f'"{text}"\n\n{_label_list(question)}{_asked(question)}'
    if not tokenizer.has_chat_template:
        return "\n\n".join(filter(None, [system, f"{message}\n{reply_start(question)}"]))
    turns = [("system", system), ("user", message)]
    messages = [{"role": role, "content": content} for role, content in turns if content]
    prompt = tokenizer.render_chat(messages, enable_thinking=False)
    return prompt + "\n</think>\n\n" * opens_reasoning(prompt) + reply_start(question)


def reply_start(question: Question) -> str:
    """The reply to "What is the topic?" begins with "The topic is", where the model expects a label."""
    if question.type != "predicate" and (found := _WHAT_IS.fullmatch(question.instructions.strip())):
        return f"T{found[2][1:]} {found[1] or 'is'}"
    return "In one word:" if all(label.text.isalpha() for label in question.labels) else "Answer:"


def _asked(question: Question) -> str:
    """OpenAI's predicates may be statements."""
    is_statement = question.type == "predicate" and "?" not in question.instructions
    return f"Is this true? {question.instructions}" if is_statement else question.instructions


def _label_list(question: Question) -> str:
    """A small model favours a label for its place in a list, so there is one only where it says something."""
    lines = [label.text + (f": {label.description}" if label.description else "") for label in question.labels]
    if any(label.description for label in question.labels):
        return "\n".join(lines) + "\n\n"
    return f"The scale is: {', '.join(lines)}.\n\n" if question.type == "score" else ""
