"""Runs the largest allowed row of each kind through `ovbatch run`, and stops any that takes over 2 GB.

python -m benchmarks.heavy_rows [KIND ...]

The models are random and tiny, with a token for nearly every byte, so what is measured is the cost of the row.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import tokenizers
from transformers import PreTrainedTokenizerFast

from tests.support.random_llama import LLAMA_1B, write_llama

CAP_BYTES = 2e9
ROW_CHARACTERS = 16_000_000
POSITIONS = 2048
TINY = LLAMA_1B | {
    "vocab_size": 320,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "max_position_embeddings": POSITIONS,
    "rope_scaling": None,
    "eos_token_id": 0,
}


@dataclass(frozen=True)
class Case:
    model: str
    row: dict[str, Any]
    flags: tuple[str, ...] = ()
    error: str | None = None


def cases(characters: int) -> dict[str, Case]:
    text = ("The keeper counted 12 ships. " * (characters // 29))[: characters - 1000]
    left, right = ("--truncate", "left"), ("--truncate", "right")
    inputs = [f"{index} {text[: len(text) // 2048 - 10]}" for index in range(2048)]
    choices = [f" {index}" for index in range(2048)]
    return {
        "embedding": Case("embedder", {"text": text}),
        "inputs": Case("embedder", {"custom_id": "a", "url": "/v1/embeddings", "body": {"input": inputs}}),
        "chunks": Case("embedder", {"text": text}, ("--chunk", "256")),
        "refused": Case("language", {"prompt": text}, error="context_length_exceeded"),
        "prompt": Case("language", {"prompt": text, "max_tokens": 4}, right),
        "chat": Case("language", {"messages": [{"role": "user", "content": text}], "max_tokens": 4}, left),
        "choices": Case("language", {"context": text[:-20_000], "choices": choices}, left),
        "n": Case("language", {"prompt": text, "max_tokens": 16, "n": 128, "temperature": 1}, left),
        "echo": Case("language", {"prompt": text, "max_tokens": 1, "n": 23, "echo": True, "logprobs": 20}, left),
        "perplexity": Case("language", {"text": text}),
    }


def write_models(folder: Path) -> None:
    pieces = ["</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: token for token, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    template = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    tokenizer: Any = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=template)
    for name in ("language", "embedder"):
        write_llama(folder / name, TINY, seed=0)
        tokenizer.save_pretrained(folder / name)
    (folder / "embedder" / "1_Pooling").mkdir()
    files = {
        "modules.json": [{"path": "1_Pooling", "type": "Pooling"}],
        "1_Pooling/config.json": {"pooling_mode": ["mean"] * 15},  # the widest vectors that the chunks may have
        "sentence_bert_config.json": {"max_seq_length": 256},
    }
    for name, content in files.items():
        (folder / "embedder" / name).write_text(json.dumps(content))


def peak_bytes(case: Case, folder: Path) -> int:
    """The most that the command and its children had resident together, looked at 20 times a second."""
    source, target = folder / "row.jsonl", folder / "result.jsonl"
    source.write_text(json.dumps(case.row))
    target.unlink(missing_ok=True)
    arguments = ["run", source, "--model", folder / case.model, "-o", target, "--cache-gb", "0.05", *case.flags]
    places = {"OVBATCH_HOME": tempfile.mkdtemp(dir=folder), "OVBATCH_MODEL_CACHE": str(folder / "cache")}
    with (folder / "log").open("w") as log:
        command = [sys.executable, "-m", "ovbatch", *arguments]
        run = psutil.Popen(command, env=os.environ | places, stdout=log, stderr=subprocess.STDOUT)
    peak = 0
    while run.poll() is None:
        with suppress(psutil.NoSuchProcess):
            family = [*run.children(recursive=True), run]
            peak = max(peak, sum(process.memory_info().rss for process in family))
            if peak > CAP_BYTES:
                for process in family:
                    process.kill()
        time.sleep(0.05)
    if peak <= CAP_BYTES:
        said = (folder / "log").read_text()
        assert run.returncode == (3 if case.error else 0), said
        assert (case.error or "") in said, said
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", help="all, if none is named")
    parser.add_argument("--characters", type=int, default=ROW_CHARACTERS)
    options = parser.parse_args()
    known, peaks = cases(options.characters), []
    with tempfile.TemporaryDirectory() as name:
        write_models(Path(name))
        for kind in options.kinds or known:
            peaks.append(peak_bytes(known[kind], Path(name)))
            print(f"{kind}: {peaks[-1] / 1e9:.2f} GB{', stopped' if peaks[-1] > CAP_BYTES else ''}", flush=True)
    sys.exit(max(peaks) > CAP_BYTES)


if __name__ == "__main__":
    main()
