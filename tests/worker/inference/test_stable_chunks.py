"""Here a token is a word, so that the expected lengths need no tokenizer."""

import random
import re
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ovbatch_core.domain.requests import TextRequest
from ovbatch_core.errors import ErrorCode
from ovbatch_worker.inference.stable_chunks import StableChunks
from tests.support.prose import paragraph


def spans_of(text, size, overlap=0):
    starts = (word.start() for word in re.finditer(r"\S+", text))
    return list(StableChunks(text, starts, lambda part, most: len(part.split()) <= most).spans(size, overlap))


def chunks_of(text, size, overlap=0):
    return [text[start:end] for start, end in spans_of(text, size, overlap)]


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        (8, ["# A\n\nOne two. Three four.\n\nFive six.", "## B\nSeven, e.g. eight. Nine"]),
        (6, ["# A\n\nOne two. Three four.", "Five six.", "## B\nSeven, e.g. eight. Nine"]),
        (5, ["# A\n\nOne two.", "Three four.", "Five six.", "## B\nSeven, e.g. eight.", "Nine"]),
    ],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_cuts_fall_at_headings_then_paragraphs_then_sentences(size, expected, newline):
    text = "# A\n\nOne two. Three four.\n\nFive six.\n## B\nSeven, e.g. eight. Nine\n".replace("\n", newline)
    assert chunks_of(text, size) == [chunk.replace("\n", newline) for chunk in expected]


@given(
    st.lists(st.sampled_from(["a", "Bc", ". ", " ", "\n", "\n\n", "# ", "## ", "é"]), max_size=80), st.integers(1, 9)
)
def test_every_word_is_in_one_chunk_that_fits(parts, size):
    chunks = chunks_of(text := "".join(parts), size)
    assert [word for chunk in chunks for word in chunk.split()] == text.split()
    assert all(0 < len(chunk.split()) <= size and chunk == chunk.strip() for chunk in chunks)


def test_a_chunk_begins_with_the_end_of_the_one_before():
    text = "\n\n".join(paragraph(random.Random(seed)) for seed in range(30))
    spans = spans_of(text, 30, overlap=3)
    assert {len(text[start:end].split()) for (_, end), (start, _) in pairwise(spans)} == {3}
    assert max(len(text[start:end].split()) for start, end in spans) <= 30


def test_text_that_repeats_itself_is_not_cut_into_crumbs():
    assert min(len(chunk.split()) for chunk in chunks_of("Same again.\n\n" * 2000, 40)) >= 10


def test_an_edit_changes_only_the_chunks_near_it():
    chance, changed = random.Random(0), []
    paragraphs = [paragraph(chance, 5) for _ in range(60)]
    before = set(chunks_of("\n\n".join(paragraphs), 64))
    for at, old in enumerate(paragraphs):
        new = paragraph(chance, 5)
        for edit in ([f"{old} One more sentence."], [new], [new, old], []):
            text = "\n\n".join([*paragraphs[:at], *edit, *paragraphs[at + 1 :]])
            changed.append(len(set(chunks_of(text, 64)) - before))
    assert max(changed) <= 3
    assert len(before) < len(paragraphs) * 2 / 3


def test_no_chunk_is_cut_by_the_model_even_after_a_prefix(minilm):
    text = "unbelievably" * 9 + " " + "日本語の文です。" * 60 + "\n\n" + "counterrevolutionaries " * 200
    plan = minilm.plan(TextRequest(text), chunk=256, stable_chunks=True, prefix="passage: un")
    assert "".join(text[slice(*part.span)] for part in plan.parts).replace(" ", "") == "".join(text.split())
    assert not any(part.is_truncated for part in plan.parts)
    assert minilm.answer(TextRequest(" \n"), chunk=8, stable_chunks=True)[0].code is ErrorCode.EMPTY_INPUT
