"""A GGUF file gives the model that it was converted from, or one line that says why not."""

import numpy as np
import pytest

from ovbatch_core.errors import ModelError
from ovbatch_worker.models.cache import list_prepared, prepare, remove_prepared
from ovbatch_worker.models.gguf import weights
from ovbatch_worker.models.tokenizer import Tokenizer
from tests.support.gguf_files import llama3_divisors, write_gguf
from tests.support.random_llama import LLAMA_1B
from tests.support.tiny_models import byte_tokenizer, logits, sentencepiece_tokenizer, tiny_llama

TEXT = "the cat's 12 hats,  the café 🦀\n"


def refusal(source, cache):
    with pytest.raises(ModelError) as raised:
        prepare(str(source), cache)
    assert "\n" not in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize("quantisation", ["F32", "BF16"])
def test_a_lossless_file_gives_the_logits_of_its_checkpoint(tmp_path, cache, quantisation):
    checkpoint = tiny_llama(tmp_path / "llama", rope_scaling=LLAMA_1B["rope_scaling"], max_position_embeddings=16384)
    divisors = {"rope_freqs.weight": llama3_divisors(16, 500_000, 32)}
    file = write_gguf(checkpoint, tmp_path / "llama.gguf", quantisation, tensors=divisors)
    expected = logits(prepare(str(checkpoint), cache))
    np.testing.assert_allclose(logits(prepare(str(file), cache)), expected, rtol=0, atol=1e-5)


def test_a_large_model_is_stored_in_16_bits(tmp_path, cache, monkeypatch):
    file = write_gguf(tiny_llama(tmp_path / "llama", intermediate_size=64), tmp_path / "llama.gguf", "Q8_0")
    whole = prepare(str(file), cache)
    monkeypatch.setattr(weights, "LARGE_PARAMETER_COUNT", 0)
    halved = prepare(str(file), tmp_path / "other")
    sizes = [(model.folder / "openvino_model.bin").stat().st_size for model in (whole, halved)]
    assert sizes[1] < 0.6 * sizes[0]
    np.testing.assert_allclose(logits(halved), logits(whole), rtol=0, atol=0.01)


@pytest.mark.parametrize(("tokenizer", "pre"), [(byte_tokenizer, "gpt-2"), (sentencepiece_tokenizer, None)])
def test_the_tokenizer_and_the_chat_template_come_from_the_file(tmp_path, cache, tokenizer, pre):
    original = tokenizer()
    original.add_tokens(["<|im_end|>"], special_tokens=True)
    original.chat_template = "{{ bos_token }}{{ messages[0].content }}<|im_end|>"
    file = write_gguf(tiny_llama(tmp_path / "llama", tokenizer=original), tmp_path / "llama.gguf", pre=pre)
    model = prepare(str(file), cache)
    assert Tokenizer(model).encode(TEXT) == original.encode(TEXT)
    assert Tokenizer(model).render_chat([{"role": "user", "content": "hi"}]) == "<s>hi<|im_end|>"
    assert model.end_tokens == set(original.convert_tokens_to_ids(["</s>", "<|im_end|>"]))


def test_a_file_with_no_suffix_is_listed_and_removed(checkpoint, tmp_path, cache):
    file = write_gguf(checkpoint, tmp_path / "sha256-0123")
    prepare(str(file), cache)
    assert [entry.source for entry in list_prepared(cache)] == [str(file)]
    assert remove_prepared(str(file), cache) > 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"metadata": {"general.architecture": "rwkv7"}}, "architecture rwkv7, and GGUF works for llama"),
        ({"metadata": {"split.count": 3}}, "one of 3 parts; join them"),
        ({"metadata": {"llama.expert_count": 8}}, "sets llama.expert_count to 8"),
        ({"metadata": {"llama.pooling_type": 3}}, "sets llama.pooling_type to 3"),
        ({"metadata": {"llama.rope.dimension_count": 8}}, "sets llama.rope.dimension_count to 8"),
        ({"metadata": {"llama.block_count": None}}, "lacks llama.block_count"),
        ({"metadata": {"tokenizer.ggml.model": "t5"}}, "tokenizer of the kind t5"),
        ({"metadata": {"tokenizer.ggml.pre": None}}, "lacks tokenizer.ggml.pre"),
        ({"pre": "default"}, "pre-tokenizer default, and ovbatch knows gpt-2"),
        ({"tensors": {"blk.0.attn_q_norm.weight": np.ones(16, np.float32)}}, "tensor blk.0.attn_q_norm.weight"),
        ({"tensors": {"rope_freqs.weight": np.arange(1, 9, dtype=np.float32)}}, "other factors than Llama 3"),
        ({"tensors": {"output_norm.weight": np.full(32, np.nan, np.float32)}}, "output_norm.weight holds NaN"),
        ({"tensors": {"output_norm.weight": None}}, "lacks model.norm.weight"),
    ],
)
def test_nothing_is_guessed(checkpoint, tmp_path, cache, changes, message):
    assert message in refusal(write_gguf(checkpoint, tmp_path / "llama.gguf", **changes), cache)


@pytest.mark.parametrize("length", [0, 10, 1000, -100])
def test_a_file_that_was_cut_short_is_named(checkpoint, tmp_path, cache, length):
    file = write_gguf(checkpoint, tmp_path / "llama.gguf")
    file.write_bytes(file.read_bytes()[:length])
    assert f"{file} is cut short or is not GGUF" in refusal(file, cache)


def test_a_folder_of_gguf_files_lists_them(tmp_path, cache):
    for name in ("q4.gguf", "q8.gguf"):
        (tmp_path / name).touch()
    assert refusal(tmp_path, cache).endswith(f"name one as {tmp_path}/FILE: q4.gguf, q8.gguf")


def test_a_mistyped_file_is_not_looked_for_on_the_hub(cache):
    assert "there is no file" in refusal("models/lama.gguf", cache)
