"""Turns a prompt into token ids that the model has, and cuts or refuses one that is too long."""

from ovbatch_core.constants import Side
from ovbatch_core.domain.jobs import JobOptions
from ovbatch_core.domain.requests import Prompt, Tokens
from ovbatch_core.errors import ErrorCode, RowError
from ovbatch_worker.models.prepared import PreparedModel
from ovbatch_worker.models.tokenizer import Excerpt, Tokenizer


class PromptEncoder:
    """Checks what the engines do not: given a token past the vocabulary or the context, they answer garbage."""

    def __init__(self, model: PreparedModel, tokenizer: Tokenizer, options: JobOptions | None) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._is_job = options is not None
        self.truncate = options.truncate if options else None
        self.side: Side = self.truncate or "right"

    def encode(self, name: str, prompt: Prompt, side: Side, *, may_be_empty: bool = False) -> Excerpt:
        whole = (
            self._tokenizer.excerpt(prompt, self._model.max_length, side)
            if isinstance(prompt, str)
            else Excerpt(prompt)
        )
        self.check_ids(name, whole.tokens)
        if not may_be_empty:
            check_not_empty(name, whole.tokens)
        return whole

    def check_ids(self, name: str, tokens: Tokens) -> None:
        size = self._model.vocabulary_size
        if tokens and not 0 <= min(tokens) <= max(tokens) < size:
            invalid = next(token for token in tokens if not 0 <= token < size)
            message = f'"{name}" has the token id {invalid}, and the model\'s ids run from 0 to {size - 1}'
            raise RowError(ErrorCode.INVALID_TOKEN, message)

    def truncated(self, name: str, whole: Excerpt, room: int) -> Tokens:
        if len(whole.tokens) > room and not self.truncate:
            raise self.too_long(f'"{name}"', whole, room, True)
        return whole.cut_to(room, self.side)

    def too_long(self, subject: str, whole: Excerpt, limit: int, can_truncate: bool) -> RowError:
        advice = "shorten it or pass --truncate" if can_truncate and self._is_job else "shorten it"
        length = f"{len(whole.tokens):,}" if whole.is_whole else f"more than {limit:,}"
        message = f"{subject} has {length} tokens and the model takes {limit:,}; {advice}"
        return RowError(ErrorCode.CONTEXT_LENGTH_EXCEEDED, message)


def check_not_empty(name: str, tokens: Tokens) -> None:
    if not tokens:
        raise RowError(ErrorCode.EMPTY_INPUT, f'"{name}" has no tokens')


def wrong_model(message: str) -> RowError:
    return RowError(ErrorCode.UNSUPPORTED_BY_MODEL, message)
