"""The prefix cache: a tree of the cached tokens, and the KV cache blocks that hold them.

A block holds the keys and values of `block_size` consecutive positions of one path. A path that branches in the
middle of a block gets a copy of it, since both branches need the same slots. So the blocks form a tree too, and
only a leaf that no sequence uses can be evicted.

Contexts are evicted least recently used first. Scored continuations, such as the choices after a question, take a
block each and are rarely reused, so only the newest few are kept.
"""

from collections import OrderedDict
from dataclasses import dataclass, field

_KEPT_CONTINUATIONS = 128  # enough for the choices of a row to find what they share, in whichever step each runs


@dataclass(eq=False, slots=True)
class Block:
    index: int  # its place in the cache
    previous: "Block | None"  # holds the positions before this one's
    parent: "Node"  # the token after which this block's own tokens begin
    first_token: int
    filled: int = 0
    ref_count: int = 0  # the sequences that end in it, and its child blocks
    last_used: int = 0  # when a sequence last released it
    is_continuation: bool = True  # until one of its tokens is part of a task's context


@dataclass(eq=False, slots=True)
class Node:
    """One token of a prefix, with what is known of the token after it."""

    position: int
    block: Block | None  # None for the root, which stands before the first token
    children: dict[int, "Node"] = field(default_factory=dict)
    is_computed: bool = False
    logprobs: dict[int, float] = field(default_factory=dict)
    ranking: tuple[int, ...] = ()  # the likeliest next tokens, best first


class PrefixCache:
    def __init__(self, block_count: int, block_size: int) -> None:
        self.block_count = block_count
        self.block_size = block_size
        self.root = Node(position=-1, block=None, is_computed=True)
        self._free = list(reversed(range(block_count)))
        self._kept_continuations = min(_KEPT_CONTINUATIONS, block_count // 4)
        # The blocks that nothing uses, with the least recently used first.
        self._contexts: OrderedDict[Block, None] = OrderedDict()
        self._continuations: OrderedDict[Block, None] = OrderedDict()
        self._copies: list[tuple[int, int]] = []
        self._clock = 0

    def grow(self, parent: Node, token: int) -> Node | None:
        """A new child for a node that a sequence references, or None if the cache has no room for it."""
        position = parent.position + 1
        offset = position % self.block_size
        block = parent.block
        if block is None or offset == 0 or block.filled != offset:
            block = self._allocate(parent, token, offset)
            if block is None:
                return None
        block.filled = offset + 1
        child = parent.children[token] = Node(position, block)
        return child

    def move(self, old: Node, new: Node) -> None:
        """Moves a sequence's reference, which keeps its node and all before it from eviction."""
        if old.block is new.block:
            return
        if new.block:
            self._acquire(new.block)
        if old.block:
            self._clock += 1
            old.block.last_used = self._clock
            old.block.ref_count -= 1
            if not old.block.ref_count:
                self._unused(old.block)[old.block] = None

    def block_table(self, node: Node) -> list[int]:
        """The cache blocks of the path to a node, in the order of their positions."""
        table, block = [], node.block
        while block:
            table.append(block.index)
            block = block.previous
        return table[::-1]

    def take_copies(self) -> list[tuple[int, int]]:
        """The (source, target) blocks to copy before the nodes grown so far are computed."""
        copies, self._copies = self._copies, []
        return copies

    def clear(self) -> None:
        """Evicts all that no sequence references."""
        while self._evict():
            pass

    def _allocate(self, parent: Node, token: int, offset: int) -> Block | None:
        if (not self._free or self._has_too_many_continuations) and not self._evict():
            return None
        source = parent.block
        block = Block(self._free.pop(), source.previous if source and offset else source, parent, token)
        if source:
            self._acquire(source)
            if offset:
                self._copies.append((source.index, block.index))
        return block

    def _acquire(self, block: Block) -> None:
        block.ref_count += 1
        self._unused(block).pop(block, None)

    def _unused(self, block: Block) -> OrderedDict[Block, None]:
        return self._continuations if block.is_continuation else self._contexts

    @property
    def _has_too_many_continuations(self) -> bool:
        return len(self._continuations) > self._kept_continuations

    def _evict(self) -> bool:
        unused = self._continuations if self._has_too_many_continuations or not self._contexts else self._contexts
        if not unused:
            return False
        block, _ = unused.popitem(last=False)
        del block.parent.children[block.first_token]
        self._free.append(block.index)
        if source := block.parent.block:
            source.ref_count -= 1
            if not source.ref_count:
                self._unused(source)[source] = None
                # Unless a sequence has used it since, it was last used on the way to the block just evicted.
                if source.last_used <= block.last_used:
                    source.last_used = block.last_used
                    self._unused(source).move_to_end(source, last=False)
        return True
