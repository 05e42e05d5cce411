"""Times contenders side by side: in turn, several times, in one run."""

import json
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Timing:
    seconds: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def __str__(self) -> str:
        return f"{self.median:.2f} s ({min(self.seconds):.2f} to {max(self.seconds):.2f})"


def side_by_side(contenders: Mapping[str, Callable[[], float]], repeats: int) -> dict[str, Timing]:
    """Each contender runs once and returns its own seconds. The order turns round, so that drift favours none."""
    timings = {name: Timing([]) for name in contenders}
    for repeat in range(repeats):
        for name in list(contenders)[:: -1 if repeat % 2 else 1]:
            timings[name].seconds.append(contenders[name]())
    return timings


def first_rows(path: Path, count: int) -> list[dict[str, Any]]:
    with path.open(encoding="utf-8") as file:
        return [json.loads(line) for line in islice(file, count)]
