"""The parts that score a whole text, or continuations after a context."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from ovbatch_core.domain.requests import Prompt
from ovbatch_core.errors import ErrorCode, RowError
from ovbatch_worker.engines.base import LanguageTask
from ovbatch_worker.inference import limits
from ovbatch_worker.inference.parts.prompts import PromptEncoder, check_not_empty, wrong_model
from ovbatch_worker.inference.plan import Part
from ovbatch_worker.models.prepared import PreparedModel
from ovbatch_worker.models.tokenizer import Excerpt, Tokenizer


class ScoringPlanner:
    def __init__(self, model: PreparedModel, tokenizer: Tokenizer, prompts: PromptEncoder) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._prompts = prompts

    def whole_text(self, text: str) -> Part:
        """Every token is scored once, in lm-eval's rolling windows: each is as full as the text allows."""
        tokens, size = tuple(islice(self._tokenizer.stream(text), limits.MAX_TOKENS + 1)), self._model.max_length
        limits.check_size(len(tokens), limits.MAX_TOKENS, "tokens")
        self._prompts.check_ids("text", tokens)
        check_not_empty("text", tokens)
        tasks = []
        for start in range(0, len(tokens), size):
            end = min(start + size, len(tokens))
            window = tokens[end - size - 1 : end] if start else (self._prefix_token(), *tokens[:end])
            tasks.append(LanguageTask(window, score_from=len(window) - (end - start)))
        return Part(text, tokens, tuple(tasks))

    def continuations(self, context: Prompt, continuations: Sequence[Prompt]) -> Iterator[Part]:
        # White space belongs to the token after it, so lm-eval moves it from the context to the continuation.
        words = context.rstrip() if isinstance(context, str) else context
        head = self._prompts.encode("context", words, self._prompts.side, may_be_empty=True)
        head = head if head.tokens else Excerpt((self._prefix_token(),))
        ending = self._tokenizer.ending(words) if isinstance(words, str) else ""
        skipped = len(self._tokenizer.encode(ending))
        for continuation in continuations:
            if isinstance(context, str) and isinstance(continuation, str):
                text = ending + context[len(words) :] + continuation
                joined = self._tokenizer.excerpt(text, skipped + self._model.max_length)
                tail = replace(joined, tokens=joined.tokens[skipped:])
                self._prompts.check_ids("continuation", tail.tokens)
            else:
                tail = self._prompts.encode("continuation", continuation, "right")
            if not tail.tokens:
                message = f"the continuation {continuation!r} merges into the context's last token"
                raise RowError(ErrorCode.EMPTY_INPUT, f"{message}; begin it with a space")
            yield self._to_score(continuation, head, tail)

    def _to_score(self, source: Prompt, head: Excerpt, tail: Excerpt) -> Part:
        room = self._model.max_length + 1  # the last token is predicted, and takes no position
        fits = len(tail.tokens) < room
        if not fits or (len(head.tokens) + len(tail.tokens) > room and not self._prompts.truncate):
            both = Excerpt(head.tokens + tail.tokens, head.is_whole and tail.is_whole)
            raise self._prompts.too_long("the context with its continuation", both, room, fits)
        kept = self._prompts.truncated("context", head, room - len(tail.tokens))
        tokens = kept + tail.tokens
        return Part(source, tokens, (LanguageTask(tokens, score_from=len(kept)),), len(kept) < len(head.tokens))

    def _prefix_token(self) -> int:
        if self._tokenizer.prefix_token is None:
            raise wrong_model("the model has no token that begins a text, so it needs a context to score")
        return self._tokenizer.prefix_token
