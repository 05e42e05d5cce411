"""Embeddings follow the sentence-transformers files, on a ready graph whose hidden states are a table."""

import re

import numpy as np
import openvino as ov
import openvino.opset15 as op
import pytest

from ovbatch_core.domain.jobs import JobOptions
from ovbatch_core.domain.requests import TextRequest
from ovbatch_core.errors import ModelError
from ovbatch_worker.inference.planner import Planner
from ovbatch_worker.models.architectures import layers
from ovbatch_worker.models.architectures.weights import write_tensors
from ovbatch_worker.models.cache import prepare
from ovbatch_worker.models.prepared import GRAPH_FILE
from ovbatch_worker.models.tokenizer import Tokenizer
from tests.support.tiny_models import VOCABULARY_SIZE, byte_tokenizer, compiled, write_json

TABLE = np.random.default_rng(0).standard_normal((VOCABULARY_SIZE, 8), np.float32)
TEXTS = [[5, 6, 7, 8], [9, 10]]


@pytest.fixture
def encoder(tmp_path):
    folder = tmp_path / "encoder"
    inputs = [layers.token_input(name) for name in ("input_ids", "attention_mask", "token_type_ids")]
    states = op.gather(op.constant(TABLE), op.add(inputs[0], inputs[2]), 0)
    graph = ov.Model([layers.named(states, "last_hidden_state")], inputs)
    config = {"model_type": "bert", "architectures": ["BertModel"], "vocab_size": VOCABULARY_SIZE}
    write_json(folder / "config.json", config)
    ov.save_model(graph, folder / "openvino_model.xml", compress_to_fp16=False)
    byte_tokenizer().save_pretrained(folder)
    return folder


def add_modules(folder, **modules):
    listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (name, settings) in enumerate(modules.items(), 1):
        listed.append({"path": f"{index}_{name}", "type": f"sentence_transformers.models.{name}"})
        write_json(folder / f"{index}_{name}" / "config.json", settings)
    write_json(folder / "modules.json", listed)


def embed(model):
    padded = np.array([[5, 6, 7, 8], [9, 10, 0, 0]])
    return compiled(model.folder / GRAPH_FILE)({"input_ids": padded, "attention_mask": np.sign(padded)})[0]


@pytest.mark.parametrize(
    ("settings", "pool"),
    [
        ({"pooling_mode_cls_token": True}, lambda states: states[0]),
        ({"pooling_mode_mean_tokens": True}, lambda states: states.mean(0)),
        ({"pooling_mode_lasttoken": True}, lambda states: states[-1]),
        ({"pooling_mode": "max"}, lambda states: states.max(0)),
        ({"pooling_mode": "mean_sqrt_len_tokens"}, lambda states: states.sum(0) / len(states) ** 0.5),
        ({"pooling_mode": "weightedmean"}, lambda states: np.average(states, 0, range(1, len(states) + 1))),
        ({"pooling_mode": ["mean", "cls"]}, lambda states: np.concatenate([states.mean(0), states[0]])),
    ],
)
def test_pooling_ignores_the_padding(encoder, cache, settings, pool):
    add_modules(encoder, Pooling=settings)
    np.testing.assert_allclose(embed(prepare(str(encoder), cache)), [pool(TABLE[t]) for t in TEXTS], atol=1e-6)


def test_without_the_files_the_mean_is_taken_and_that_is_said(encoder, cache, capsys):
    np.testing.assert_allclose(embed(prepare(str(encoder), cache)), [TABLE[t].mean(0) for t in TEXTS], atol=1e-6)
    assert "the mean of its tokens" in capsys.readouterr().err


def test_a_dense_layer_and_normalisation_follow_the_pooling(encoder, cache):
    dense = {"bias": True, "activation_function": "torch.nn.modules.activation.Tanh"}
    add_modules(encoder, Pooling={"pooling_mode": "cls"}, Dense=dense, Normalize={})
    weight, bias = TABLE[100:103], TABLE[103, :3]
    write_tensors(encoder / "2_Dense" / "model.safetensors", {"linear.weight": weight, "linear.bias": bias})
    model = prepare(str(encoder), cache)
    expected = np.tanh(TABLE[[5, 9]] @ weight.T + bias)
    np.testing.assert_allclose(embed(model), expected / np.linalg.norm(expected, axis=1)[:, None], atol=1e-6)
    assert (model.kind, model.width, model.kv_values_per_token) == ("embedding", 3, 0)


def test_a_modules_folder_may_have_any_name_and_other_folders_do_not_count(encoder, cache):
    write_json(encoder / "modules.json", [{"path": "pool", "type": "sentence_transformers.models.Pooling"}])
    write_json(encoder / "pool" / "config.json", {"pooling_mode": "cls"})
    model = prepare(str(encoder), cache)
    np.testing.assert_allclose(embed(model), TABLE[[5, 9]], atol=1e-6)
    write_json(encoder / "checkpoint-500" / "config.json", {})
    assert prepare(str(encoder), cache).fingerprint == model.fingerprint


def test_prompts_length_and_lower_casing_are_read(encoder, cache):
    add_modules(encoder, Pooling={})
    prompts = {"query": "query: ", "document": "passage: "}
    write_json(encoder / "config_sentence_transformers.json", {"prompts": prompts, "default_prompt_name": "query"})
    write_json(encoder / "sentence_bert_config.json", {"max_seq_length": 3, "do_lower_case": True})
    model = prepare(str(encoder), cache)
    assert (model.prompts, model.default_prompt, model.max_length) == (prompts, "query: ", 3)
    tokenizer, abc = Tokenizer(model), tuple(byte_tokenizer().encode("abc"))
    assert (tokenizer.encode_to_embed("ABC"), tokenizer.encode_to_embed("ABCD")) == ((abc, False), (abc, True))


@pytest.mark.parametrize(
    ("modules", "message"),
    [
        ({"LSTM": {}}, "module LSTM"),
        ({"Pooling": {"pooling_mode": "median"}}, "pools by median"),
        ({"Pooling": {"include_prompt": False}}, "leaves its prompt out"),
        ({"Pooling": {}, "Dense": {}}, "2_Dense has no model.safetensors"),
    ],
)
def test_an_unknown_step_is_refused(encoder, cache, modules, message):
    add_modules(encoder, **modules)
    with pytest.raises(ModelError, match=message):
        prepare(str(encoder), cache)


def test_truncate_dim_cuts_the_normalised_vector(encoder, cache):
    add_modules(encoder, Pooling={"pooling_mode": "cls"}, Normalize={})
    write_json(encoder / "config_sentence_transformers.json", {"truncate_dim": 3})
    model, first = prepare(str(encoder), cache), TABLE[[5, 9]]
    assert model.width == 3
    np.testing.assert_allclose(embed(model), (first / np.linalg.norm(first, axis=1)[:, None])[:, :3], atol=1e-6)


def test_a_text_goes_through_the_template_and_a_cut_query_keeps_its_end(encoder, cache):
    saved = byte_tokenizer(chat_template="{% for m in messages %}{{ m.role }}:{{ m.content }}</s>{% endfor %}")
    saved.save_pretrained(encoder)
    add_modules(encoder, Pooling={})
    body = {"modality_config": {"message": {"format": "flat"}}, "query_length": 8}
    write_json(encoder / "sentence_bert_config.json", body)
    model = prepare(str(encoder), cache)

    def tokens(**options):
        plan = Planner(model, Tokenizer(model), JobOptions(**options)).plan(TextRequest("abcd"), "row")
        return saved.decode(list(plan.parts[0].tokens))

    assert tokens(prefix="Find") == "system:Find</s>user:abcd</s>"
    assert (tokens(prompt_name="document"), tokens(prompt_name="query")) == ("user:abcd</s>", "user:ab</s>")


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"processing_kwargs": {"text": {"padding": "max_length"}}}, "processing_kwargs.text.padding"),
        ({"processing_kwargs": {"common": {"stride": 2}}}, "processing_kwargs.common.stride"),
        ({"modality_config": {"text": {"method_output_name": "pooler_output"}}}, "text.method_output_name"),
        ({"modality_config": {"image": {}}}, "modality_config"),
        ({"modality_config": {"message": {"format": "flat"}}}, "no chat template"),
        ({"query_expansion": {"length": 32}}, "query_expansion"),
    ],
)
def test_a_setting_that_cannot_be_followed_is_refused_by_name(encoder, cache, settings, name):
    write_json(encoder / "sentence_bert_config.json", settings)
    with pytest.raises(ModelError, match=name):
        prepare(str(encoder), cache)


def test_an_unknown_setting_draws_a_warning(encoder, cache, capsys):
    add_modules(encoder, Pooling={"sharpness": 2, "word_embedding_dimension": 8})
    write_json(encoder / "config_sentence_transformers.json", {"whiten": True, "similarity_fn_name": "dot"})
    prepare(str(encoder), cache)
    warned = re.findall(r'does not know "(\w+)" in (\S+),', capsys.readouterr().err)
    assert warned == [("sharpness", "1_Pooling/config.json"), ("whiten", "config_sentence_transformers.json")]
