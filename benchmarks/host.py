"""What ovbatch's own code costs, beside release 1: whole commands on models that cost almost nothing, and on one row.

python -m benchmarks.host --data DIR [--copies 20] [--repeats 3] [--parts scoring generation embedding start-up]
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.million_rows import RELEASE_1, Version, check_out
from benchmarks.timing import first_rows, side_by_side
from tests.support.real_models import MINILM, SMOLLM

PARTS = ("scoring", "generation", "embedding", "start-up")
_ROWS_OF_A_COPY = 300


def free_language_model(folder: Path) -> Path:
    """One layer of width 16, with SmolLM2's tokenizer."""
    from transformers import AutoTokenizer

    from tests.support.tiny_models import tiny_llama

    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    return tiny_llama(folder, tokenizer=tokenizer, vocab_size=len(tokenizer), max_position_embeddings=8192, **sizes)


def free_embedder(folder: Path) -> Path:
    from tests.support.tiny_models import tiny_embedder

    return tiny_embedder(folder)


def copies(path: Path, field: str, count: int) -> list[dict]:
    """Each copy begins with its own number, so its rows share as much as the file's do, and no more."""
    rows = first_rows(path, _ROWS_OF_A_COPY)
    return [
        row | {"id": f"{copy}-{number}", field: f"{copy}. {row[field]}"}
        for copy in range(count)
        for number, row in enumerate(rows)
    ]


def jobs(options: argparse.Namespace, folder: Path) -> Iterator[tuple[str, list[dict], list[object]]]:
    """Each job's name, rows and flags."""
    data, count, parts = options.data, options.copies, options.parts
    language = free_language_model(folder / "language") if {"scoring", "generation"} & set(parts) else None
    if "scoring" in parts:
        yield "MMLU 5-shot", copies(data / "score-mmlu-5shot.jsonl", "context", count), ["--model", language]
    if "generation" in parts:
        rows = copies(data / "generate-gsm8k-5shot.jsonl", "prompt", -(-count // 4))
        yield "GSM8K 5-shot, 32 tokens", rows, ["--model", language, "--max-tokens", 32]
    if "embedding" in parts:
        rows = copies(data / "embed-stsb.jsonl", "text", 10 * count)
        yield "STS-B", rows, ["--model", free_embedder(folder / "embedder")]
    if "start-up" in parts:
        yield "To score", [{"context": "The capital of France is", "continuation": " Paris"}], ["--model", SMOLLM]
        yield "To generate", [{"prompt": "The capital of France is"}], ["--model", SMOLLM, "--max-tokens", 8]
        yield "To embed", [{"text": "The capital of France is Paris."}], ["--model", MINILM]


def seconds(version: Version, command: list[object]) -> float:
    return version.command("run", *command)[1].seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="the folder of the standard workloads")
    parser.add_argument("--copies", type=int, default=20, help=f"of MMLU's {_ROWS_OF_A_COPY} rows")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="ovbatch-") as name:
        folder = Path(name)
        now = Version(Path(__file__).parent.parent, folder / "home")
        release_1 = Version(check_out(RELEASE_1, folder / "release-1"), folder / "home-1")
        for job, rows, flags in jobs(options, folder):
            command = [path := folder / "rows.jsonl", *flags, "-o", folder / "results.parquet"]
            path.write_text(json.dumps(rows[0]))
            for version in (now, release_1):
                seconds(version, command)  # prepares the model, and compiles the modules
            path.write_text("\n".join(map(json.dumps, rows)))
            runs = {"now": partial(seconds, now, command), "release 1": partial(seconds, release_1, command)}
            new, old = side_by_side(runs, options.repeats).values()
            print(f"{job}, {len(rows):,} rows: {new}; release 1 {old}; {old.median / new.median:.2f} times as fast")


if __name__ == "__main__":
    main()
