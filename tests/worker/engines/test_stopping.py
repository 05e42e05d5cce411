from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from ovbatch_core.domain.requests import Sampling
from ovbatch_worker.engines.stopping import Completion, Vocabulary

END, SPECIAL = 100, 101


def completed(pieces, tokens=None, **options):
    spellings = dict(enumerate(pieces)) | {END: b"<end>", SPECIAL: b"<user>"}
    vocabulary = Vocabulary(102, spellings.__getitem__, frozenset([END]), frozenset([END, SPECIAL]))
    tokens = range(len(pieces)) if tokens is None else tokens
    completion = Completion(Sampling(max_tokens=len(tokens), **options), vocabulary)
    for token in tokens:
        if completion.finish_reason is None:
            completion.push(token)
    return completion.text, completion.finish_reason, len(completion.tokens)


@given(st.text("abé🦀", min_size=1, max_size=20), st.text("abé🦀", min_size=1, max_size=3), st.data())
def test_a_stop_is_found_wherever_the_tokens_divide_the_bytes(text, stop, data):
    encoded = text.encode()
    cuts = sorted({0, len(encoded), *data.draw(st.lists(st.integers(0, len(encoded))))})
    pieces = [encoded[start:end] for start, end in pairwise(cuts)]
    assert completed(pieces, stop=(stop,))[:2] == (text.split(stop)[0], "stop" if stop in text else "length")


def test_of_two_stops_in_one_token_the_earlier_counts():
    assert completed([b"a", b"b.c,d", b"e"], stop=(",", ".")) == ("ab", "stop", 2)


def test_the_end_token_is_counted_and_not_shown():
    assert completed([b"a"], [0, END, 0]) == ("a", "stop", 2)
    assert completed([b"a"], [0, END]) == ("a", "stop", 2)


def test_a_rows_stop_tokens_add_to_the_models_and_outlast_ignore_eos():
    assert completed([b"a", b"b"], [0, END, 1], stop_token_ids=(1,)) == ("a", "stop", 2)
    assert completed([b"a", b"b"], [0, END, 0, 1, 0], stop_token_ids=(1,), ignore_eos=True) == ("aa", "stop", 4)


def test_a_special_token_is_hidden_but_can_be_a_stop():
    assert completed([b"a"], [0, SPECIAL, 0]) == ("aa", "length", 3)
    assert completed([b"a"], [0, SPECIAL, 0], stop=("<user>",)) == ("a", "stop", 2)
