"""What `--precision auto` did with a job's rows."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

ExactReason = Literal["no_faster_arithmetic", "no_decision", "small_job", "calibration", "too_close", "memory", "fault"]
"""Why a row was computed in float32 at once, with no draft."""


@dataclass(frozen=True)
class AutoCounts:
    """Of the rows that were computed and succeeded, so not of those that were copied."""

    drafted: Counter[str] = field(default_factory=Counter)  # by the draft's precision
    exact_only: Counter[str] = field(default_factory=Counter)  # by reason
    # The drafts that were computed again in float32:
    sampled: int = 0  # to measure the drift, before there was a threshold
    close: int = 0  # for a margin under the threshold
    audited: int = 0  # by chance
    corrected: int = 0  # of all three, those in which a decision changed
    missed: int = 0  # of the audited, the same: the threshold had let them pass
    largest_drift: float = 0.0  # in any logprob or logit of those rows
    recomputed_tokens: int = 0  # their part of the job's computed tokens

    @property
    def recomputed(self) -> int:
        return self.sampled + self.close + self.audited

    def __bool__(self) -> bool:
        return bool(self.drafted or self.exact_only)

    def __add__(self, other: "AutoCounts") -> "AutoCounts":
        sums = {name: value + getattr(other, name) for name, value in vars(self).items()}
        sums["largest_drift"] = max(self.largest_drift, other.largest_drift)
        return AutoCounts(**sums)


NO_AUTO_COUNTS = AutoCounts()
