"""Decides which tokens go through the model in one step, so that each distinct prefix goes through once."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from ovbatch_worker.engines.language.prefix_cache import Node, PrefixCache


@dataclass(eq=False)
class Sequence:
    """One task's way down the tree."""

    tokens: list[int]  # to feed; a task that generates appends to them
    ending_from: int | None = None  # the position at which a continuation follows its context
    path: list[Node] = field(default_factory=list)  # a node for each token reached so far
    computed: int = 0  # tokens that this walk was the first to need

    @property
    def remaining(self) -> int:
        return len(self.tokens) - len(self.path)


@dataclass(frozen=True)
class Segment:
    """Consecutive new tokens of one path."""

    tokens: list[int]
    nodes: list[Node]
    block_table: list[int]


class Scheduler:
    def __init__(self, tree: PrefixCache, step_tokens: int) -> None:
        self._tree = tree
        self._step_tokens = step_tokens

    def schedule(self, sequences: list[Sequence]) -> list[Segment]:
        """Takes each walk as far as it can go. Earlier walks come first, and the first one always gets on.

        The caller computes the runs, and marks their nodes, before it schedules again.
        """
        runs = self._advance(sequences)
        if not runs and sequences and sequences[0].remaining:
            # The cache is full of what later walks hold. They let go, and will find again what is left.
            self._rewind(sequences[1:])
            runs = self._advance(sequences[:1])
        if not runs and sequences and sequences[0].remaining:
            # Its own path, having many branches, is spread over too many blocks. From the root it is compact.
            self._rewind(sequences[:1])
            self._tree.clear()
            runs = self._advance(sequences[:1])
        return runs

    def leave(self, sequence: Sequence) -> None:
        self._rewind([sequence])

    def _advance(self, sequences: Iterable[Sequence]) -> list[Segment]:
        runs, budget = [], self._step_tokens
        for sequence in sequences:
            if not budget:
                break
            if not self._follow(sequence):
                continue
            start = len(sequence.path)
            has_room = self._extend(sequence, budget)
            if nodes := sequence.path[start:]:
                runs.append(
                    Segment(sequence.tokens[start : len(sequence.path)], nodes, self._tree.block_table(nodes[-1]))
                )
                sequence.computed += len(nodes)
                budget -= len(nodes)
            if not has_room:
                break
        return runs

    def _follow(self, sequence: Sequence) -> bool:
        """Goes along what is cached. False means that the next token is in this very step, for another walk."""
        while sequence.remaining and (child := self._tip(sequence).children.get(sequence.tokens[len(sequence.path)])):
            if not child.is_computed:
                return False
            self._stand_on(sequence, child)
        return True

    def _extend(self, sequence: Sequence, budget: int) -> bool:
        for token in sequence.tokens[len(sequence.path) : len(sequence.path) + budget]:
            child = self._tree.grow(self._tip(sequence), token)
            if child is None:
                return False
            self._stand_on(sequence, child)
        return True

    def _rewind(self, sequences: Iterable[Sequence]) -> None:
        for sequence in sequences:
            self._tree.move(self._tip(sequence), self._tree.root)
            sequence.path.clear()

    def _stand_on(self, sequence: Sequence, node: Node) -> None:
        self._tree.move(self._tip(sequence), node)
        sequence.path.append(node)
        if node.block and (sequence.ending_from is None or node.position < sequence.ending_from):
            node.block.is_ending = False

    def _tip(self, sequence: Sequence) -> Node:
        return sequence.path[-1] if sequence.path else self._tree.root
