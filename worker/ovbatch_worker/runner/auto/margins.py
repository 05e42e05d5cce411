"""A decision as a comparison of scores: how close it is, and how far another arithmetic moves it.

Margins and drifts have one unit: the difference between two scores, over the size of its rounding error relative to
that of one token. So a draft's decision can differ from the exact one only where its drift reaches its margin.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Literal

Kind = Literal["choice", "is_greedy", "label", "ranking"]


@dataclass(frozen=True)
class Comparison:
    """It decides which score is the highest, or for a ranking the order of them all."""

    kind: Kind
    scores: tuple[float, ...]
    errors: tuple[float, ...]  # the relative size of each score's rounding error

    @classmethod
    def of_logits(cls, kind: Kind, logits: Sequence[float]) -> "Comparison":
        return cls(kind, tuple(logits), (1.0,) * len(logits))

    @classmethod
    def of_sums(
        cls, kind: Kind, logprobs: Sequence[float], tokens: Sequence[int], lengths: Sequence[float] | None = None
    ) -> "Comparison":
        """Each logprob is a sum over tokens, whose errors add as independent ones do, and is divided by its length."""
        lengths = lengths or [1] * len(logprobs)
        scores = (logprob / length for logprob, length in zip(logprobs, lengths, strict=True))
        errors = (math.sqrt(count) / length for count, length in zip(tokens, lengths, strict=True))
        return cls(kind, tuple(scores), tuple(errors))

    @property
    def outcome(self) -> list[int]:
        return self._order if self.kind == "ranking" else self._order[:1]

    @cached_property
    def margin(self) -> float:
        """The least drift that changes the outcome."""
        return min((self._lead(*pair) for pair in self._pairs), default=math.inf)

    def drift_to(self, exact: "Comparison") -> float:
        """Of the closest pair, and of any that changed places. A score that is far behind decides nothing."""
        leads = [(self._lead(*pair), exact._lead(*pair)) for pair in self._pairs]
        return max((abs(own - true) for own, true in leads if own == self.margin or true <= 0), default=0.0)

    @cached_property
    def _order(self) -> list[int]:
        return sorted(range(len(self.scores)), key=lambda index: -self.scores[index])

    @cached_property
    def _pairs(self) -> list[tuple[int, int]]:
        """The outcome stands as long as the first of each pair is ahead of the second."""
        best, *others = self._order
        return list(pairwise(self._order)) if self.kind == "ranking" else [(best, other) for other in others]

    def _lead(self, first: int, second: int) -> float:
        return (self.scores[first] - self.scores[second]) / math.hypot(self.errors[first], self.errors[second])


def has_changed(draft: Sequence[Comparison], exact: Sequence[Comparison]) -> bool:
    return any(one.outcome != other.outcome for one, other in zip(draft, exact, strict=True))
