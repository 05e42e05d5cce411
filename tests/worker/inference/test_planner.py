"""What is settled between a request and the engines: lengths, token ids, and the kind of model."""

import numpy as np
import pytest

from ovbatch_core.domain.requests import CompletionRequest, EmbeddingRequest, Sampling
from ovbatch_core.errors import ErrorCode
from ovbatch_core.protocol.openai.endpoints import EMBEDDINGS

LONG = list(range(10, 210))  # the tiny model has 128 positions


@pytest.mark.parametrize(
    ("row", "code", "words"),
    [
        ({"prompt": LONG}, ErrorCode.CONTEXT_LENGTH_EXCEEDED, "has 200 tokens and the model takes 128"),
        ({"prompt": LONG[:100], "max_tokens": 29}, ErrorCode.CONTEXT_LENGTH_EXCEEDED, "lower max_tokens to 28"),
        ({"context": LONG[:129], "continuation": [5]}, ErrorCode.CONTEXT_LENGTH_EXCEEDED, "--truncate"),
        ({"prompt": [5, 320]}, ErrorCode.INVALID_TOKEN, "320"),
        ({"prompt": [-1]}, ErrorCode.INVALID_TOKEN, "-1"),
        ({"prompt": "a", "logit_bias": {"999": 1}}, ErrorCode.INVALID_TOKEN, "logit_bias"),
        ({"context": "h", "continuation": "e"}, ErrorCode.EMPTY_INPUT, "merges"),
        ({"messages": [{"role": "user", "content": "Hi"}]}, ErrorCode.UNSUPPORTED_BY_MODEL, "chat template"),
    ],
)
def test_a_row_that_the_model_cannot_take_fails_by_name(tiny, row, code, words):
    (error,) = tiny.rows(row)
    assert error.code is code
    assert words in error.message


def test_the_whole_context_can_be_used(tiny):
    scored, generated = tiny.rows(
        {"context": LONG[:128], "continuation": [5]}, {"prompt": LONG[:100], "max_tokens": 28, "ignore_eos": True}
    )
    assert (scored.truncated, scored.prompt_tokens, generated.completion_tokens) == (False, 129, 28)


def test_a_default_limit_shrinks_to_fit_the_context(tiny):
    (result,) = tiny.rows({"prompt": LONG[:120], "ignore_eos": True})
    assert (result.completion_tokens, result.generations[0].finish_reason, result.truncated) == (8, "length", False)


@pytest.mark.parametrize(("side", "kept"), [("left", LONG[-120:]), ("right", LONG[:120])])
def test_truncation_cuts_the_side_that_is_named_and_marks_the_row(tiny, side, kept):
    options = {"max_tokens": 8, "ignore_eos": True}
    cut, whole = tiny.rows({"prompt": LONG, **options}, {"prompt": kept, **options}, truncate=side)
    assert (cut.truncated, whole.truncated) == (True, False)
    assert cut.generations == whole.generations
    tail = list(range(9))
    cut, whole = tiny.rows(*({"context": head, "continuation": tail} for head in (LONG, kept)), truncate=side)
    assert (cut.truncated, whole.truncated) == (True, False)
    assert cut.likelihoods == whole.likelihoods


def test_the_wrong_kind_of_model_names_what_would_work(tiny, minilm):
    assert "/v1/completions" in tiny.answer(EmbeddingRequest(("a",)))[0].message
    assert "/v1/embeddings" in minilm.rows({"prompt": "a"})[0].message
    assert "--dimensions" in tiny.rows({"text": "a"}, defaults={"dimensions": 8})[0].message


def vectors(results):
    return np.array([np.frombuffer(vector, "<f4") for result in results for vector in result.vectors])


def test_a_texts_vector_does_not_depend_on_its_batch(minilm):
    rows = [{"text": "word " * length + "end"} for length in (1, 20, 21, 22, 23, 3, 200, 20)]
    alone = vectors(minilm.rows(row)[0] for row in rows)
    assert vectors(minilm.rows(*rows)) == pytest.approx(alone, abs=1e-5)


def test_token_ids_a_prefix_and_dimensions_do_what_they_say(minilm):
    (whole,) = vectors(minilm.rows({"text": "query: a cat"}))
    assert vectors(minilm.rows({"text": "a cat"}, prefix="query: "))[0] == pytest.approx(whole, abs=1e-6)
    body = minilm.post(EMBEDDINGS, input=[minilm.tokenizer.encode("query: a cat")], dimensions=10)
    assert body["data"][0]["embedding"] == pytest.approx(whole[:10] / np.linalg.norm(whole[:10]), abs=1e-5)
    assert "384" in minilm.answer(EmbeddingRequest(("a",), dimensions=385))[0].message
    assert "--prefix" in minilm.rows({"text": "a"}, prompt_name="query")[0].message


def test_an_error_names_the_limit_as_the_row_did(tiny):
    (error,) = tiny.answer(
        CompletionRequest((tuple(LONG[:100]),), Sampling(max_tokens=29, max_tokens_field="max_completion_tokens"))
    )
    assert '"max_completion_tokens" is 29' in error.message
    assert "lower max_completion_tokens to 28" in error.message
