"""Writes tests/worker/engines/genai/lfm2.zip: a tiny random LFM2 as an OpenVINO IR, and transformers' greedy tokens.

    python -m tests.peers.hybrid_reference

optimum-intel exports LFM2 only with transformers 5.4 or earlier, so install that version first.
"""

import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from ovbatch_worker.models.convert.optimum import export
from ovbatch_worker.models.progress import Progress
from tests.peers.tiny_models import load_reference, save_tiny
from tests.support.tiny_models import byte_tokenizer

SIZES = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1, "block_auto_adjust_ff_dim": False}
LAYERS = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
TEXT = np.random.default_rng(0).integers(2, 258, 200).tolist()
# Prompts that repeat, extend and branch from each other, and together take several steps.
PROMPTS = [TEXT[:1], TEXT[:7], TEXT[:64], TEXT[:64], TEXT, *(TEXT[:100] + TEXT[n : 3 * n] for n in range(1, 9))]


@torch.no_grad()
def continuation(model, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(model(torch.tensor([tokens]), use_cache=False).logits[0, -1].argmax()))
    return tokens[len(prompt) :]


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        source = save_tiny(Path(scratch, "model"), "lfm2", **SIZES, **LAYERS)
        folder = export("lfm2", "its layers", Path(source), "language", Progress("lfm2"), trust_remote_code=False)
        byte_tokenizer().save_pretrained(folder)
        model = load_reference(source)
        # They end at different steps, so a state is handed on while others are in use.
        cases = [(prompt, continuation(model, prompt, 6 + number % 5)) for number, prompt in enumerate(PROMPTS)]
        (folder / "greedy.json").write_text(json.dumps(cases))
        shutil.make_archive("tests/worker/engines/genai/lfm2", "zip", folder)
