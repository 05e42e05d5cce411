"""Decides which tokens go through the model in one step, so that each distinct prefix goes through once."""

from dataclasses import dataclass, field

from ovbatch_worker.engines.language.prefix_cache import Node, PrefixCache


@dataclass(eq=False)
class Sequence:
    """One task's tokens, and its path through the prefix cache."""

    tokens: list[int]  # to feed; a task that generates appends to them
    continuation_from: int | None = None  # the position at which a continuation follows its context
    path: list[Node] = field(default_factory=list)  # a node for each token reached so far
    computed: int = 0  # tokens that this sequence was the first to need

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
        """Advances the sequences in order, within the step's token budget. The first one always makes progress.

        The caller computes the segments, and marks their nodes, before it schedules again.
        """
        segments = self._advance(sequences)
        if not segments and sequences and sequences[0].remaining:
            # Later sequences fill the cache, so they are preempted. They will reuse whatever is not evicted.
            self.release(*sequences[1:])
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
            self._tree.move(self._last_node(sequence), self._tree.root)
            sequence.path.clear()

    def _advance(self, sequences: list[Sequence]) -> list[Segment]:
        segments, budget = [], self._step_tokens
        for sequence in sequences:
            if not budget:
                break
            if not self._match_prefix(sequence):
                continue
            start = len(sequence.path)
            has_room = self._extend(sequence, budget)
            if nodes := sequence.path[start:]:
                tokens = sequence.tokens[start : len(sequence.path)]
                segments.append(Segment(tokens, nodes, self._tree.block_table(nodes[-1])))
                sequence.computed += len(nodes)
                budget -= len(nodes)
            if not has_room:
                break
        return segments

    def _match_prefix(self, sequence: Sequence) -> bool:
        """Skips the cached tokens. False means that another sequence computes the next one in this step."""
        while sequence.remaining and (
            child := self._last_node(sequence).children.get(sequence.tokens[len(sequence.path)])
        ):
            if not child.is_computed:
                return False
            self._append(sequence, child)
        return True

    def _extend(self, sequence: Sequence, budget: int) -> bool:
        for token in sequence.tokens[len(sequence.path) : len(sequence.path) + budget]:
            child = self._tree.grow(self._last_node(sequence), token)
            if child is None:
                return False
            self._append(sequence, child)
        return True

    def _append(self, sequence: Sequence, node: Node) -> None:
        self._tree.move(self._last_node(sequence), node)
        sequence.path.append(node)
        if node.block and (sequence.continuation_from is None or node.position < sequence.continuation_from):
            node.block.is_continuation = False

    def _last_node(self, sequence: Sequence) -> Node:
        return sequence.path[-1] if sequence.path else self._tree.root
