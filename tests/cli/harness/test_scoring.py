"""Likelihood requests become rows."""

from hypothesis import given
from hypothesis import strategies as st

from ovbatch.harness.scoring import ROW_TOKENS, Pair, choice_rows, document_row
from ovbatch_core.domain.rows import LENGTHS

tokens = st.lists(st.integers(0, 2), min_size=1, max_size=4).map(tuple)
pairs = st.builds(Pair, tokens, tokens)


@given(st.lists(pairs))
def test_each_distinct_request_is_asked_once_in_the_one_row_of_its_context(asked):
    rows = list(choice_rows(asked))
    assert sorted((row["context"], choice) for row in rows for choice in row["choices"]) == sorted(set(asked))
    assert len(rows) == len({pair.context for pair in asked})


def test_requests_that_all_have_one_context_spread_over_rows():
    rows = list(choice_rows(Pair((0,), (token, token)) for token in range(3 * ROW_TOKENS)))
    assert [len(row["choices"]) for row in rows] == [ROW_TOKENS // 2] * 6


@given(pairs, st.integers(4, 9))
def test_a_long_request_loses_the_start_of_its_context(pair, max_length):
    cut = pair.truncated(max_length)
    assert cut.continuation == pair.continuation
    assert cut.context + cut.continuation == (pair.context + pair.continuation)[-(max_length + 1) :]


def test_a_document_s_row_has_its_lengths_in_characters_and_bytes_with_and_without_the_delimiter():
    pairs = [Pair((1,), (2,)), Pair((1,), (3, 4))]
    assert document_row(pairs, [" thé", " th"])[LENGTHS] == [(3, 2), (4, 2), (4, 3), (5, 3)]
    assert document_row([pairs[0], Pair((9,), (2,))], [" a", " a"]) is None
