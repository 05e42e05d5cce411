"""Turns the comparison's measurements into its tables and its chart.

python -m benchmarks.report build/bench
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from pydantic import BaseModel


class Measurement(BaseModel):
    workload: str
    entrant: str
    is_ours: bool
    version: str
    size: int | None
    rows: int
    scale: float  # the workload's tokens over those of the rows that were timed
    timed_seconds: float
    start_up_seconds: float
    peak_bytes: int
    useful_flops: float
    fault: str | None  # how its answers differ from ovbatch's

    def __str__(self) -> str:
        return f"{self.workload}, {self.entrant}: {self.fault or f'{self.timed_seconds:.1f} s for {self.rows} rows'}"


class Standing:
    """One program on one workload, over all rounds."""

    def __init__(self, rounds: list[Measurement]) -> None:
        self.first = rounds[0]
        self.fault = next((each.fault for each in rounds if each.fault), None)
        self.times = [each.timed_seconds * each.scale for each in rounds]
        self.seconds = median(self.times)
        self.start_up_seconds = median(each.start_up_seconds for each in rounds)
        self.peak_bytes = max(each.peak_bytes for each in rounds)


class Report(BaseModel):
    peak_flops: float
    measurements: list[Measurement] = []

    def save(self, folder: Path) -> None:
        (folder / "measurements.json").write_text(self.model_dump_json())

    def publish(self, folder: Path) -> None:
        self.save(folder)
        text = "\n".join(self._lines())
        (folder / "report.md").write_text(text + "\n")
        self._draw(folder / "speed.svg")
        print(f"\n{text}\n\nThe tables and the chart are in {folder}")

    def _standings(self) -> dict[str, list[Standing]]:
        """By workload, with ovbatch first."""
        rounds: dict[str, dict[str, list[Measurement]]] = {}
        for each in self.measurements:
            rounds.setdefault(each.workload, {}).setdefault(each.entrant, []).append(each)
        return {workload: list(map(Standing, entrants.values())) for workload, entrants in rounds.items()}

    def _lines(self) -> Iterator[str]:
        yield "| workload | program | seconds (range) | against ovbatch | with start-up | memory, GB | share of peak |"
        yield "| --- | --- | --- | --- | --- | --- | --- |"
        for workload, (ours, *others) in self._standings().items():
            yield f"| **{workload}**, {ours.first.rows:,} rows {self._row(ours, ours)}"
            yield from (f"| {self._row(other, ours)}" for other in sorted(others, key=lambda other: other.seconds))
        yield f"\nThe float32 matrix-multiply peak was {self.peak_flops / 1e9:.0f} GFLOP/s."
        yield f"The shortest timing took {min(each.timed_seconds for each in self.measurements):.1f} s."
        yield f"Versions: {'; '.join(dict.fromkeys(each.version for each in self.measurements))}."

    def _row(self, standing: Standing, ours: Standing) -> str:
        first, seconds = standing.first, standing.seconds
        name = first.entrant + (f", batch {first.size}" if first.size else "")
        if standing.fault:
            return f"| {name} | other answers: {standing.fault} | | | | |"
        cells = (
            name,
            f"{seconds:.1f} ({min(standing.times):.1f} to {max(standing.times):.1f}){'*' * (first.scale != 1)}",
            f"{seconds / ours.seconds:.2f}×",
            f"{seconds + standing.start_up_seconds:.1f}",
            f"{standing.peak_bytes / 1e9:.1f}",
            f"{first.useful_flops / seconds / self.peak_flops:.0%}",
        )
        return f"| {' | '.join(cells)} |"

    def _draw(self, path: Path) -> None:
        import matplotlib
        from matplotlib.figure import Figure

        matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "ovbatch", "font.size": 9})
        shown = {
            workload: [
                ours,
                *sorted((s for s in others if not s.first.is_ours and not s.fault), key=lambda s: s.seconds),
            ]
            for workload, (ours, *others) in self._standings().items()
        }
        heights = [len(standings) + 0.6 for standings in shown.values()]
        figure = Figure(figsize=(7.5, 0.4 + 0.23 * sum(heights)), layout="constrained")
        figure.suptitle("Speed as a share of ovbatch's: longer is faster")
        panels = figure.subplots(len(shown), squeeze=False, sharex=True, height_ratios=heights)[:, 0]
        for panel, (workload, standings) in zip(panels, shown.items(), strict=True):
            speeds = [standings[0].seconds / standing.seconds for standing in standings]
            colours = ["#0b6bcb", *["#a8b0ba"] * (len(speeds) - 1)]
            bars = panel.barh([standing.first.entrant for standing in standings], speeds, color=colours)
            panel.bar_label(bars, [f"{speed:.0%}" for speed in speeds], padding=3)
            panel.set_title(workload, loc="left", fontsize=9, fontweight="bold", pad=1)
            panel.invert_yaxis()
            panel.tick_params(length=0, labelbottom=False)
            panel.spines[:].set_visible(False)
        figure.savefig(path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    saved = Path(sys.argv[1])
    Report.model_validate_json((saved / "measurements.json").read_bytes()).publish(saved)
