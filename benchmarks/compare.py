"""Runs the standard workloads on ovbatch and on each peer, in turn, and checks that their answers agree.

    make bench DATA=DIR [BENCH='--workloads STS-B --entrants ovbatch "ONNX Runtime"']

Every round starts every program anew, so none finds an earlier round's prefixes in its cache.
"""

import argparse
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from benchmarks.contenders import Kind, Row, Setup
from benchmarks.hosted import OUTPUT, Hosted, Request, Turn, in_slices
from benchmarks.report import Measurement, Report
from benchmarks.roster import OVBATCH, ROSTER, Entrant
from benchmarks.workloads import WORKLOADS, Arithmetic, Workload
from ovbatch_worker.engines.device import Device
from tests.reference import TOLERANCE
from tests.support.real_models import MINILM, MS_MARCO, SMOLLM, SST2

_MODELS = {"score": SMOLLM, "generate": SMOLLM, "embed": MINILM, "rerank": MS_MARCO, "classify": SST2}
# A batch size is tried on one in so many of its rows.
_TRIAL_SHARE = {"score": 3, "generate": 1, "embed": 4, "rerank": 4, "classify": 4}


def matrix_peak() -> float:
    """The best float32 FLOP/s of NumPy's BLAS on all cores."""
    size, best = 2048, 0.0
    matrix = np.ones((size, size), np.float32)
    for _ in range(20):
        started = time.perf_counter()
        matrix @ matrix
        best = max(best, 2 * size**3 / (time.perf_counter() - started))
    return best


def disagreement(
    kind: Kind, ours: ArrayLike, theirs: ArrayLike, scored_tokens: ArrayLike, *, is_half: bool
) -> str | None:
    """Sixteen-bit arithmetic is only held to giving roughly the same answers."""
    ours, theirs = np.array(ours), np.array(theirs)
    if kind == "score":
        gap = (np.abs(ours - theirs) / scored_tokens).max()
        return None if gap < (0.5 if is_half else TOLERANCE) else f"a logprob is off by {gap:.2g} for each token"
    if kind == "embed":
        cosine = (ours * theirs).sum(axis=1).min()
        return None if cosine > (0.99 if is_half else 0.9999) else f"a cosine is {cosine:.5f}"
    if kind in ("rerank", "classify"):
        gap = np.abs(ours - theirs).max()
        return None if gap < (0.5 if is_half else TOLERANCE) else f"a score is off by {gap:.2g}"
    # At a near tie, rounding decides a token and with it all that follow.
    same = (ours == theirs).mean()
    return None if same >= (0.1 if is_half else 0.9) else f"{same:.0%} of the texts are the same"


class Contest:
    """One workload, over all rounds."""

    def __init__(self, workload: Workload, model: str, rows: list[Row], *, is_half: bool) -> None:
        self._workload, self._rows, self._is_half = workload, rows, is_half
        self._arithmetic = Arithmetic(model, workload.kind)
        self._sizes: dict[Entrant, int | None] = {}
        self._last_seconds: dict[Entrant, float] = {}

    def measure(self, hosts: Mapping[Entrant, Hosted]) -> Iterator[Measurement]:
        workload, count = self._workload, self._arithmetic
        requests = {hosted: self._request(entrant, hosted) for entrant, hosted in hosts.items()}
        passes = [in_slices(requests) for _ in range(workload.passes)]
        for entrant, hosted in hosts.items():
            request, turns = requests[hosted], [turns[hosted] for turns in passes]
            self._last_seconds[entrant] = turns[0].seconds
            yield Measurement(
                workload=workload.title + ", half" * self._is_half,
                entrant=entrant.name,
                is_ours=entrant.is_ours,
                version=turns[0].version,
                size=request.size,
                rows=len(request.rows) * workload.passes,
                scale=count.tokens(self._rows) / count.tokens(request.rows),
                timed_seconds=sum(turn.seconds for turn in turns),
                start_up_seconds=hosted.start_up_seconds,
                peak_bytes=max(turn.peak_bytes for turn in turns),
                useful_flops=count.flops(self._rows) * workload.passes,
                fault=self._fault(passes[0][hosts[OVBATCH]], turns[0], self._step(entrant)),
            )

    def _step(self, entrant: Entrant) -> int:
        return entrant.steps.get(self._workload.title, 1)

    def _request(self, entrant: Entrant, hosted: Hosted) -> Request:
        if len(entrant.sizes) > 1 and entrant not in self._sizes:
            sample = self._rows[:: self._step(entrant) * _TRIAL_SHARE[self._workload.kind]]
            self._sizes[entrant] = min(entrant.sizes, key=lambda size: hosted.run(sample, size).seconds)
        size, step = self._sizes.get(entrant, entrant.sizes[0]), self._step(entrant)
        guess = 1 if entrant.is_ours else max(1, self._workload.slowdown / step)
        return Request(self._rows[::step], size, self._last_seconds.get(entrant, guess))

    def _fault(self, ours: Turn, theirs: Turn, step: int) -> str | None:
        owners = [
            index for index, row in enumerate(self._rows) for _ in row.get("choices") or row.get("documents") or [row]
        ]
        sampled = [result for owner, result in zip(owners, ours.results, strict=True) if owner % step == 0]
        tokens = self._arithmetic.scored_tokens(self._rows[::step])
        return disagreement(self._workload.kind, sampled, theirs.results, tokens, is_half=self._is_half)


def rounds(
    kind: Kind, workloads: Sequence[Workload], options: argparse.Namespace, *, is_half: bool
) -> Iterator[Measurement]:
    model = _MODELS[kind]
    contests = [Contest(each, model, each.rows(options.data), is_half=is_half) for each in workloads]
    entrants = [each for each in ROSTER[kind] if each == OVBATCH or each.name in (options.entrants or [each.name])]
    entrants = [entrant for entrant in entrants if entrant.has_half or not is_half]

    def host(entrant: Entrant) -> Hosted:
        return Hosted(entrant, Setup(model, kind, is_half, entrant.variant))

    for _ in range(options.rounds):
        with ExitStack() as stack:
            hosts = {entrant: stack.enter_context(host(entrant)) for entrant in entrants}
            for contest in contests:
                yield from contest.measure(hosts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="the folder of the standard workloads")
    parser.add_argument("--workloads", nargs="+", choices=[workload.title for workload in WORKLOADS])
    parser.add_argument("--entrants", nargs="+", choices=sorted({e.name for all in ROSTER.values() for e in all}))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="times the rows; raise it on a faster machine")
    possible = ["exact", "half"] if Device().arithmetic("half") == "bf16" else ["exact"]
    parser.add_argument("--precisions", nargs="+", choices=possible, default=possible)
    options = parser.parse_args()
    chosen = [each.scaled(options.scale) for each in WORKLOADS if each.title in (options.workloads or [each.title])]
    report = Report(peak_flops=matrix_peak())
    for is_half in (precision == "half" for precision in options.precisions):
        for kind in dict.fromkeys(workload.kind for workload in chosen):
            for measurement in rounds(kind, [each for each in chosen if each.kind == kind], options, is_half=is_half):
                print(measurement, flush=True)
                report.measurements.append(measurement)
                report.save(OUTPUT)
            report.peak_flops = max(report.peak_flops, matrix_peak())
    report.publish(OUTPUT)


if __name__ == "__main__":
    main()
