"""Runs the standard workloads on ovbatch and on each peer, at each precision, and counts the answers that differ.

    make bench DATA=DIR [BENCH='--workloads STS-B --entrants "ONNX Runtime" --precisions int8']

As many programs as fit in memory run together in a heat. ovbatch in float32 runs in every heat, as the measure of the
others' time and answers. Every heat starts its programs anew, so none finds earlier prefixes in its cache.
"""

import argparse
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from typing import NamedTuple, get_args

import numpy as np
import psutil

from benchmarks.answers import by_row, differing, disagreement
from benchmarks.contenders import Kind, Precision, Setup
from benchmarks.hosted import OUTPUT, ContenderError, Hosted, Request, in_slices
from benchmarks.report import Measurement, Report
from benchmarks.roster import OVBATCH, ROSTER, Entrant
from benchmarks.workloads import WORKLOADS, Arithmetic, Workload
from ovbatch_worker.engines.device import Device
from ovbatch_worker.engines.int8_units import has_int8_units
from tests.support.real_models import MINILM, MS_MARCO, SMOLLM, SST2

_ENCODERS = {"embed": MINILM, "rerank": MS_MARCO, "classify": SST2}
_TRIAL_SHARE = 4  # a batch size is tried on one in so many of its rows
_PROGRAM_BYTES, _PARAMETER_BYTES = 2.5e9, 8  # about what a program takes, with its cache


class Entry(NamedTuple):
    entrant: Entrant
    precision: Precision


REFERENCE = Entry(OVBATCH, "exact")


def matrix_peak() -> float:
    """The best float32 FLOP/s of NumPy's BLAS on all cores."""
    size, best = 2048, 0.0
    matrix = np.ones((size, size), np.float32)
    for _ in range(10):
        started = time.perf_counter()
        matrix @ matrix
        best = max(best, 2 * size**3 / (time.perf_counter() - started))
    return best


class Contest:
    """One workload on one model, over all rounds."""

    def __init__(self, workload: Workload, model: str, data: Path) -> None:
        self._workload, self._rows = workload, workload.rows(data, model)
        is_usual = model in (SMOLLM, *_ENCODERS.values())
        self._title = workload.title if is_usual else f"{workload.title}, {model.rstrip('/').rpartition('/')[2]}"
        self.arithmetic = Arithmetic(model, workload.kind)
        self._sizes: dict[Entry, int | None] = {}
        self._last_seconds: dict[Entry, float] = {}

    def measure(self, hosts: Mapping[Entry, Hosted]) -> Iterator[Measurement]:
        workload, count, kind = self._workload, self.arithmetic, self._workload.kind
        requests = {hosted: self._request(entry, hosted) for entry, hosted in hosts.items()}
        passes = [in_slices(requests) for _ in range(workload.passes)]
        reference = [turns[hosts[REFERENCE]] for turns in passes]
        all_expected = by_row(self._rows, kind, reference[0].results)
        for entry, hosted in hosts.items():
            request, turns = requests[hosted], [turns[hosted] for turns in passes]
            self._last_seconds[entry] = turns[0].seconds
            expected, found = all_expected[:: self._step(entry)], by_row(request.rows, kind, turns[0].results)
            scored_tokens = count.scored_tokens(request.rows)
            yield Measurement(
                workload=self._title,
                entrant=entry.entrant.name,
                precision=entry.precision,
                is_ours=entry.entrant.is_ours,
                version=turns[0].version,
                size=request.size,
                rows=len(request.rows) * workload.passes,
                scale=count.tokens(self._rows) / count.tokens(request.rows),
                timed_seconds=sum(turn.seconds for turn in turns),
                reference_seconds=sum(turn.seconds for turn in reference),
                start_up_seconds=hosted.start_up_seconds,
                peak_bytes=max(turn.peak_bytes for turn in turns),
                useful_flops=None if kind == "extract" else count.flops(self._rows) * workload.passes,
                compared=len(found),
                differing=differing(kind, expected, found),
                fault=disagreement(kind, expected, found, scored_tokens) if entry.precision == "exact" else None,
            )

    def _step(self, entry: Entry) -> int:
        return entry.entrant.steps.get(self._workload.title, 1)

    def _request(self, entry: Entry, hosted: Hosted) -> Request:
        sizes, step = entry.entrant.sizes, self._step(entry)
        if len(sizes) > 1 and entry not in self._sizes:
            sample = self._rows[:: step * _TRIAL_SHARE]
            self._sizes[entry] = min(sizes, key=lambda size: hosted.run(sample, size).seconds)
        guess = 1 if entry.entrant.is_ours else max(1, self._workload.slowdown / step)
        return Request(self._rows[::step], self._sizes.get(entry, sizes[0]), self._last_seconds.get(entry, guess))


def entries(kind: Kind, options: argparse.Namespace) -> list[Entry]:
    """All but the reference, with those of one precision next to each other."""
    entrants = [
        each
        for each in ROSTER[kind]
        if each == OVBATCH or options.entrants is None or each.name in options.entrants
        if has_int8_units() or not each.needs_int8_units
    ]
    chosen = (Entry(entrant, precision) for precision, entrant in product(options.precisions, entrants))
    return [entry for entry in chosen if entry.precision in entry.entrant.precisions and entry != REFERENCE]


def heats(others: Sequence[Entry], parameter_count: int) -> list[Sequence[Entry]]:
    fitting = psutil.virtual_memory().available // (_PROGRAM_BYTES + _PARAMETER_BYTES * parameter_count)
    count = max(1, math.ceil(len(others) / max(1, fitting - 1)))
    bounds = [len(others) * number // count for number in range(count + 1)]
    return [others[bounds[number] : bounds[number + 1]] for number in range(count)]


def compete(
    workloads: Sequence[Workload], model: str, others: Sequence[Entry], rounds: int, data: Path, report: Report
) -> None:
    """Of workloads of one kind. A peer that cannot start is named in the report, and the others go on."""
    kind, contests = workloads[0].kind, [Contest(each, model, data) for each in workloads]
    for _, heat in product(range(rounds), heats(others, contests[0].arithmetic.parameter_count)):
        with ExitStack() as stack:
            hosts = {}
            for entry in (REFERENCE, *heat):
                setup = Setup(model, kind, entry.precision, entry.entrant.variant)
                try:
                    hosts[entry] = stack.enter_context(Hosted(entry.entrant, setup))
                except ContenderError as error:
                    if entry.entrant.is_ours:
                        raise
                    print(error, flush=True)
                    report.absent.add(f"{entry.entrant.name} at {entry.precision}, to {kind} with {model}")
            for measurement in (each for contest in contests for each in contest.measure(hosts)):
                print(measurement, flush=True)
                report.measurements.append(measurement)
                report.save(OUTPUT)
    report.peak_flops = max(report.peak_flops, matrix_peak())


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="the folder of the standard workloads")
    parser.add_argument("--workloads", nargs="+", choices=[workload.title for workload in WORKLOADS])
    parser.add_argument("--entrants", nargs="*", choices=sorted({e.name for all in ROSTER.values() for e in all}))
    possible = [each for each in get_args(Precision) if each != "half" or Device().arithmetic("half") == "bf16"]
    parser.add_argument("--precisions", nargs="+", choices=possible, default=possible)
    parser.add_argument("--model", nargs="+", default=[SMOLLM], help="language models on Hugging Face, each in turn")
    parser.add_argument("--whole-files", action="store_true", help="also score and label all rows, at exact and auto")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="times the rows; raise it on a faster machine")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    chosen = [each for each in WORKLOADS if each.title in (options.workloads or [each.title])]
    report = Report(peak_flops=matrix_peak())
    for kind in dict.fromkeys(workload.kind for workload in chosen):
        workloads = [each for each in chosen if each.kind == kind]
        for model in [_ENCODERS[kind]] if kind in _ENCODERS else options.model:
            scaled = [each.scaled(options.scale) for each in workloads]
            compete(scaled, model, entries(kind, options), options.rounds, options.data, report)
            if options.whole_files and kind in ("score", "label"):
                compete([each.whole() for each in workloads], model, [Entry(OVBATCH, "auto")], 1, options.data, report)
    report.publish(OUTPUT)


if __name__ == "__main__":
    main()
