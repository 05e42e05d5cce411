"""Turns the tokens of a running request into deltas, which add up to the beginning of its result."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

from ovbatch_core.domain.requests import ChatRequest, CompletionRequest
from ovbatch_core.domain.results import Delta, Position
from ovbatch_worker.engines.base import LanguageTask, Outcome, PartialText
from ovbatch_worker.inference.assembler import continuation
from ovbatch_worker.inference.plan import Part, Plan
from ovbatch_worker.inference.positions import Offsets, positions_of, prompt_text
from ovbatch_worker.inference.replies import ReplyReader
from ovbatch_worker.models.tokenizer import Tokenizer

OnDelta = Callable[[Delta], None]


def streamed(plan: Plan, tokenizer: Tokenizer, on_delta: OnDelta) -> Plan:
    """The same plan, whose generations report as they grow. The last token of each comes only with the result."""
    request, parts = plan.request, []
    assert isinstance(request, ChatRequest | CompletionRequest)
    for index, part in enumerate(plan.parts):
        tasks = []
        for choice, task in enumerate(part.tasks, index * request.sampling.n):
            assert isinstance(task, LanguageTask)
            if isinstance(request, ChatRequest):
                stream: _Stream = _ChatStream(request, part, tokenizer, choice, on_delta)
            else:
                stream = _CompletionStream(request, part, tokenizer, choice, on_delta)
            tasks.append(replace(task, on_progress=stream.report))
        parts.append(replace(part, tasks=tuple(tasks)))
    return replace(plan, parts=tuple(parts))


class _Stream(ABC):
    """Of one generation."""

    def __init__(self, tokenizer: Tokenizer, offsets: Offsets | None, on_delta: OnDelta) -> None:
        """`offsets` is None where no logprobs are wanted."""
        self._tokenizer = tokenizer
        self._offsets = offsets
        self._on_delta = on_delta
        self._sent_tokens = 0

    def report(self, progress: PartialText) -> None:
        delta = self._delta(progress)
        if delta.text or delta.reasoning or delta.positions:
            self._on_delta(delta)

    @abstractmethod
    def _delta(self, progress: PartialText) -> Delta: ...

    def _new_positions(self, progress: PartialText, end: int) -> tuple[Position, ...]:
        """Of the settled tokens that begin before this character."""
        if self._offsets is None:
            return ()
        offsets = self._offsets.values
        self._offsets.extend(progress.tokens[len(offsets) : progress.settled_tokens])
        new = slice(self._sent_tokens, max(bisect_left(offsets, end), self._sent_tokens))
        self._sent_tokens = new.stop
        return positions_of(progress.generated_scores(new), offsets[new], self._tokenizer)


class _CompletionStream(_Stream):
    def __init__(
        self, request: CompletionRequest, part: Part, tokenizer: Tokenizer, choice: int, on_delta: OnDelta
    ) -> None:
        wants_logprobs = request.sampling.logprobs is not None
        self._start = len(prompt_text(part, tokenizer)) if wants_logprobs else 0
        offsets = Offsets(tokenizer, self._start, tokenizer.special_tokens) if wants_logprobs else None
        super().__init__(tokenizer, offsets, on_delta)
        self._request, self._part, self._choice = request, part, choice
        self._owes_echo = request.echo
        self._sent_text = 0

    def _delta(self, progress: PartialText) -> Delta:
        text, self._sent_text = progress.text[self._sent_text :], len(progress.text)
        positions = self._new_positions(progress, self._start + len(progress.text))
        if self._owes_echo:
            self._owes_echo = False
            echo = continuation(self._request, self._tokenizer, self._part, Outcome(scores=progress.prompt_scores))
            text, positions = echo.text + text, (*(echo.positions or ()), *positions)
        return Delta(choice=self._choice, text=text, positions=positions)


class _ChatStream(_Stream):
    def __init__(self, request: ChatRequest, part: Part, tokenizer: Tokenizer, choice: int, on_delta: OnDelta) -> None:
        self._reader = ReplyReader(request, str(part.source), tokenizer)
        offsets = None if request.sampling.logprobs is None else Offsets(tokenizer, 0, self._reader.hidden_tokens)
        super().__init__(tokenizer, offsets, on_delta)
        self._choice = choice
        self._sent_text = self._sent_reasoning = 0

    def _delta(self, progress: PartialText) -> Delta:
        sections = self._reader.settled_sections(progress.text)
        text, reasoning = sections.content[self._sent_text :], (sections.reasoning or "")[self._sent_reasoning :]
        self._sent_text += len(text)
        self._sent_reasoning += len(reasoning)
        # A token's logprob comes with its text, or later.
        positions = self._new_positions(progress, sections.content_end) if text or reasoning else ()
        of_reasoning = (
            0 if sections.reasoning is None else sum(each.offset < sections.content_start for each in positions)
        )
        return Delta(
            choice=self._choice, text=text, reasoning=reasoning, positions=positions, reasoning_tokens=of_reasoning
        )
