"""Times the harness's stock `local-completions` backend on `ovbatch serve`, beside its `hf` backend, on 5-shot MMLU.

python -m benchmarks.harness_over_rest --data DIR
"""

import argparse
import logging
from functools import partial
from pathlib import Path

from benchmarks.api import serving
from benchmarks.harness import WORKLOADS, Contender
from benchmarks.timing import first_rows, side_by_side
from tests.models import SMOLLM


def over_rest(contender: Contender, batch_size: int, concurrency: int) -> float:
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    # A new server each time, since one that is kept remembers the prefixes that it has scored.
    with serving(SMOLLM) as server:
        url = f"{server.url}/v1/completions"
        return contender.seconds(
            LocalCompletionsAPI(url, model=SMOLLM, batch_size=batch_size, num_concurrent=concurrency)
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of score-mmlu-5shot.jsonl")
    parser.add_argument("--rows", type=int, default=WORKLOADS["mmlu-5shot"])
    parser.add_argument("--clients", nargs="+", default=["16x4", "1x1"], help="each is BATCH_SIZExCONCURRENCY")
    parser.add_argument("--hf-batch-size", type=int, default=8, help="benchmarks.harness finds the best")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()

    from lm_eval.models.huggingface import HFLM

    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    hf = HFLM(SMOLLM, device="cpu", dtype="float32", batch_size=options.hf_batch_size)
    hf.get_model_info = dict  # it asks the Hub for a commit, after each run
    rows = first_rows(options.data / "score-mmlu-5shot.jsonl", options.rows)
    theirs, ours = Contender(rows), {client: Contender(rows) for client in options.clients}
    runs = {client: partial(over_rest, ours[client], *map(int, client.split("x"))) for client in ours}
    timings = side_by_side({**runs, "hf": partial(theirs.seconds, hf)}, options.repeats)
    print(f"hf at batch size {options.hf_batch_size}: {timings['hf']}, {theirs.metrics}")
    for client, contender in ours.items():
        gap = max(abs(our[0] - their[0]) for our, their in zip(contender.answers, theirs.answers, strict=True))
        assert contender.metrics == theirs.metrics, contender.metrics
        ratio = timings["hf"].median / timings[client].median
        print(f"local-completions at {client}: {timings[client]}, {ratio:.1f} times as fast, at most {gap:.1e} apart")


if __name__ == "__main__":
    main()
