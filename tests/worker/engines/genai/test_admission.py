from hypothesis import given
from hypothesis import strategies as st

from ovbatch_worker.engines.genai.admission import Admission, Footprint

BLOCK = 4


def footprint(prompt, max_tokens=1):
    return Footprint.of(tuple(prompt), max_tokens, BLOCK)


def test_a_request_waits_until_the_prefix_that_it_shares_is_in():
    admission = Admission(100)
    first, sibling, stranger = footprint([1] * 8 + [2]), footprint([1] * 8 + [3]), footprint([4] * 9)
    assert admission.admit(first) == 0
    assert admission.must_wait(sibling)
    assert not admission.must_wait(stranger)
    admission.finish_prefill(first)
    assert not admission.must_wait(sibling)
    assert admission.admit(sibling) == 2


def test_a_request_that_is_cancelled_early_leaves_no_one_waiting_and_nothing_cached():
    admission = Admission(100)
    first, sibling = footprint([1] * 9), footprint([1] * 10)
    admission.admit(first)
    admission.release(first)
    assert not admission.must_wait(sibling)
    assert admission.admit(sibling) == 0


@given(st.lists(st.tuples(st.lists(st.integers(0, 1), min_size=1, max_size=20), st.integers(1, 12)), max_size=30))
def test_the_admitted_requests_can_never_outgrow_the_cache(requests):
    admission, running = Admission(12), []
    for prompt, max_tokens in requests:
        new = footprint(prompt, max_tokens)
        while not admission.has_room(new):
            admission.release(running.pop(0)[0])
        admission.admit(new)
        admission.finish_prefill(new)
        running.append((new, [*prompt, *(object() for _ in range(max_tokens))]))
        # Two requests can share a block only if all tokens up to its end are the same.
        blocks = {tuple(tokens[: at + BLOCK]) for _, tokens in running for at in range(0, len(tokens), BLOCK)}
        assert len(blocks) <= admission.block_count
