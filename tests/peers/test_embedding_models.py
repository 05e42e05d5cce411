"""Embedding models, real and tiny, against sentence-transformers."""

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer
from transformers import AutoModel, AutoModelForMaskedLM

from ovbatch_worker.models.cache import prepare
from ovbatch_worker.models.prepared import GRAPH_FILE
from ovbatch_worker.models.tokenizer import Tokenizer
from tests.peers.tiny_models import ENCODERS, GEMMA3, embed, randomise, save_tiny
from tests.support.real_models import MINILM
from tests.support.tiny_models import byte_tokenizer, compiled

TEXTS = [
    "The harbour was quiet before dawn.",
    "The harbour was LOUD before noon, too",
    "  Spaces around it, and a\nline break. ",
    "Привет, как твои дела сегодня?",
    "東京は日本の首都です。",
    "مرحبا بالعالم 🙂 naïve café",
    "A sentence that goes on, and is then repeated. " * 80,
]


def assert_agrees(source, cache):
    model = prepare(source, cache)
    reference = SentenceTransformer(source, device="cpu", model_kwargs={"dtype": torch.float32})
    assert (model.max_length, model.width) == (reference.max_seq_length, reference.get_embedding_dimension())
    for text in TEXTS:
        expected = reference.preprocess([text])["input_ids"][0].tolist()
        assert Tokenizer(model).encode_to_embed(text) == (tuple(expected), len(expected) == model.max_length)
    ours, theirs = embed(model, TEXTS), reference.encode(TEXTS, batch_size=1)
    cosines = (ours * theirs).sum(axis=1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
    assert cosines.min() > 0.9999
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4)
    return model


@pytest.mark.parametrize(
    "name",
    [
        MINILM,
        "sentence-transformers/all-mpnet-base-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "intfloat/e5-small-v2",
        "FacebookAI/xlm-roberta-base",
        "answerdotai/ModernBERT-base",
    ],
)
def test_a_published_model_agrees(name, tmp_path, capsys):
    assert_agrees(name, tmp_path)
    assert "optimum" not in capsys.readouterr().err


FAMILIES = ENCODERS | {
    "embeddinggemma": ("gemma3_text", GEMMA3 | {"use_bidirectional_attention": True, "sliding_window": 64}),
    "gemma 3": ("gemma3_text", GEMMA3),
    "mistral": ("mistral", {"num_key_value_heads": 2, "sliding_window": 16}),
    "phi-3": ("phi3", {}),
    "gpt-neox": ("gpt_neox", {}),
}


@pytest.mark.parametrize("case", FAMILIES)
def test_each_family_agrees_alone_and_in_a_batch(case, tmp_path, capsys):
    model_type, options = FAMILIES[case]
    body = Transformer(save_tiny(tmp_path / "body", model_type, auto_class=AutoModel, **options), max_seq_length=200)
    SentenceTransformer(modules=[body, Pooling(64, "mean")]).save(str(tmp_path / "model"), create_model_card=False)
    graph = compiled(assert_agrees(str(tmp_path / "model"), tmp_path / "cache").folder / GRAPH_FILE)
    assert "optimum" not in capsys.readouterr().err
    tokens = np.random.default_rng(0).integers(2, 258, (3, 150))
    lengths = [150, 3, 40]
    batch = graph([tokens, (np.arange(150) < np.array(lengths)[:, None]).astype(np.int64)])[0]
    for row, length, vector in zip(tokens, lengths, batch, strict=True):
        alone = graph([row[None, :length], np.ones((1, length), np.int64)])[0][0]
        np.testing.assert_allclose(vector, alone, rtol=0, atol=1e-4)


@pytest.mark.parametrize("mode", [*Pooling.POOLING_MODES, ("max", "cls")], ids=str)
def test_each_pooling_agrees(mode, tmp_path):
    body = Transformer(save_tiny(tmp_path / "body", "bert", auto_class=AutoModel), max_seq_length=100)
    SentenceTransformer(modules=[body, Pooling(64, mode)]).save(str(tmp_path / "model"), create_model_card=False)
    assert_agrees(str(tmp_path / "model"), tmp_path / "cache")


@pytest.mark.parametrize(
    ("model_type", "options"),
    [("bert", {"dtype": torch.float16}), ("qwen3", {"num_key_value_heads": 2, "head_dim": 32}), ("gpt2", {})],
)
def test_dense_layers_and_prompts_agree_on_each_kind_of_body(model_type, options, tmp_path):
    body = Transformer(save_tiny(tmp_path / "body", model_type, auto_class=AutoModel, **options))
    activations = [torch.nn.Sigmoid(), torch.nn.ReLU(), torch.nn.GELU(), torch.nn.SiLU(), None]
    dense = [
        Dense(64, 24, use_residual=True),
        *(Dense(24, 24, activation_function=f, bias=bool(f), use_residual=bool(f)) for f in activations),
    ]
    prompts = {"query": "query: ", "document": "passage: "}
    modules = [body, Pooling(64, "lasttoken"), *map(randomise, dense), Normalize()]
    whole = SentenceTransformer(modules=modules, prompts=prompts, default_prompt_name="query")
    whole.save(str(tmp_path / "model"), create_model_card=False)
    model = assert_agrees(str(tmp_path / "model"), tmp_path / "cache")
    assert (model.prompts, model.default_prompt) == (prompts, "query: ")


def test_a_plain_bert_checkpoint_is_pooled_by_its_mean(tmp_path):
    assert_agrees(save_tiny(tmp_path / "model", "bert", auto_class=AutoModelForMaskedLM), tmp_path / "cache")


FLAT = (
    "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}"
    "{{ task }}{{ mood }}{% if add_generation_prompt %}<s>so{% endif %}"
)
STRUCTURED = "{% for m in messages %}{{ m.role }}:{{ m.content[0].text }}</s>{% endfor %}"
PROMPTS = {"prompts": {"query": "Ask: ", "document": ""}}


@pytest.mark.parametrize(
    ("template", "body_settings", "settings"),
    [
        (None, {}, {"truncate_dim": 10}),
        (None, {}, {"truncate_dim": 1000}),
        (None, {"query_length": 12, "document_length": 120, "max_seq_length": 50}, {}),
        (None, {"query_length": 12, "processing_kwargs": {"text": {"max_length": 20}}}, PROMPTS),
        (None, {"processing_kwargs": {"text": {"max_length": 20}, "common": {"max_length": 30}}}, {}),
        (FLAT, {"query_length": 60}, PROMPTS),
        (FLAT, {"processing_kwargs": {"chat_template": {"add_generation_prompt": True, "mood": "calm"}}}, {}),
        (FLAT, {"processing_kwargs": {"chat_template": {"restore_suffix": False, "max_length": 40}}}, {}),
        (STRUCTURED, {}, PROMPTS | {"default_prompt_name": "query"}),
    ],
    ids=range(9),
)
def test_saved_settings_agree(template, body_settings, settings, tmp_path):
    folder = save_tiny(tmp_path / "body", "qwen3", auto_class=AutoModel, num_key_value_heads=2, head_dim=32)
    byte_tokenizer(chat_template=template).save_pretrained(folder)
    modules = [Transformer(folder, **body_settings), Pooling(64, ("lasttoken", "mean")), Normalize()]
    SentenceTransformer(modules=modules, **settings).save(str(tmp_path / "model"), create_model_card=False)
    model = prepare(str(tmp_path / "model"), tmp_path / "cache")
    reference = SentenceTransformer(str(tmp_path / "model"), device="cpu")
    assert model.width == reference.get_embedding_dimension()
    direct_requests = {None: reference.encode, "query": reference.encode_query, "document": reference.encode_document}
    for name, encode in direct_requests.items():
        np.testing.assert_allclose(embed(model, TEXTS, name), encode(TEXTS, batch_size=1), rtol=0, atol=1e-4)
