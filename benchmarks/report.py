"""Turns the comparison's measurements into its tables and its chart.

python -m benchmarks.report build/bench
"""

import sys
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import get_args

from pydantic import BaseModel

from benchmarks.contenders import Precision


class Measurement(BaseModel):
    workload: str
    entrant: str
    precision: Precision
    is_ours: bool
    version: str
    size: int | None
    rows: int
    scale: float  # the workload's tokens over those of the rows that were timed
    timed_seconds: float
    reference_seconds: float  # of ovbatch at `exact`, in the same heat
    start_up_seconds: float
    peak_bytes: int
    useful_flops: float | None  # unknown where the answers decide their own length
    compared: int  # rows, of which `differing` have another answer than the reference
    differing: int
    fault: str | None  # how a program in float32 is further from the reference than rounding explains

    def __str__(self) -> str:
        outcome = self.fault or f"{self.timed_seconds:.1f} s for {self.rows} rows, {self.differing} answers differ"
        return f"{self.workload}, {self.entrant} at {self.precision}: {outcome}"


class Standing:
    """One program at one precision on one workload, over all rounds."""

    def __init__(self, rounds: list[Measurement], reference_seconds: float) -> None:
        self.first = rounds[0]
        self.fault = next((each.fault for each in rounds if each.fault), None)
        # Heats meet the machine at different speeds, so a time counts as its ratio to the reference in its own heat.
        self.times = [each.timed_seconds * each.scale / each.reference_seconds * reference_seconds for each in rounds]
        self.seconds = median(self.times)
        self.differing = f"{max(each.differing for each in rounds):,} of {self.first.compared:,}"
        self.start_up_seconds = median(each.start_up_seconds for each in rounds)
        self.peak_bytes = max(each.peak_bytes for each in rounds)

    @property
    def name(self) -> str:
        return f"{self.first.entrant}, {self.first.precision}"


class Results:
    """The standings on one workload, fastest first. The reference's measurement comes first."""

    def __init__(self, measurements: list[Measurement]) -> None:
        rounds: dict[tuple[str, Precision], list[Measurement]] = {}
        for each in measurements:
            rounds.setdefault((each.entrant, each.precision), []).append(each)
        seconds = median(each.timed_seconds for each in rounds["ovbatch", "exact"])
        self.standings = sorted((Standing(each, seconds) for each in rounds.values()), key=lambda each: each.seconds)
        self.ours = {each.first.precision: each for each in self.standings if each.first.entrant == "ovbatch"}
        self.peers = [each for each in self.standings if not each.first.is_ours and not each.fault]


class Report(BaseModel):
    peak_flops: float
    measurements: list[Measurement] = []
    absent: set[str] = set()

    def save(self, folder: Path) -> None:
        (folder / "measurements.json").write_text(self.model_dump_json())

    def publish(self, folder: Path) -> None:
        self.save(folder)
        text = "\n".join([*self.details(), "", *self.summary(), "", *self._notes()])
        (folder / "report.md").write_text(text + "\n")
        if find_spec("matplotlib"):
            self._draw(folder / "speed.svg")
        print(f"\n{text}\n\nThe report is in {folder}")

    def summary(self) -> Iterator[str]:
        """How many times as fast ovbatch is, with the answers that differ from float32's in brackets."""
        precisions = [each for each in get_args(Precision) if any(m.precision == each for m in self.measurements)]
        over_peer = (f"`{precision}` over it" for precision in precisions)
        yield from _header("workload", "`auto` over `exact`", "fastest peer", *over_peer)
        for workload, results in self._results().items():
            ours, peer = results.ours, next(iter(results.peers), None)
            gains = (_gain(ours.get(precision), peer) for precision in precisions)
            fastest = f"{peer.name} ({peer.differing})" if peer else ""
            yield _line(workload, _gain(ours.get("auto"), ours["exact"]), fastest, *gains)

    def details(self) -> Iterator[str]:
        times = ("seconds (range)", "answers that differ", "against `exact`", "against ovbatch at that precision")
        yield from _header("workload", "program", *times, "with start-up", "memory, GB", "share of peak")
        for workload, results in self._results().items():
            title = f"**{workload}**, {results.ours['exact'].first.rows:,} rows"
            for place, standing in enumerate(results.standings):
                yield _line("" if place else title, *self._cells(standing, results))

    def _notes(self) -> Iterator[str]:
        yield f"The float32 matrix-multiply peak was {self.peak_flops / 1e9:.0f} GFLOP/s."
        yield f"The shortest timing took {min(each.timed_seconds for each in self.measurements):.1f} s."
        yield f"Versions: {'; '.join(dict.fromkeys(each.version for each in self.measurements))}."
        if self.absent:
            yield f"These did not start: {'; '.join(sorted(self.absent))}."

    def _results(self) -> dict[str, Results]:
        workloads = dict.fromkeys(each.workload for each in self.measurements)
        return {name: Results([each for each in self.measurements if each.workload == name]) for name in workloads}

    def _cells(self, standing: Standing, results: Results) -> Iterable[str]:
        first, seconds, alike = standing.first, standing.seconds, results.ours.get(standing.first.precision)
        name = standing.name + (f", batch {first.size}" if first.size else "")
        if standing.fault:
            return name, f"other answers: {standing.fault}", *[""] * 6
        return (
            name,
            f"{seconds:.1f} ({min(standing.times):.1f} to {max(standing.times):.1f}){'*' * (first.scale != 1)}",
            standing.differing,
            f"{seconds / results.ours['exact'].seconds:.2f}×",
            f"{seconds / alike.seconds:.2f}×" if alike else "",
            f"{seconds + standing.start_up_seconds:.1f}",
            f"{standing.peak_bytes / 1e9:.1f}",
            f"{first.useful_flops / seconds / self.peak_flops:.0%}" if first.useful_flops else "",
        )

    def _draw(self, path: Path) -> None:
        import matplotlib
        from matplotlib.figure import Figure

        matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "ovbatch", "font.size": 9})
        shown = {}
        for workload, results in self._results().items():
            fastest = {each.first.entrant: each for each in reversed(results.peers)}  # each peer's best precision
            chosen = [*results.ours.values(), *fastest.values()]
            shown[workload] = results.ours["exact"].seconds, [each for each in results.standings if each in chosen]
        heights = [len(standings) + 0.6 for _, standings in shown.values()]
        figure = Figure(figsize=(7.5, 0.4 + 0.23 * sum(heights)), layout="constrained")
        figure.suptitle("Speed beside ovbatch in float32, and the answers that differ: longer is faster")
        panels = figure.subplots(len(shown), squeeze=False, sharex=True, height_ratios=heights)[:, 0]
        for panel, (workload, (seconds, standings)) in zip(panels, shown.items(), strict=True):
            speeds = [seconds / each.seconds for each in standings]
            colours = ["#0b6bcb" if each.first.is_ours else "#a8b0ba" for each in standings]
            bars = panel.barh([each.name for each in standings], speeds, color=colours)
            panel.bar_label(
                bars, [f"{seconds / each.seconds:.2f}× ({each.differing})" for each in standings], padding=3
            )
            panel.set_title(workload, loc="left", fontsize=9, fontweight="bold", pad=1)
            panel.invert_yaxis()
            panel.tick_params(length=0, labelbottom=False)
            panel.spines[:].set_visible(False)
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def _gain(ours: Standing | None, other: Standing | None) -> str:
    return f"{other.seconds / ours.seconds:.2f}× ({ours.differing})" if ours and other else ""


def _header(*names: str) -> tuple[str, str]:
    return _line(*names), _line(*["---"] * len(names))


def _line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    saved = Path(sys.argv[1])
    Report.model_validate_json((saved / "measurements.json").read_bytes()).publish(saved)
