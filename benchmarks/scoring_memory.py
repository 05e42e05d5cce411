"""Measures the memory that a worker takes to score a long prompt with 20 alternatives for each token. Linux only.

python -m benchmarks.scoring_memory
"""

import argparse
import json
import os
import random
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.jobs import RESULTS_FILE, run_job, warm_workers
from ovbatch_core.settings import Settings
from ovbatch_worker.models.cache import prepare

ALTERNATIVES = 20
_EXTRA_CACHE_TOKENS = 128


def score(home: Path, model: str, prompt: list[int]) -> None:
    run_job(home, model, [{"prompt": prompt, "echo": True, "max_tokens": 0, "logprobs": ALTERNATIVES}], {"home": home})


def reset_peak(pid: int) -> float:
    """Returns the megabytes that are resident now."""
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    return peak(pid)


def peak(pid: int) -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) * 1024 / 1e6


def check(logprobs: dict[str, Any], tokens: int) -> None:
    assert len(logprobs["token_logprobs"]) == tokens
    assert all(len(alternatives) >= ALTERNATIVES for alternatives in logprobs["top_logprobs"][1:])


@contextmanager
def loaded_engine(home: Path, model: str, cache_mb: float) -> Iterator[int]:
    """The id of a worker's engine process, once it has scored a few tokens."""
    flags = ["--cache-gb", str(cache_mb / 1000)]
    with warm_workers(model, [flags], {"home": str(home)}, lambda: score(home, model, list(range(8)))) as (worker,):
        (runner,) = worker.children()
        yield runner.pid


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=8000)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        settings = Settings(home=Path(name))
        model = prepare(options.model, settings.model_cache)
        prompt = random.Random(0).choices(range(model.vocabulary_size), k=options.tokens)
        token_mb = model.kv_values_per_token * 4 / 1e6
        # The model is measured with next to no cache, and the prompt gets one that just holds it. So the cache is
        # taken off once, whether or not its unused blocks are resident.
        with loaded_engine(settings.home, options.model, _EXTRA_CACHE_TOKENS * token_mb) as engine:
            loaded = reset_peak(engine)
        cache = options.tokens * token_mb
        with loaded_engine(settings.home, options.model, cache + _EXTRA_CACHE_TOKENS * token_mb) as engine:
            reset_peak(engine)
            idle = reset_peak(os.getpid())
            score(settings.home, options.model, prompt)
            scoring, writing = peak(engine), peak(os.getpid())
        check(json.loads((settings.home / RESULTS_FILE).read_bytes())["logprobs"], options.tokens)

    print(f"the engine process with the model loaded: {loaded:,.0f} MB")
    print(f"its peak on {options.tokens:,} tokens: {scoring:,.0f} MB, of which their cache is {cache:,.0f}")
    print(f"beyond the model and the cache: {scoring - loaded - cache:,.0f} MB")
    print(f"the process that writes the results grew by {writing - idle:,.0f} MB")


if __name__ == "__main__":
    main()
