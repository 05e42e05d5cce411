"""What the REST API costs: on an idle worker, in a stream, beside a large job, under status polls, and in an upload.

python -m benchmarks.api [--data DIR] [idle] [stream] [busy] [polls] [upload]
"""

import argparse
import asyncio
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import psutil

from benchmarks.timing import first_rows
from ovbatch_core.settings import Settings
from ovbatch_worker.engines.device import Device
from ovbatch_worker.models.cache import prepare
from tests.api.serving import Server, completions, register_stalled_worker
from tests.support import servers
from tests.support.command_line import CommandLine, wait_until
from tests.support.real_models import MINILM, SMOLLM

POLLS_PER_SECOND = 200
STREAMED_TOKENS = 120


@contextmanager
def serving(*models: str, cluster: bool = False) -> Iterator[Server]:
    flags = [f"--model={model}" for model in models]
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        if cluster:
            postgres, redis = stack.enter_context(servers.Postgres()), stack.enter_context(servers.Redis())
        cli = stack.enter_context(CommandLine(Path(folder)))
        if cluster:
            cli.environment.update(OVBATCH_DATABASE_URL=postgres.new_database(), OVBATCH_BROKER_URL=redis.url)
            cli.start("worker", *flags)
        server = stack.enter_context(Server(cli, *flags))
        wait_until(lambda: not models or server.count("workers"), "the worker")
        yield server


def latencies(call: Callable[[int], object], count: int) -> list[float]:
    """After one call that loads the model. The pauses keep the calls out of step with any polling."""
    pauses, seconds = random.Random(0), []
    for number in range(count + 1):
        time.sleep(pauses.uniform(0.02, 0.06))
        started = time.perf_counter()
        call(number)
        seconds.append(time.perf_counter() - started)
    return seconds[1:]


def spread(seconds: Sequence[float]) -> str:
    cuts = statistics.quantiles(seconds, n=20, method="inclusive")
    return f"median {cuts[9] * 1000:,.0f} ms, 95th percentile {cuts[18] * 1000:,.0f} ms, of {len(seconds):,}"


def idle(options: argparse.Namespace) -> None:
    """The model's own time is left in, so what the API adds is less than this."""
    for cluster in (False, True):
        with serving(MINILM, cluster=cluster) as server:
            embed = server.lenient_sdk.embeddings.create
            seconds = latencies(
                lambda number, embed=embed: embed(model=MINILM, input=f"Text {number}"), options.direct_requests
            )
            print(f"one embedding, {'cluster' if cluster else 'embedded'}, idle worker: {spread(seconds)}", flush=True)


def stream(options: argparse.Namespace) -> None:
    """Each prompt is new, so that no cache shortens the wait for its first token."""

    def timed(server: Server, number: int, *, streams: bool) -> tuple[float, float]:
        body = {"messages": [{"role": "user", "content": f"{number}: Tell me a long story."}], "stream": streams}
        started = time.perf_counter()
        reply = server.sdk.chat.completions.create(
            model=SMOLLM, **body, max_tokens=STREAMED_TOKENS, temperature=0, extra_body={"ignore_eos": True}
        )
        arrivals = [time.perf_counter() for chunk in reply if chunk.choices[0].delta.content] if streams else []
        ended = time.perf_counter()
        return min(arrivals, default=ended) - started, ended - started

    for cluster in (False, True):
        with serving(SMOLLM, cluster=cluster) as server:
            timed(server, 0, streams=True)
            numbers = range(1, options.streams + 1)
            pairs = [(timed(server, n, streams=True), timed(server, -n, streams=False)[1]) for n in numbers]
        firsts, wholes = zip(*(streamed for streamed, _ in pairs), strict=True)
        worst = max(first / whole for first, whole in zip(firsts, wholes, strict=True))
        print(f"{STREAMED_TOKENS} streamed tokens, {'on a cluster' if cluster else 'on one machine'}:")
        print(f"  first token: {spread(firsts)}; at most {worst:.0%} of its answer's time")
        print(f"  whole answer: {spread(wholes)}")
        print(f"  without streaming: {spread([plain for _, plain in pairs])}", flush=True)


def busy(options: argparse.Namespace) -> None:
    full_step = Device().step_tokens(prepare(SMOLLM, Settings().model_cache).parameter_count)
    with serving(SMOLLM) as server:

        def score(number: int) -> None:
            body = {"prompt": f"{number} cats", "echo": True, "max_tokens": 0, "logprobs": 0}
            server.http.post("/v1/completions", json=body).raise_for_status()

        score(-1)
        batch = server.create(first_rows(options.data / "score-hellaswag.jsonl", 1000), model=SMOLLM)
        server.reach(batch, "in_progress")
        started = time.perf_counter()
        with ThreadPoolExecutor() as threads:
            beside = threads.submit(latencies, score, options.direct_requests // 10)
            tokens = wait_until(lambda: server.sdk.batches.retrieve(batch.id).computed_tokens, "a commit")
            step = (time.perf_counter() - started) * full_step / tokens
        print(f"one score beside a scoring job: {spread(beside.result())}")
        print(f"  the job computes the {full_step} tokens of a full step in {step * 1000:,.0f} ms", flush=True)
        asyncio.run(poll(f"{server.url}/v1/batches/{batch.id}", options.seconds))
        assert server.sdk.batches.retrieve(batch.id).status == "in_progress"


def status_cache(options: argparse.Namespace) -> None:
    """As on a cluster, where the server shares its cores with no worker."""
    with serving() as server:
        register_stalled_worker(server.cli)
        batch = server.reach(server.create(completions(1000, "stalled")), "in_progress")
        asyncio.run(poll(f"{server.url}/v1/batches/{batch.id}", options.seconds))


async def poll(url: str, seconds: int) -> None:
    """Each poll leaves on time, whether or not the earlier ones are back, and is timed from when it was due."""
    import aiohttp  # httpx would take more of the two cores than the server does

    async with aiohttp.ClientSession() as session:
        start = time.perf_counter()

        async def one(due: float) -> tuple[int, float]:
            await asyncio.sleep(due - time.perf_counter())
            async with session.get(url) as response:
                await response.read()
            return response.status, time.perf_counter() - due

        status_cache = await asyncio.gather(
            *(one(start + n / POLLS_PER_SECOND) for n in range(seconds * POLLS_PER_SECOND))
        )
        rate = len(status_cache) / (time.perf_counter() - start)
    errors = sum(status != 200 for status, _ in status_cache)
    print(f"status polls: {rate:.0f} a second, {errors} errors, {spread([s for _, s in status_cache])}")


def upload(options: argparse.Namespace) -> None:
    with serving() as server, (path := server.cli.folder / "large.jsonl").open("w+b") as file:
        megabyte = (b'{"text": "' + b"x" * 987 + b'"}\n') * 1000
        file.writelines([megabyte] * options.megabytes)
        file.seek(0)
        process, started = psutil.Process(server.process.pid), time.perf_counter()
        before = process.memory_info().rss
        reply = httpx.post(f"{server.url}/v1/files", data={"purpose": "batch"}, files={"file": file}, timeout=None)
        seconds = time.perf_counter() - started
        assert reply.json()["bytes"] == path.stat().st_size
        status = Path(f"/proc/{process.pid}/status").read_text()
        peak = int(status.partition("VmHWM:")[2].split()[0]) * 1024
    print(
        f"{options.megabytes:,} MB upload: {seconds:.1f} s; server at {before / 1e6:.0f} MB, peak {peak / 1e6:.0f} MB"
    )


def main() -> None:
    parts = {"idle": idle, "stream": stream, "busy": busy, "polls": status_cache, "upload": upload}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--data", type=Path, help="the folder of score-hellaswag.jsonl, for busy")
    parser.add_argument("--streams", type=int, default=10)
    parser.add_argument("--calls", dest="direct_requests", type=int, default=100)
    parser.add_argument("--seconds", type=int, default=10, help="of status polls")
    parser.add_argument("--megabytes", type=int, default=1000)
    options = parser.parse_args()
    if "busy" in options.parts and not options.data:
        parser.error("busy needs --data")
    for name in options.parts:
        parts[name](options)


if __name__ == "__main__":
    main()
