"""The prefix cache: a tree whose nodes are KV cache blocks, each with the run of tokens that it holds.

A block holds the keys and values of `block_size` consecutive positions of one path. A path that branches in the
middle of a block gets a copy of it, since both branches need the same slots. Only a leaf that no sequence uses can be
evicted.

Contexts are evicted least recently used first. Scored continuations, such as the choices after a question, take a
block each and are rarely reused, so only the newest few are kept.
"""

from collections import OrderedDict
from dataclasses import dataclass, field

_KEPT_CONTINUATIONS = 128  # enough for the choices of a row to find what they share, in whichever step each runs


@dataclass(eq=False, slots=True)
class Prediction:
    """What is known of the token after a cached one."""

    slot: int  # where the cached token's hidden state is stored
    logprobs: dict[int, float] = field(default_factory=dict)
    ranking: tuple[int, ...] = ()  # the likeliest next tokens, best first


@dataclass(eq=False, slots=True)
class Block:
    index: int  # its place in the cache
    previous: "Block | None"  # holds the positions before this one's
    parent: "Block | None"  # has the token before `start` among its own; None for the root
    start: int  # the position of its first own token; any before it were copied from the parent
    tokens: list[int] = field(default_factory=list)  # its own
    computed: int = 0  # how many of those have been through the model
    children: dict[tuple[int, int], "Block"] = field(default_factory=dict)  # by their start and first token
    predictions: dict[int, Prediction] = field(default_factory=dict)  # by position
    ref_count: int = 0  # the sequences that end in it, and its children
    last_used: int = 0  # when a sequence last released it, or a block after it
    is_continuation: bool = True  # until one of its tokens is part of a task's context

    def holder_of(self, position: int, token: int) -> "Block | None":
        """The block in which a path that has come this far goes on with that token."""
        offset = position - self.start
        if offset < len(self.tokens) and self.tokens[offset] == token:
            return self
        return self.children.get((position, token))


class PrefixCache:
    def __init__(self, block_count: int, block_size: int) -> None:
        self.block_count = block_count
        self.block_size = block_size
        self.root = Block(index=-1, previous=None, parent=None, start=0)
        self._free = list(reversed(range(block_count)))
        self._kept_continuations = min(_KEPT_CONTINUATIONS, block_count // 4)
        # The blocks that nothing uses, with the least recently used first.
        self._contexts: OrderedDict[Block, None] = OrderedDict()
        self._continuations: OrderedDict[Block, None] = OrderedDict()
        self._copies: list[tuple[int, int]] = []
        self._clock = 0

    def grow(self, parent: Block, position: int, tokens: list[int]) -> Block | None:
        """Adds tokens that all fall into one block, after a block that a sequence references. None if it is full."""
        if position % self.block_size and position == parent.start + len(parent.tokens):
            parent.tokens += tokens
            return parent
        if (not self._free or self._has_too_many_continuations) and not self._evict():
            return None
        is_branch = bool(position % self.block_size)
        previous = parent.previous if is_branch or parent is self.root else parent
        block = parent.children[position, tokens[0]] = Block(self._free.pop(), previous, parent, position, tokens)
        self._acquire(parent)
        if is_branch:
            self._copies.append((parent.index, block.index))
        return block

    def move(self, old: Block, new: Block) -> None:
        """Moves a sequence's reference, which keeps its block and all before it from eviction."""
        if old is new:
            return
        self._acquire(new)
        if old is not self.root:
            self._clock += 1
            old.last_used = self._clock
            self._release(old)

    def slot(self, block: Block, position: int) -> int:
        return block.index * self.block_size + position % self.block_size

    def prediction(self, block: Block, position: int) -> Prediction:
        if position not in block.predictions:
            block.predictions[position] = Prediction(self.slot(block, position))
        return block.predictions[position]

    def block_table(self, last: Block) -> list[int]:
        """The cache blocks of the path that ends in a block, in the order of their positions."""
        table = [last.index]
        while last.previous:
            last = last.previous
            table.append(last.index)
        return table[::-1]

    def take_copies(self) -> list[tuple[int, int]]:
        """The (source, target) blocks to copy before the tokens added so far are computed."""
        copies, self._copies = self._copies, []
        return copies

    def clear(self) -> None:
        """Evicts all that no sequence references."""
        while self._evict():
            pass

    def _acquire(self, block: Block) -> None:
        if block is not self.root:
            block.ref_count += 1
            self._contexts.pop(block, None)
            self._continuations.pop(block, None)

    def _release(self, block: Block) -> None:
        block.ref_count -= 1
        if not block.ref_count:
            self._unused(block)[block] = None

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
        parent = block.parent
        assert parent is not None
        del parent.children[block.start, block.tokens[0]]
        self._free.append(block.index)
        if parent is not self.root:
            self._release(parent)
            # Unless a sequence has used it since, it was last used on the way to the block just evicted.
            if parent.last_used <= block.last_used:
                parent.last_used = block.last_used
                if not parent.ref_count:
                    self._unused(parent).move_to_end(parent, last=False)
        return True
