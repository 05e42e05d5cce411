"""Every prefix that is in the cache, as a tree of tokens, and the cache blocks that hold them.

A block holds the keys and values of `block_size` consecutive positions of one path. A branch that leaves
a block halfway gets a copy of it, since both ways on need the same slots. So the blocks form a tree too,
and only a leaf that no task stands on can be evicted.

Most branches are endings: the choices after a question, which take a block each for a few tokens that nothing
builds on. Only the newest of those are kept, so they neither push the contexts out nor fill memory.
"""

from collections import OrderedDict
from dataclasses import dataclass, field

_KEPT_ENDINGS = 128  # enough for the choices of a row to find what they share, in whichever step each runs


@dataclass(eq=False, slots=True)
class Block:
    index: int  # its place in the cache
    previous: "Block | None"  # holds the positions before this one's
    stem: "Node"  # the token after which this block's own tokens begin
    first_token: int
    filled: int = 0
    users: int = 0  # the tasks that stand on it, and the blocks that stem from it
    left_at: int = 0  # when a task last left it
    is_ending: bool = True  # until one of its tokens is part of a task's context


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
        self._kept_endings = min(_KEPT_ENDINGS, block_count // 4)
        # The blocks that nothing uses, with the least recently used first.
        self._contexts: OrderedDict[Block, None] = OrderedDict()
        self._endings: OrderedDict[Block, None] = OrderedDict()
        self._copies: list[tuple[int, int]] = []
        self._clock = 0

    def grow(self, parent: Node, token: int) -> Node | None:
        """A new child for a node that is held, or None if the cache has no room for it."""
        position = parent.position + 1
        offset = position % self.block_size
        block = parent.block
        if block is None or offset == 0 or block.filled != offset:
            block = self._branch(parent, token, offset)
            if block is None:
                return None
        block.filled = offset + 1
        child = parent.children[token] = Node(position, block)
        return child

    def move(self, old: Node, new: Node) -> None:
        """Moves a task's hold. The node that it stands on, and every one before it, is safe from eviction."""
        if old.block is new.block:
            return
        if new.block:
            self._use(new.block)
        if old.block:
            self._clock += 1
            old.block.left_at = self._clock
            old.block.users -= 1
            if not old.block.users:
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
        """Evicts all that no task holds."""
        while self._evict():
            pass

    def _branch(self, stem: Node, token: int, offset: int) -> Block | None:
        if (not self._free or self._has_old_endings) and not self._evict():
            return None
        source = stem.block
        block = Block(self._free.pop(), source.previous if source and offset else source, stem, token)
        if source:
            self._use(source)
            if offset:
                self._copies.append((source.index, block.index))
        return block

    def _use(self, block: Block) -> None:
        block.users += 1
        self._unused(block).pop(block, None)

    def _unused(self, block: Block) -> OrderedDict[Block, None]:
        return self._endings if block.is_ending else self._contexts

    @property
    def _has_old_endings(self) -> bool:
        return len(self._endings) > self._kept_endings

    def _evict(self) -> bool:
        unused = self._endings if self._has_old_endings or not self._contexts else self._contexts
        if not unused:
            return False
        block, _ = unused.popitem(last=False)
        del block.stem.children[block.first_token]
        self._free.append(block.index)
        if source := block.stem.block:
            source.users -= 1
            if not source.users:
                self._unused(source)[source] = None
                # Unless a task has been there since, it was last used on the way to the block just evicted.
                if source.left_at <= block.left_at:
                    source.left_at = block.left_at
                    self._unused(source).move_to_end(source, last=False)
        return True
