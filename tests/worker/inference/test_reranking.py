"""Cross-encoders and language models score pairs, for plain rows and for the endpoints."""

import math

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from ovbatch_core.domain.requests import ClassifyRequest, CompletionRequest, RerankRequest, Sampling
from ovbatch_core.errors import ErrorCode, RowError
from ovbatch_core.protocol.openai.endpoints import CLASSIFY, RERANK, SCORE
from ovbatch_worker.inference.parts.pairs import cross_encoder_parts
from ovbatch_worker.models.tokenizer import BACKEND_FILE
from tests.reference import TOLERANCE, stored_reference
from tests.reference.search_cases import DOCUMENTS, LONG_PAIRS, QUERY

EXPECTED = stored_reference("search")
REQUEST = RerankRequest((QUERY,), tuple(DOCUMENTS))


@pytest.fixture(scope="module")
def library(ms_marco):
    return tokenizers.Tokenizer.from_file(str(ms_marco.engines.model.folder / BACKEND_FILE))


def test_scores_are_those_of_cross_encoder_and_cut_pairs_are_marked(ms_marco):
    short, *long = ms_marco.answer(REQUEST, *(RerankRequest((query,), (text,)) for query, text in LONG_PAIRS))
    assert short.relevances == pytest.approx(EXPECTED["scores"], abs=TOLERANCE)
    assert [each.relevances[0] for each in long] == pytest.approx(EXPECTED["long_pairs"], abs=TOLERANCE)
    assert [each.truncated for each in (short, *long)] == [False, True, True, True, True]


def assert_cut_like_the_library(ms_marco, library, query, document, max_length, side):
    library.enable_truncation(max_length, direction=side)
    expected = library.encode(query, document)
    (part,) = cross_encoder_parts(RerankRequest((query,), (document,)), ms_marco.tokenizer, max_length, side, "")
    assert (list(part.tokens), list(part.tasks[0].token_types)) == (expected.ids, expected.type_ids)
    assert part.is_truncated == bool(expected.overflowing)


@given(st.integers(1, 20), st.integers(0, 20), st.integers(5, 30), st.sampled_from(["left", "right"]))
def test_pairs_are_cut_as_the_tokenizers_library_cuts_them(ms_marco, library, first, second, max_length, side):
    query, document = " ".join(map(str, range(first))), " ".join(map(str, range(50, 50 + second)))
    assert_cut_like_the_library(ms_marco, library, query, document, max_length, side)


@pytest.mark.parametrize("words", [(6000, 5900), (5900, 6000), (3, 6000)])
def test_so_are_texts_that_are_tokenised_in_pieces(ms_marco, library, words):
    query, document = "international " * words[0], "understanding " * words[1]
    assert_cut_like_the_library(ms_marco, library, query, document, 512, "right")


def test_a_language_model_weighs_yes_against_no_and_computes_the_query_once(smollm):
    lengths = [len(part.tokens) for part in smollm.plan(REQUEST).parts]
    (result,) = smollm.answer(REQUEST)
    assert result.relevances == pytest.approx(EXPECTED["yes_against_no"], abs=TOLERANCE)
    # What each document adds to the prompt of the empty one, and the few tokens that close the prompt.
    assert smollm.computed_tokens <= min(lengths) + sum(length - min(lengths) + 16 for length in lengths[::2])


def test_a_prompt_that_the_client_wrote_is_not_wrapped_again(smollm):
    asked = RerankRequest(("why",), ("because",), instruction="Find reasons")
    yes, _ = smollm.plan(asked).parts
    prompt = b"".join(map(smollm.tokenizer.token_bytes, yes.tokens[:-1])).decode()
    assert "<Instruct>: Find reasons\n<Query>: why\n<Document>: because<|im_end|>" in prompt
    query, marker, document = prompt.partition("<Document>:")
    assert smollm.plan(RerankRequest((query,), (marker + document,))).parts[0].tokens == yes.tokens


def test_a_language_model_cuts_only_the_document(smollm):
    whole, _ = smollm.plan(RerankRequest(("why",), ("one two three four",))).parts
    cut, _ = smollm.plan(RerankRequest(("why",), ("one two three four five",), max_length=len(whole.tokens) - 1)).parts
    assert (cut.tokens, cut.is_truncated, whole.is_truncated) == (whole.tokens, True, False)
    (error,) = smollm.answer(RerankRequest(("why " * 200,), ("because",), max_length=200))
    assert error.code is ErrorCode.CONTEXT_LENGTH_EXCEEDED


def test_a_request_for_another_kind_of_model_is_refused(ms_marco, minilm, tiny):
    completion, classify = CompletionRequest(("a",), Sampling(max_tokens=1)), ClassifyRequest(("a",))
    errors = [
        *ms_marco.answer(completion, RerankRequest(("a",), ("b",), instruction="c")),
        *minilm.answer(REQUEST, classify),
        *tiny.answer(REQUEST, classify),
    ]
    assert [error.code for error in errors] == [ErrorCode.UNSUPPORTED_BY_MODEL] * 6


def test_so_is_a_pair_that_cross_encoder_would_put_through_a_chat_template(ms_marco, monkeypatch):
    monkeypatch.setattr(ms_marco.tokenizer, "has_chat_template", True)
    assert "chat template" in str(*ms_marco.answer(REQUEST))


def test_rerank_gives_the_best_first_with_their_documents(ms_marco):
    body = ms_marco.post(RERANK, query=QUERY, documents=[{"text": text} for text in DOCUMENTS], top_n=2)
    scores = [pytest.approx(score, abs=TOLERANCE) for score in EXPECTED["scores"]]
    assert body["results"] == [
        {"index": index, "relevance_score": scores[index], "document": {"text": DOCUMENTS[index]}} for index in (1, 3)
    ]
    bare = ms_marco.post(RERANK, query=QUERY, documents=DOCUMENTS, return_documents=False)["results"]
    assert [list(each) for each in bare] == [["index", "relevance_score"]] * 4


@pytest.mark.parametrize("limit", [{"max_tokens_per_doc": 2}, {"truncate_prompt_tokens": 6}])
def test_a_request_can_set_a_lower_length(ms_marco, limit):
    cut = ms_marco.post(RERANK, query="honey", documents=["bees make honey daily"], **limit)
    short = ms_marco.post(RERANK, query="honey", documents=["bees make"])
    assert cut["results"][0]["relevance_score"] == pytest.approx(short["results"][0]["relevance_score"], abs=1e-4)
    assert (cut["truncated"], cut["usage"]) == (True, short["usage"])


@pytest.mark.parametrize("names", [("queries", "documents"), ("text_1", "text_2")])
@pytest.mark.parametrize("queries", [QUERY, [QUERY] * 4])
def test_score_keeps_the_order_of_the_documents(ms_marco, names, queries):
    data = ms_marco.post(SCORE, **dict(zip(names, (queries, DOCUMENTS), strict=True)))["data"]
    assert [each["index"] for each in data] == [0, 1, 2, 3]
    assert [each["score"] for each in data] == pytest.approx(EXPECTED["scores"], abs=TOLERANCE)


def test_classify_gives_logits_without_the_activation(ms_marco):
    (usual,), (raw,) = (ms_marco.post(CLASSIFY, input="a", use_activation=flag)["data"] for flag in (True, False))
    assert usual["probs"] == [pytest.approx(1 / (1 + math.exp(-raw["probs"][0])))]


@pytest.mark.parametrize(
    ("endpoint", "body", "message"),
    [
        (RERANK, {"query": "a", "documents": []}, '"documents" is empty'),
        (RERANK, {"query": "a", "documents": ["b", {"title": "c"}]}, r'"documents\[1\]" .* must be text'),
        (RERANK, {"query": "a", "documents": ["b"], "rank_fields": ["title"]}, 'has no field "rank_fields"'),
        (RERANK, {"query": "a", "documents": ["b"], "truncate_prompt_tokens": 4}, "no room for a pair"),
        (SCORE, {"text_1": ["a", "b"], "text_2": ["c", "d", "e"]}, "one query, or one for each document"),
        (SCORE, {"text_1": "a", "queries": "b", "text_2": "c"}, "keep one of them"),
    ],
)
def test_bad_requests_say_what_is_wrong(ms_marco, endpoint, body, message):
    with pytest.raises(RowError, match=message):
        ms_marco.post(endpoint, **body)
