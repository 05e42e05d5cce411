"""The tree and its scheduler, over a cache that holds token ids where the real one holds keys and values."""

from itertools import chain

from hypothesis import given
from hypothesis import strategies as st

from ovbatch_worker.engines.language.prefix_cache import PrefixCache
from ovbatch_worker.engines.language.scheduler import Scheduler, Sequence

BLOCK = 4
# Runs of one token, so that sequences also share whole blocks of a GPU's 16 tokens, and of a CPU's 32.
runs = st.lists(st.tuples(st.integers(0, 2), st.sampled_from([1, 1, 2, 3, 15, 16])), min_size=1, max_size=20)
sequences = runs.map(lambda runs: [token for token, length in runs for _ in range(length)])
waves = st.lists(st.lists(sequences, min_size=1, max_size=8), min_size=1, max_size=4)
block_sizes = st.sampled_from([BLOCK, 16, 32])


def cut_to(length, waves):
    return [[tokens[:length] for tokens in wave] for wave in waves]


class Machine:
    def __init__(self, block_count, step_tokens, block_size=BLOCK):
        self.tree = PrefixCache(block_count, block_size)
        self.scheduler = Scheduler(self.tree, step_tokens)
        self.cache = [[None] * block_size for _ in range(block_count)]
        self.states = {}  # by slot, the tokens up to the one that was computed there
        self.step_tokens = step_tokens

    def run(self, sequences, continuation_from=None):
        """Returns the number of tokens computed. Each sequence, as it ends, must read its own tokens back."""
        sequences = [Sequence(list(tokens), continuation_from) for tokens in sequences]
        active = list(sequences)
        for _ in range(10_000):
            self.compute(self.scheduler.schedule(active, active))
            for sequence in [sequence for sequence in active if not sequence.remaining]:
                assert self.read(self.tree.block_table(sequence.path[-1]), sequence.reached) == sequence.tokens
                for position in range(sequence.reached):
                    slot = self.tree.prediction(sequence.block_at(position), position).slot
                    assert self.states[slot] == sequence.tokens[: position + 1]
                self.scheduler.release(sequence)
                active.remove(sequence)
            if not active:
                return sum(sequence.computed for sequence in sequences)
        raise AssertionError("the scheduler is stuck")

    def compute(self, segments):
        assert sum(len(segment.tokens) for segment in segments) <= self.step_tokens
        size = self.tree.block_size
        for source, target in self.tree.take_copies():
            self.cache[target] = list(self.cache[source])
        for segment in segments:
            for position, token in enumerate(segment.tokens, segment.start):
                block = segment.block_table[position // size]
                self.cache[block][position % size] = token
                self.states[block * size + position % size] = self.read(segment.block_table, position + 1)

    def read(self, table, count):
        return list(chain.from_iterable(self.cache[block] for block in table))[:count]


@given(waves, st.integers(1, 70), block_sizes)
def test_each_distinct_prefix_is_computed_once_while_the_cache_has_room(waves, step_tokens, block_size):
    machine, waves = Machine(400, step_tokens, block_size), cut_to(5 * block_size, waves)
    prefixes = {tuple(tokens[: end + 1]) for wave in waves for tokens in wave for end in range(len(tokens))}
    assert sum(machine.run(wave) for wave in waves) == len(prefixes)


@given(waves, st.integers(1, 70), block_sizes, st.integers(5, 9), st.none() | st.integers(1, 40))
def test_a_cache_that_holds_one_sequence_serves_any_number(waves, step_tokens, size, block_count, continuation_from):
    machine = Machine(block_count, step_tokens, size)
    for wave in cut_to(5 * size, waves):
        machine.run(wave, continuation_from)
    machine.tree.clear()
    assert not machine.tree.root.children
    assert machine.run([[7] * size * block_count]) == size * block_count, "a block was lost"


def test_the_least_recently_used_prefix_is_evicted_first():
    machine = Machine(6, 100)
    first, second, third, fourth = ([token] * 2 * BLOCK for token in range(4))
    for tokens in (first, second, third, first, fourth):
        machine.run([tokens])
    assert [machine.run([tokens]) for tokens in (first, third, fourth)] == [0, 0, 0]
    assert machine.run([second]) == len(second)


def test_old_continuations_make_way_for_new_ones_while_contexts_and_free_blocks_stay():
    machine = Machine(40, 100)
    early, question = [1] * BLOCK, [2] * BLOCK
    machine.run([early])
    for choice in range(100):
        assert machine.run([[*question, choice]], continuation_from=BLOCK) == (1 if choice else BLOCK + 1)
    assert sum(block[0] is not None for block in machine.cache) == 2 + 40 // 4 + 1
    assert machine.run([early, [*question, 99]]) == 0
