"""Times the harness's request calls on ovbatch, beside its `hf` backend at that one's best batch size.

python -m benchmarks.harness --data DIR
"""

import argparse
import logging
import os
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.timing import first_rows, side_by_side
from ovbatch.harness.lm import OvbatchLM

WORKLOADS = {"hellaswag": 50, "arc-easy": 100, "mmlu-5shot": 30}
TOLERANCE_PER_TOKEN = 1e-3


class Contender:
    """Evaluates rows through the harness, and keeps the last run's answers."""

    def __init__(self, rows: Sequence[dict[str, Any]]) -> None:
        self._rows = list(rows)
        self.requests: list[Any] = []
        self.answers: list[tuple[float, bool]] = []
        self.metrics: dict[str, float] = {}

    def seconds(self, model: Any) -> float:
        from lm_eval import simple_evaluate
        from lm_eval.api.instance import Instance
        from lm_eval.tasks import TaskManager

        answer, spent = model.loglikelihood, []
        # It ends either backend's start-up, and shares no prefix with a workload.
        answer([Instance("loglikelihood", {}, ("~ Warming", " up"), 0)])

        def timed(requests: list[Any]) -> list[tuple[float, bool]]:
            started = time.perf_counter()
            self.requests, self.answers = requests, answer(requests, disable_tqdm=True)
            spent.append(time.perf_counter() - started)
            return self.answers

        model.loglikelihood = timed
        manager = TaskManager(include_defaults=False)
        report = simple_evaluate(model=model, tasks=[self._task()], task_manager=manager, bootstrap_iters=0)
        del model.loglikelihood
        self.metrics = {name: report["results"]["workload"][f"{name},none"] for name in ("acc", "acc_norm")}
        return sum(spent)

    def _task(self) -> dict[str, Any]:
        from datasets import Dataset

        return {
            "task": "workload",
            "custom_dataset": lambda **_: {"test": Dataset.from_list(self._rows)},
            "test_split": "test",
            "output_type": "multiple_choice",
            "doc_to_text": "context",
            "doc_to_choice": "choices",
            "doc_to_target": "gold",
            "target_delimiter": "",
        }


def best_batch_size(hf: Any, rows: Sequence[dict[str, Any]], sizes: Sequence[int]) -> int:
    seconds = {}
    for size in sizes if len(sizes) > 1 else ():
        hf.batch_size_per_gpu = size
        seconds[size] = Contender(rows).seconds(hf)
        print(f"  hf on the first {len(rows)} rows at batch size {size}: {seconds[size]:.2f} s", flush=True)
    return min(seconds, key=seconds.__getitem__, default=sizes[0])


def compare(model: str, hf: Any, rows: Sequence[dict[str, Any]], repeats: int) -> None:
    ours, theirs = Contender(rows), Contender(rows)

    def run_ours() -> float:
        # A new worker each time, since one that is kept remembers the prefixes that it has scored.
        with OvbatchLM(model) as backend:
            return ours.seconds(backend)

    timings = side_by_side({"ovbatch": run_ours, "hf": lambda: theirs.seconds(hf)}, repeats)
    gaps = [
        abs(our[0] - their[0]) / len(hf._encode_pair(*request.args)[1])
        for request, our, their in zip(theirs.requests, ours.answers, theirs.answers, strict=True)
    ]
    assert max(gaps) < TOLERANCE_PER_TOKEN, f"a log-likelihood is off by {max(gaps)} per token"
    assert [is_greedy for _, is_greedy in ours.answers] == [is_greedy for _, is_greedy in theirs.answers]
    assert ours.metrics == theirs.metrics, (ours.metrics, theirs.metrics)
    print(f"  ovbatch {timings['ovbatch']}; hf at batch size {hf.batch_size} {timings['hf']}")
    print(f"  {timings['hf'].median / timings['ovbatch'].median:.2f} times as fast")
    print(f"  {len(gaps)} requests, at most {max(gaps):.1e} apart per token; both give {ours.metrics}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of the score-*.jsonl files")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rows", type=int, help="in place of each workload's standard number")
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[1, 4, 8, 16], help="to try hf at")
    parser.add_argument("--search-share", type=float, default=0.25, help="of the rows, to try each size on")
    parser.add_argument("--repeats", type=int, default=3, help="0 only searches for the batch size")
    options = parser.parse_args()

    from lm_eval.models.huggingface import HFLM

    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    hf = HFLM(options.model, device="cpu", dtype="float32")
    hf.get_model_info = dict  # it asks the Hub for a commit, after each run
    with tempfile.TemporaryDirectory() as home:
        os.environ["OVBATCH_HOME"] = home
        for name in options.workloads:
            rows = first_rows(options.data / f"score-{name}.jsonl", options.rows or WORKLOADS[name])
            print(f"{name}, {len(rows)} rows", flush=True)
            sample = rows[: max(1, round(len(rows) * options.search_share))]
            hf.batch_size_per_gpu = best_batch_size(hf, sample, options.batch_sizes)
            if options.repeats:
                compare(options.model, hf, rows, options.repeats)


if __name__ == "__main__":
    main()
