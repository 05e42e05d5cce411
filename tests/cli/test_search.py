"""Reranking and classifying, from a file to its results and its summary."""

import math

import pyarrow.parquet as pq
import pytest

from tests.api.serving import line
from tests.reference import TOLERANCE, stored_reference
from tests.reference.search_cases import DOCUMENTS, LONG_PAIRS, QUERY, REVIEWS
from tests.support.command_line import parse_jsonl
from tests.support.real_models import MS_MARCO, SST2

EXPECTED = stored_reference("search")
SCORES = pytest.approx(EXPECTED["scores"], abs=TOLERANCE)


def test_rows_are_reranked_and_graded_and_a_bad_one_costs_only_itself(cli):
    rows = [
        {"query": QUERY, "documents": DOCUMENTS, "right": [0, 1, 3, 0]},
        {"query": QUERY, "documents": DOCUMENTS, "right": 0},
        {"query": QUERY, "documents": DOCUMENTS, "right": [0, 0, 0, 0]},
        dict(zip(("query", "document"), LONG_PAIRS[0], strict=True)),
        {"query": QUERY, "documents": []},
        {"prompt": "Hello"},
    ]
    done = cli("run", cli.write(rows), "-m", MS_MARCO, "--gold-column", "right", "-o", "out.parquet", status=3)
    graded, by_index, ungraded, long, empty, wrong = pq.read_table(cli.folder / "out.parquet").to_pylist()
    assert (graded["scores"], graded["ranking"], graded["truncated"]) == (SCORES, [1, 3, 2, 0], False)
    ndcgs = [(1 + 3 / math.log2(4)) / (3 + 1 / math.log2(3)), 1 / math.log2(5)]
    assert [graded["ndcg"], by_index["ndcg"], ungraded["ndcg"]] == [*map(pytest.approx, ndcgs), None]
    assert f"nDCG@10 {sum(ndcgs) / 2:.4f}, MRR 0.6250, over 2 rows" in done.stderr
    assert "1 row whose gold cannot be used" in done.stderr
    assert (long["score"], long["truncated"]) == (pytest.approx(EXPECTED["long_pairs"][0], abs=TOLERANCE), True)
    assert (empty["error_code"], wrong["error_code"]) == ("empty_input", "unsupported_by_model")


def test_vllms_batch_lines_run(cli):
    pairs = {"query": QUERY, "documents": DOCUMENTS}
    rows = [
        *(line(url, url, **pairs) for url in ("/rerank", "/v1/rerank", "/v2/rerank")),
        line("a", "/score", text_1=QUERY, text_2=DOCUMENTS),
        line("b", "/classify", input=["a", "b"]),
    ]
    *reranked, scored, classified = (
        each["response"]["body"] for each in parse_jsonl(cli("run", cli.write(rows), "-m", MS_MARCO).stdout)
    )
    assert [[each["index"] for each in body["results"]] for body in reranked] == [[1, 3, 2, 0]] * 3
    assert [each["score"] for each in scored["data"]] == SCORES
    assert [(each["label"], each["num_classes"]) for each in classified["data"]] == [("LABEL_0", 1)] * 2


def test_texts_get_the_labels_and_probabilities_of_transformers(cli):
    golds = ["positive", "negative", 0, "NEGATIVE"]
    rows = [{"text": text, "label": gold} for text, gold in zip(REVIEWS, golds, strict=True)]
    cli("run", cli.write(rows), "-m", SST2, "--gold-column", "label", "-o", "out.parquet")
    results = pq.read_table(cli.folder / "out.parquet").to_pylist()
    for result, expected in zip(results, EXPECTED["probabilities"], strict=True):
        assert result["probabilities"] == pytest.approx(expected, abs=1e-4)
        assert (result["label"], result["confidence"]) == max(result["probabilities"].items(), key=lambda one: one[1])
    assert [result["correct"] for result in results] == [True, True, False, True]
    assert [result["truncated"] for result in results] == [False, False, False, True]
    (job,) = cli.jobs()
    assert (job["endpoint"], job["accuracy"]["value"]) == ("/v1/classify", 0.75)
    assert job["confusion"] == {"NEGATIVE": {"NEGATIVE": 2, "POSITIVE": 1}, "POSITIVE": {"POSITIVE": 1}}
