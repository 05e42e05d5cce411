"""Decides which tokens go through the model in one step, so that each distinct prefix goes through once."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from ovbatch_worker.engines.prefix_tree import Node, PrefixTree


@dataclass(eq=False)
class Walk:
    """One task's way down the tree."""

    tokens: list[int]  # to feed; a task that generates appends to them
    ending_from: int | None = None  # the position at which a continuation follows its context
    path: list[Node] = field(default_factory=list)  # a node for each token reached so far
    computed: int = 0  # tokens that this walk was the first to need

    @property
    def remaining(self) -> int:
        return len(self.tokens) - len(self.path)


@dataclass(frozen=True)
class Run:
    """Consecutive new tokens of one path."""

    tokens: list[int]
    nodes: list[Node]
    block_table: list[int]


class TreeScheduler:
    def __init__(self, tree: PrefixTree, step_tokens: int) -> None:
        self._tree = tree
        self._step_tokens = step_tokens

    def schedule(self, walks: list[Walk]) -> list[Run]:
        """Takes each walk as far as it can go. Earlier walks come first, and the first one always gets on.

        The caller computes the runs, and marks their nodes, before it schedules again.
        """
        runs = self._advance(walks)
        if not runs and walks and walks[0].remaining:
            # The cache is full of what later walks hold. They let go, and will find again what is left.
            self._rewind(walks[1:])
            runs = self._advance(walks[:1])
        if not runs and walks and walks[0].remaining:
            # Its own path, having many branches, is spread over too many blocks. From the root it is compact.
            self._rewind(walks[:1])
            self._tree.clear()
            runs = self._advance(walks[:1])
        return runs

    def leave(self, walk: Walk) -> None:
        self._rewind([walk])

    def _advance(self, walks: Iterable[Walk]) -> list[Run]:
        runs, budget = [], self._step_tokens
        for walk in walks:
            if not budget:
                break
            if not self._follow(walk):
                continue
            start = len(walk.path)
            has_room = self._extend(walk, budget)
            if nodes := walk.path[start:]:
                runs.append(Run(walk.tokens[start : len(walk.path)], nodes, self._tree.block_table(nodes[-1])))
                walk.computed += len(nodes)
                budget -= len(nodes)
            if not has_room:
                break
        return runs

    def _follow(self, walk: Walk) -> bool:
        """Goes along what is cached. False means that the next token is in this very step, for another walk."""
        while walk.remaining and (child := self._tip(walk).children.get(walk.tokens[len(walk.path)])):
            if not child.is_computed:
                return False
            self._stand_on(walk, child)
        return True

    def _extend(self, walk: Walk, budget: int) -> bool:
        for token in walk.tokens[len(walk.path) : len(walk.path) + budget]:
            child = self._tree.grow(self._tip(walk), token)
            if child is None:
                return False
            self._stand_on(walk, child)
        return True

    def _rewind(self, walks: Iterable[Walk]) -> None:
        for walk in walks:
            self._tree.move(self._tip(walk), self._tree.root)
            walk.path.clear()

    def _stand_on(self, walk: Walk, node: Node) -> None:
        self._tree.move(self._tip(walk), node)
        walk.path.append(node)
        if node.block and (walk.ending_from is None or node.position < walk.ending_from):
            node.block.is_ending = False

    def _tip(self, walk: Walk) -> Node:
        return walk.path[-1] if walk.path else self._tree.root
