"""What a durable job costs beside bare inference, with loading left out of both.

    python -m benchmarks.overhead --data DIR [--scorer 'COMMAND {rows} {count}'] [WORKLOAD...]

Generation is timed beside openvino-genai's pipeline, driven directly. Scoring is timed beside any command
that scores the first `count` rows of a file and begins its output with the seconds that it took.
"""

import argparse
import shlex
import subprocess
import time
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.jobs import timed_job
from benchmarks.timing import first_rows, side_by_side
from ovbatch_core.settings import read_settings
from ovbatch_worker.models.cache import prepare
from ovbatch_worker.models.tokenizer import Tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GENERATED = {"max_tokens": 64, "ignore_eos": True}
STANDARD_ROWS = {
    "score-hellaswag": 50,
    "score-arc-easy": 100,
    "score-mmlu-5shot": 30,
    "generate-gsm8k": 64,
    "generate-gsm8k-5shot": 16,
}


def bare_pipeline(prompts: list[str], texts: dict[str, list[str]], *, first_alone: bool) -> float:
    import openvino as ov  # after ovbatch_worker, which turns its telemetry off
    import openvino_genai as genai

    model = prepare(MODEL, read_settings().model_cache)
    tokenizer = Tokenizer(model)
    scheduling = genai.SchedulerConfig()
    scheduling.num_kv_blocks, scheduling.max_num_batched_tokens, scheduling.enable_prefix_caching = 1500, 512, True
    exact = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
    pipeline = genai.ContinuousBatchingPipeline(model.folder, scheduling, "CPU", exact)
    config = genai.GenerationConfig(max_new_tokens=GENERATED["max_tokens"], ignore_eos=True)
    pipeline.generate([ov.Tensor(np.array([[7]]))], [genai.GenerationConfig(max_new_tokens=2)])
    tensors = [ov.Tensor(np.array([tokenizer.encode(prompt)])) for prompt in prompts]
    started, handles = time.perf_counter(), []
    for number, tensor in enumerate(tensors):
        handles.append(pipeline.add_request(number, tensor, config))
        while first_alone and not handles[0].can_read():
            pipeline.step()
    while pipeline.has_non_finished_requests():
        pipeline.step()
    seconds = time.perf_counter() - started
    generated = (handle.read_all()[0].generated_ids for handle in handles)
    shown = ([token for token in tokens if token not in tokenizer.special_tokens] for tokens in generated)
    texts["pipeline"] = [b"".join(map(tokenizer.token_bytes, tokens)).decode(errors="replace") for tokens in shown]
    return seconds


def other_scorer(command: str, path: Path, count: int) -> float:
    words = [word.format(rows=path, count=count) for word in shlex.split(command)]
    return float(subprocess.run(words, check=True, capture_output=True, text=True).stdout.split()[0])


def measure(workload: str, options: argparse.Namespace) -> None:
    path, count = options.data / f"{workload}.jsonl", STANDARD_ROWS[workload] * options.scale
    generates = workload.startswith("generate")
    rows = [row | GENERATED if generates else row for row in first_rows(path, count)]
    warm_up = [{"prompt": "Hi", "max_tokens": 2} if generates else {"context": "Hi", "continuation": "!"}]
    texts, computed = {}, []

    def whole_job() -> float:
        job = timed_job(MODEL, rows, warm_up)
        texts["ovbatch"] = [result.get("completion") for result in job.results]
        computed.append(job.batch.computed_tokens)
        return job.seconds

    contenders = {"ovbatch": whole_job}
    if generates:
        pipeline = partial(bare_pipeline, [row["prompt"] for row in rows], texts)
        contenders["pipeline, all at once"] = partial(pipeline, first_alone=False)
        if workload.endswith("5shot"):
            contenders["pipeline, one first"] = partial(pipeline, first_alone=True)
    elif options.scorer:
        contenders["other scorer"] = partial(other_scorer, options.scorer, path, count)
    timings = side_by_side(contenders, options.repeats)
    print(f"{workload}: {count} rows, {max(computed):,} tokens computed")
    if generates:
        same = sum(ours == theirs for ours, theirs in zip(texts["ovbatch"], texts["pipeline"], strict=True))
        print(f"  {same} of {count} texts are the pipeline's")
    for name, timing in timings.items():
        print(f"  {name:<22} {timing}  {timing.median / timings['ovbatch'].median:.2f}x ovbatch's time", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(STANDARD_ROWS), help=", ".join(STANDARD_ROWS))
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--scorer")
    parser.add_argument("--scale", type=int, default=3, help="times the standard number of rows")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    for workload in options.workloads:
        measure(workload, options)


if __name__ == "__main__":
    main()
