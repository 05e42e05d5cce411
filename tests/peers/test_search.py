"""Rerankers and classifiers against sentence-transformers, transformers and scikit-learn, live."""

import json

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder
from sklearn.metrics import ndcg_score
from transformers import AutoModelForSequenceClassification

from tests.peers.search_reference import classified, live_reference
from tests.peers.tiny_models import save_tiny
from tests.reference import TOLERANCE, stored_reference
from tests.reference.search_cases import DOCUMENTS, LONG_PAIRS, QUERY
from tests.support.real_models import MS_MARCO
from tests.support.tiny_models import byte_tokenizer

TEXTS = ["a", "the keeper counted the ships", "and then it rained for a week, or perhaps for two"]


# transformers itself makes the deprecated call, for a BERT tokenizer that is saved as a vocab.txt.
@pytest.mark.filterwarnings("ignore:.*WordPiece.__init__ will not create from files:DeprecationWarning:transformers.*")
def test_the_stored_values_are_the_live_ones():
    stored = stored_reference("search")
    for name, values in live_reference().items():
        assert values == [pytest.approx(value, abs=5e-4) for value in stored[name]]


def test_scores_and_ndcg_of_a_published_cross_encoder(cli):
    documents = [*DOCUMENTS, LONG_PAIRS[0][1], *(f"Fact {number} about bees." for number in range(10))]
    relevances = [number * 7 % 4 for number in range(len(documents))]
    (row,) = cli.run([{"query": QUERY, "documents": documents, "gold": relevances}], MS_MARCO, "--gold-column=gold")
    expected = CrossEncoder(MS_MARCO, device="cpu").predict([(QUERY, document) for document in documents])
    assert np.abs(row["scores"] - expected).max() < TOLERANCE
    assert row["ndcg"] == pytest.approx(ndcg_score([relevances], [expected], k=10))


_RERANKER_TEMPLATE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: {{ messages[0].content }}\n<Query>: {{ messages[-2].content }}\n"
    "<Document>: {{ messages[-1].content }}"
    "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>{{ '\\n\\n' }}"
)


def test_a_language_model_that_cross_encoder_saved(cli, tmp_path):
    source = save_tiny(tmp_path / "tiny", "qwen3", num_key_value_heads=2, head_dim=16, max_position_embeddings=512)
    tokenizer = byte_tokenizer(chat_template=_RERANKER_TEMPLATE)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>", "yes", "no"])
    tokenizer.save_pretrained(source)
    prompts = {"prompts": {"query": "Find the ships"}, "default_prompt_name": "query"}
    reference = CrossEncoder(source, device="cpu", activation_fn=torch.nn.Identity(), **prompts)
    reference.save(str(tmp_path / "saved"))
    (row,) = cli.run([{"query": QUERY, "documents": TEXTS}], tmp_path / "saved")
    assert np.abs(row["scores"] - reference.predict([(QUERY, text) for text in TEXTS])).max() < TOLERANCE


def tiny_classifier(folder, model_type="bert", **options):
    return save_tiny(folder / "tiny", model_type, auto_class=AutoModelForSequenceClassification, **options)


def test_a_multi_label_head(cli, tmp_path):
    model = tiny_classifier(tmp_path, num_labels=5, problem_type="multi_label_classification")
    expected = classified(model, TEXTS)
    above = [sorted(label for label, p in each.items() if p >= 0.5) for each in expected]
    assert 0 < len(above[0]) < 5
    golds = [json.dumps(above[0]), above[1], sorted(expected[2].keys() - above[2])]
    rows = [{"text": text, "gold": gold} for text, gold in zip(TEXTS, golds, strict=True)]
    results = cli.run(rows, model, "--gold-column=gold")
    assert [row["probabilities"] for row in results] == [pytest.approx(each, abs=1e-4) for each in expected]
    assert [(row["labels"], row["correct"]) for row in results] == list(zip(above, [True, True, False], strict=True))


@pytest.mark.parametrize(
    ("model_type", "outputs", "problem"), [("bert", 1, "regression"), ("bert", 3, "regression"), ("llama", 1, None)]
)
def test_a_head_that_gives_scores(cli, tmp_path, model_type, outputs, problem):
    model = tiny_classifier(tmp_path, model_type, num_labels=outputs, problem_type=problem)
    results = cli.run([{"text": text} for text in TEXTS], model)
    found = [row["label_scores"] if outputs > 1 else {"LABEL_0": row["score"]} for row in results]
    assert found == [pytest.approx(each, abs=1e-4) for each in classified(model, TEXTS)]
