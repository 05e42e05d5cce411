"""The graphs and settings of sequence classifiers, real and tiny, against transformers and CrossEncoder."""

import json

import numpy as np
import pytest
import torch
from scipy import special
from sentence_transformers import CrossEncoder
from transformers import AutoModelForSequenceClassification, AutoTokenizer, pipeline

from ovbatch_core.errors import ModelError
from ovbatch_worker.models.cache import prepare
from ovbatch_worker.models.prepared import GRAPH_FILE
from tests.peers.tiny_models import ENCODERS, GEMMA3, save_tiny
from tests.support.tiny_models import byte_tokenizer, compiled

ACTIVATIONS = {"identity": lambda x: x, "sigmoid": special.expit, "softmax": lambda x: special.softmax(x, -1)}
# The padding token is 1. One text has it inside, and one ends in it.
TEXTS = [[*np.random.default_rng(n).integers(2, 258, n).tolist()] for n in (1, 7, 200)] + [[5, 1, 9, 8], [5, 9, 1]]
BUILT = ENCODERS | {
    "modernbert, mean": ("modernbert", {"local_attention": 16, "classifier_pooling": "mean", "classifier_bias": True}),
    "llama": ("llama", {}),
    "llama without a padding token": ("llama", {"pad_token_id": None}),
    "mistral": ("mistral", {"num_key_value_heads": 2, "sliding_window": 16}),
    "qwen3": ("qwen3", {"num_key_value_heads": 2, "head_dim": 32}),
    "phi-3": ("phi3", {}),
    "gemma 3": ("gemma3_text", GEMMA3),
    "gpt2": ("gpt2", {}),
    "gpt-neox": ("gpt_neox", {}),
}
EXPORTED = {"exported encoder": ("electra", {}), "exported decoder": ("llama", {"hidden_act": "relu2"})}


def save_classifier(folder, model_type, *, has_segments=True, **options):
    save_tiny(folder, model_type, auto_class=AutoModelForSequenceClassification, **{"num_labels": 3} | options)
    names = ["input_ids", "attention_mask", *["token_type_ids"] * has_segments]
    byte_tokenizer(model_input_names=names).save_pretrained(folder)
    return str(folder)


def logits(graph, texts, segments):
    """Of one batch, padded with another token than the model's own."""
    rows = {"input_ids": texts, "token_type_ids": segments, "attention_mask": [[1] * len(text) for text in texts]}
    longest = max(map(len, texts))
    inputs = {name: np.array([row + [0] * (longest - len(row)) for row in each]) for name, each in rows.items()}
    return graph(inputs)["logits"]


@pytest.mark.parametrize("case", BUILT | EXPORTED)
@torch.no_grad()
def test_logits_agree_alone_and_in_a_batch(case, tmp_path, capsys):
    model_type, options = (BUILT | EXPORTED)[case]
    has_segments = model_type in ("bert", "electra")
    source = save_classifier(tmp_path / "model", model_type, has_segments=has_segments, **options)
    graph = compiled(prepare(source, tmp_path / "cache").folder / GRAPH_FILE)
    assert ("optimum" in capsys.readouterr().err) == (case in EXPORTED)
    reference = AutoModelForSequenceClassification.from_pretrained(source, dtype=torch.float32)
    segments = [[int(index > 2) for index in range(len(text))] for text in TEXTS]
    for text, segment, in_batch in zip(TEXTS, segments, logits(graph, TEXTS, segments), strict=True):
        given = {"token_type_ids": torch.tensor([segment])} if has_segments else {}
        expected = reference(torch.tensor([text]), **given).logits[0]
        np.testing.assert_allclose(in_batch, expected, rtol=0, atol=1e-4)
        np.testing.assert_allclose(logits(graph, [text], [segment])[0], expected, rtol=0, atol=1e-4)


def test_an_exported_decoder_that_cannot_find_a_texts_end_is_refused(tmp_path):
    source = save_classifier(tmp_path / "model", "llama", hidden_act="relu2", pad_token_id=None)
    with pytest.raises(ModelError, match=r"padding token|pad_token_id"):
        prepare(source, tmp_path / "cache")


def assert_scores_agree(source, cache, texts):
    model, tokenizer = prepare(source, cache), AutoTokenizer.from_pretrained(source)
    graph = compiled(model.folder / GRAPH_FILE)

    def raw(*columns):
        encoded = tokenizer(*columns, return_token_type_ids=True, truncation=True, max_length=model.max_length)
        return logits(graph, encoded["input_ids"], encoded["token_type_ids"])

    cross_encoder = CrossEncoder(source, device="cpu")
    assert model.max_length == cross_encoder.max_seq_length
    expected = cross_encoder.predict(list(zip(texts, texts[::-1], strict=True))).reshape(len(texts), -1)
    np.testing.assert_allclose(ACTIVATIONS[model.pair_activation](raw(texts, texts[::-1])), expected, rtol=0, atol=1e-4)

    classified = pipeline("text-classification", source, top_k=None)(
        texts, truncation=True, max_length=model.max_length
    )
    for ours, theirs in zip(ACTIVATIONS[model.activation](raw(texts)), classified, strict=True):
        by_label = {each["label"]: each["score"] for each in theirs}
        assert dict(zip(model.labels, ours, strict=True)) == pytest.approx(by_label, abs=1e-4)


SENTENCES = ["How many live in Berlin?", "A dull, slow film.", "It goes on and on. " * 150, "Berlin has 3.5M people."]


@pytest.mark.parametrize(
    "name", ["cross-encoder/ms-marco-MiniLM-L6-v2", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"]
)
@pytest.mark.filterwarnings("ignore:.*WordPiece.__init__")  # from transformers, for a model with only a vocab.txt
def test_a_published_model_agrees(name, tmp_path):
    assert_scores_agree(name, tmp_path, SENTENCES)


@pytest.mark.parametrize(
    "options",
    [
        {"id2label": {2: "c", 0: "b", 1: "a"}},
        {"num_labels": 1, "has_segments": False},
        {"problem_type": "multi_label_classification", "sbert_ce_default_activation_function": "torch.nn.Sigmoid"},
        {
            "problem_type": "regression",
            "num_labels": 1,
            "sentence_transformers": {"activation_fn": "torch.nn.Identity"},
        },
    ],
    ids=range(4),
)
def test_labels_and_activations_agree(options, tmp_path):
    assert_scores_agree(save_classifier(tmp_path / "model", "bert", **options), tmp_path / "cache", SENTENCES)


def test_a_saved_cross_encoder_keeps_its_length_and_activation_and_is_refused_with_a_prompt(tmp_path):
    body, source = save_classifier(tmp_path / "body", "bert", num_labels=1), tmp_path / "model"
    CrossEncoder(body, max_length=40, activation_fn=torch.nn.Identity()).save(str(source), create_model_card=False)
    assert_scores_agree(str(source), tmp_path / "cache", SENTENCES)

    file = source / "config_sentence_transformers.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"prompts": {"a": "Ask: "}, "default_prompt_name": "a"}))
    with pytest.raises(ModelError, match="sets default_prompt_name to 'a'"):
        prepare(str(source), tmp_path / "cache")
