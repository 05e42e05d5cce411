"""Decides which tokens go through the model in one step, so that each distinct prefix goes through once."""

from bisect import bisect_right
from collections import abc
from dataclasses import dataclass, field
from itertools import compress, count
from operator import attrgetter, ne

from ovbatch_worker.engines.language.prefix_cache import Block, PrefixCache

_START = attrgetter("start")


@dataclass(eq=False)
class Sequence:
    """One task's tokens, and its path through the prefix cache."""

    tokens: list[int]  # to feed; a task that generates appends to them
    continuation_from: int | None = None  # the position at which a continuation follows its context
    path: list[Block] = field(default_factory=list)
    reached: int = 0  # how many of the tokens lie on the path
    computed: int = 0  # tokens that this sequence was the first to need

    @property
    def remaining(self) -> int:
        return len(self.tokens) - self.reached

    def block_at(self, position: int) -> Block:
        return self.path[bisect_right(self.path, position, key=_START) - 1]


@dataclass(frozen=True)
class Segment:
    """Consecutive new tokens of one path."""

    start: int
    tokens: list[int]
    block_table: list[int]


class Scheduler:
    def __init__(self, tree: PrefixCache, step_tokens: int) -> None:
        self._tree = tree
        self._step_tokens = step_tokens
        self._grown: list[Block] = []

    def schedule(self, sequences: list[Sequence], preemptible: abc.Iterable[Sequence]) -> list[Segment]:
        """Advances the sequences in order, within the step's token budget. The first one always makes progress.

        The caller computes the segments before it schedules again. `preemptible` is every sequence that may
        hold blocks, also those that wait in this step.
        """
        for block in self._grown:
            block.computed = len(block.tokens)
        self._grown.clear()
        segments = self._advance(sequences)
        if not segments and sequences and sequences[0].remaining:
            # Other sequences fill the cache, so they are preempted. They will reuse whatever is not evicted.
            self.release(*(other for other in preemptible if other is not sequences[0]))
            segments = self._advance(sequences[:1])
        if not segments and sequences and sequences[0].remaining:
            # Branching has spread its own path over too many blocks. Computed again from the root, it is compact.
            self.release(sequences[0])
            self._tree.clear()
            segments = self._advance(sequences[:1])
        return segments

    def release(self, *sequences: Sequence) -> None:
        """Lets their blocks be evicted. A sequence that is scheduled again starts from the root."""
        for sequence in sequences:
            self._tree.move(self._last_block(sequence), self._tree.root)
            sequence.path.clear()
            sequence.reached = 0

    def _advance(self, sequences: list[Sequence]) -> list[Segment]:
        segments, budget = [], self._step_tokens
        for sequence in sequences:
            if not budget:
                break
            if not self._match_prefix(sequence):
                continue
            start = sequence.reached
            has_room = self._extend(sequence, budget)
            if tokens := sequence.tokens[start : sequence.reached]:
                segments.append(Segment(start, tokens, self._tree.block_table(sequence.path[-1])))
                sequence.computed += len(tokens)
                budget -= len(tokens)
            if not has_room:
                break
        return segments

    def _match_prefix(self, sequence: Sequence) -> bool:
        """Skips the cached tokens. False means that another sequence computes the next one in this step."""
        tokens, is_ready = sequence.tokens, True
        first = last = self._last_block(sequence)
        while (at := sequence.reached) < len(tokens) and (block := last.holder_of(at, tokens[at])):
            cached = block.tokens[at - block.start : block.computed]
            if not cached:
                is_ready = False
                break
            _go_on(sequence, last := block, common_length(cached, tokens[at : at + len(cached)]))
        self._tree.move(first, last)
        return is_ready

    def _extend(self, sequence: Sequence, budget: int) -> bool:
        size, end = self._tree.block_size, min(sequence.reached + budget, len(sequence.tokens))
        while (at := sequence.reached) < end:
            last, tokens = self._last_block(sequence), sequence.tokens[at : min(at - at % size + size, end)]
            if (block := self._tree.grow(last, at, tokens)) is None:
                return False
            self._tree.move(last, block)
            self._grown.append(block)
            _go_on(sequence, block, len(tokens))
        return True

    def _last_block(self, sequence: Sequence) -> Block:
        return sequence.path[-1] if sequence.path else self._tree.root


def _go_on(sequence: Sequence, block: Block, length: int) -> None:
    """The sequence's next tokens are in that block."""
    if sequence.reached == block.start:
        sequence.path.append(block)
    if sequence.continuation_from is None or sequence.reached < sequence.continuation_from:
        block.is_continuation = False
    sequence.reached += length


def common_length(one: abc.Sequence[int], other: abc.Sequence[int]) -> int:
    if one == other:
        return len(one)
    return next(compress(count(), map(ne, one, other)), min(len(one), len(other)))
