"""A model that cannot be used gets one line that says why, and nothing is guessed."""

import re

import pytest

from ovbatch_core.errors import ModelError
from ovbatch_worker.models.cache import list_prepared, prepare
from ovbatch_worker.models.convert import optimum, quantize
from tests.support.tiny_models import TINY_LLAMA, byte_tokenizer, write_json

PART = "model-00002-of-00003.safetensors"


@pytest.fixture(autouse=True)
def without_extras(monkeypatch):
    for module in (optimum, quantize):
        monkeypatch.setattr(module, "find_spec", lambda name: None)


def refusal(source, cache, **options):
    with pytest.raises(ModelError) as raised:
        prepare(str(source), cache, **options)
    assert "\n" not in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "RoPE of type dynamic"),
        ({"partial_rotary_factor": 0.5}, "RoPE on a part of each head"),
        ({"hidden_act": "relu2"}, "the activation relu2"),
        ({"model_type": "qwen2", "layer_types": ["chunked_attention"] * 2}, "layers of type chunked_attention"),
        ({"model_type": "olmo2"}, "the architecture olmo2"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantised weights"),
        ({"is_causal": False}, "attention in both directions"),
    ],
)
def test_what_no_builder_knows_needs_the_convert_extra(checkpoint, cache, changes, cause):
    write_json(checkpoint / "config.json", TINY_LLAMA | changes)
    assert re.search(rf"uses {cause}.*pip install 'ovbatch\[convert\]'", refusal(checkpoint, cache))
    assert list_prepared(cache) == []


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["LlamaForTokenClassification"]}, "is a LlamaForTokenClassification"),
        ({"architectures": None}, 'add "architectures"'),
        ({"model_type": "t5", "architectures": ["T5ForConditionalGeneration"]}, "causal language model"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 50.0}, "cannot cap attention scores"),
        ({"model_type": "novel"}, "transformers does not know"),
        ({"num_hidden_layers": 3}, "lacks model.layers.2."),
        ({"tie_word_embeddings": False}, "lacks lm_head.weight"),
        ({"vocab_size": 400}, "weights belong to its config.json"),
    ],
)
def test_a_config_that_does_not_suit(checkpoint, cache, changes, message):
    write_json(checkpoint / "config.json", TINY_LLAMA | changes)
    assert message in refusal(checkpoint, cache)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("config.json", "has no config.json"),
        ("tokenizer.json", "has no tokenizer"),
        ("model*", "holds no weights"),
        (PART, f"lacks its part {PART}"),
    ],
)
def test_a_missing_file_is_named(checkpoint, cache, pattern, message):
    for path in checkpoint.glob(pattern):
        path.unlink()
    assert message in refusal(checkpoint, cache)


@pytest.mark.parametrize("file", [PART, "config.json"])
def test_a_file_that_was_cut_short_is_named(checkpoint, cache, file):
    (checkpoint / file).write_bytes((checkpoint / file).read_bytes()[:-100])
    assert f"{checkpoint / file} is" in refusal(checkpoint, cache)


def test_a_mistyped_path_is_not_looked_for_on_the_hub(tmp_path, cache):
    assert "is not a folder; name" in refusal(tmp_path / "lama", cache)


def test_a_cache_that_cannot_be_written_is_named(checkpoint, cache):
    cache.write_text("a file")
    assert f"{cache} is writable" in refusal(checkpoint, cache)


def test_int4_needs_its_extra(checkpoint, cache):
    assert "pip install 'ovbatch[compress]'" in refusal(checkpoint, cache, precision="int4")


def test_a_models_own_code_does_not_run_unasked(checkpoint, cache, tmp_path):
    (checkpoint / "novel.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    own = {"model_type": "novel", "auto_map": {"AutoConfig": "novel.Config"}}
    write_json(checkpoint / "config.json", TINY_LLAMA | own)
    assert "--trust-remote-code" in refusal(checkpoint, cache)
    assert not (tmp_path / "ran").exists()


def test_a_saved_reranker_is_a_language_model_only_if_it_compares_yes_and_no(checkpoint, cache):
    (tokenizer := byte_tokenizer()).add_tokens(["yes", "no"])
    tokenizer.save_pretrained(checkpoint)
    yes, no = tokenizer.convert_tokens_to_ids(["yes", "no"])
    write_json(checkpoint / "modules.json", [{"path": "1_LogitScore", "type": "sentence_transformers.LogitScore"}])
    write_json(checkpoint / "1_LogitScore" / "config.json", {"true_token_id": yes, "false_token_id": no})
    assert prepare(str(checkpoint), cache).kind == "language"
    write_json(checkpoint / "1_LogitScore" / "config.json", {"true_token_id": 5, "false_token_id": no})
    assert 'other tokens than "yes" and "no"' in refusal(checkpoint, cache)
