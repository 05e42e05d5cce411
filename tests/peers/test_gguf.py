"""GGUF files against llama.cpp, which also quantises them. It comes from `make .peers/llama.cpp/.installed`."""

import os
import shutil
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
import pytest
import tokenizers
from transformers import LlamaTokenizer, PreTrainedTokenizerFast

from ovbatch_worker.engines.base import LanguageTask
from ovbatch_worker.engines.device import Device
from ovbatch_worker.engines.loader import ModelEngines
from ovbatch_worker.models.cache import prepare
from ovbatch_worker.models.tokenizer import Tokenizer
from tests.peers.tiny_models import PROMPTS, run, save_tiny
from tests.support.gguf_files import llama3_divisors, write_gguf
from tests.support.tiny_models import tiny_llama

SERVER = shutil.which("llama-server", path=os.pathsep.join([".peers/llama.cpp/bin", os.environ["PATH"]]))
pytestmark = pytest.mark.skipif(not SERVER, reason="llama.cpp is not installed")

# K-quants have blocks of 256 weights.
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_key_value_heads": 2, "head_dim": 64}
LINEAR = {"llama.rope.scaling.type": "linear", "llama.rope.scaling.factor": 4.0}
CASES = {
    **{name: ("llama", {}, {}, name) for name in ("F16", "Q8_0", "Q4_0", "Q5_1", "Q4_K_M", "Q2_K", "IQ4_XS")},
    "llama 3": ("llama", {}, {"tensors": {"rope_freqs.weight": llama3_divisors(64, 10_000, 8)}}, "Q6_K"),
    "linear rope, biases": ("llama", {"attention_bias": True}, {"metadata": LINEAR}, "Q5_K_M"),
    "qwen2": ("qwen2", {}, {}, "Q4_K_M"),
    "qwen3": ("qwen3", {"head_dim": 128, "tie_word_embeddings": True}, {}, "Q4_K_M"),
}
TEXTS = [
    "The keeper's diary says that IT'S raining, and we'LL see why.",
    "In 1987 he counted 1234567 ships (or 3.14159 a day),  12 of them ¾ full.",
    "def add(a, b):\n\treturn a + b\r\n\n\n    print(add(x_1, y))   ",
    "Grüße aus 東京, привет, naïve café 🦀!!!\n",
    " <s>the end</s> of the<think>line</think>",
]


@contextmanager
def llama_cpp(file):
    """In float32 throughout, on a socket beside the file."""
    socket = file.with_name("server.sock")
    options = ["--threads", "1", "--flash-attn", "off", "-ctk", "f32", "-ctv", "f32", "--ctx-size", "256", "-np", "1"]
    command = [SERVER, "--model", file, "--host", socket, "--offline", "--no-warmup", "--log-disable", *options]
    client = httpx.Client(transport=httpx.HTTPTransport(uds=str(socket)), timeout=60)
    with subprocess.Popen(command) as server, client:
        try:
            while not socket.exists() or client.get("http://localhost/health").status_code != 200:
                assert server.poll() is None
                time.sleep(0.05)
            yield lambda path, **body: client.post(f"http://localhost/{path}", json=body).raise_for_status().json()
        finally:
            server.kill()
            socket.unlink(missing_ok=True)


def quantize(source, target, quantisation):
    program = Path(SERVER).with_name("llama-quantize")
    subprocess.run([program, "--allow-requantize", source, target, quantisation, "1"], check=True, capture_output=True)
    return target


def assert_scores_alike(file, cache, prompts):
    """llama.cpp rounds the activations that meet quantised weights, so it runs its own unpacking of them."""
    with llama_cpp(quantize(file, file.with_name("unpacked.gguf"), "F32")) as post:
        answers = [
            post("completion", prompt=p, n_predict=1, n_probs=20, cache_prompt=False, grammar='root ::= "a"')
            for p in prompts
        ]
    tasks, expected = [], []
    for prompt, answer in zip(prompts, answers, strict=True):
        for likely in answer["completion_probabilities"][0]["top_logprobs"]:
            tasks.append(LanguageTask((*prompt, likely["id"]), score_from=len(prompt)))
            expected.append(likely["logprob"])
    outcomes = run(ModelEngines(prepare(str(file), cache), Device(cache_gb=0.05)), tasks)
    np.testing.assert_allclose([outcome.scores[0].logprob for outcome in outcomes], expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("case", CASES)
def test_logprobs_are_those_of_llama_cpp(case, tmp_path_factory):
    model_type, options, extras, quantisation = CASES[case]
    folder = tmp_path_factory.mktemp("gguf")
    checkpoint = Path(save_tiny(folder / "model", model_type, **WIDE | options))
    file = quantize(write_gguf(checkpoint, folder / "f32.gguf", **extras), folder / "model.gguf", quantisation)
    assert_scores_alike(file, folder / "cache", PROMPTS)


def trained_tokenizer(*, is_byte_level):
    """Trained on whole lines, so that its merges cross every place where a pre-tokenizer could split."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    specials, alphabet = ["<s>", "</s>"], tokenizers.pre_tokenizers.ByteLevel.alphabet() if is_byte_level else []
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=len(alphabet) + 180, initial_alphabet=alphabet)
    if is_byte_level:
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.train_from_iterator(TEXTS[:4], trainer)
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    else:
        backend.train_from_iterator([text.replace(" ", "▁") for text in TEXTS[:3]], trainer)
        learned = sorted(backend.get_vocab(), key=backend.token_to_id)
        pieces = [*specials, "<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *learned]
        tokenizer = LlamaTokenizer(vocab={piece: token for token, piece in enumerate(pieces)}, merges=[])
    tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer


@pytest.mark.parametrize("pre", ["gpt-2", "smollm", "llama-bpe", "qwen2", "deepseek-r1-qwen", None])
def test_tokens_are_those_of_llama_cpp(pre, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    checkpoint = tiny_llama(folder / "model", tokenizer=trained_tokenizer(is_byte_level=bool(pre)), vocab_size=512)
    file = write_gguf(checkpoint, folder / "model.gguf", pre=pre)
    with llama_cpp(file) as post:
        expected = [post("tokenize", content=text, add_special=True)["tokens"] for text in TEXTS]
    assert list(map(Tokenizer(prepare(str(file), folder / "cache")).encode, TEXTS)) == expected
