"""The metrics by which jobs are compared. Each takes the pairs of rows that it fits, one at a time."""

import base64
import math
from abc import ABC, abstractmethod
from collections import Counter
from typing import Any, ClassVar

import numpy as np

from ovbatch.comparison.pairing import name_of
from ovbatch.comparison.statistics import PairedT, mcnemar_p_value, share_interval
from ovbatch_core.domain.rows import Fields
from ovbatch_core.errors import UsageError
from ovbatch_core.writers.outcomes import RowOutcome

# One model can differ from itself by less than these, with the rows that share a batch.
_LOGPROB_TOLERANCE_PER_TOKEN = 1e-3
_COSINE_TOLERANCE = 1e-4


class Metric(ABC):
    name: ClassVar[str]
    columns: ClassVar[Fields]  # that a changed row gets, each with a value of its type

    def __init__(self) -> None:
        self.pairs = self.changed = 0

    def add(self, first: RowOutcome, second: RowOutcome) -> Fields | None:
        """The values of `columns`, if the row has changed."""
        has_changed, values = self._count(first, second)
        self.pairs += 1
        self.changed += has_changed
        return dict(zip(self.columns, values, strict=True)) if has_changed else None

    @abstractmethod
    def _count(self, first: RowOutcome, second: RowOutcome) -> tuple[bool, tuple[Any, ...]]: ...

    @abstractmethod
    def figures(self) -> Fields:
        """Fields of a Comparison. Under "first" and "second" are those of each job."""


class Accuracy(Metric):
    name = "accuracy"
    columns: ClassVar = {"first_correct": True, "second_correct": True, "first_answer": None, "second_answer": None}

    def __init__(self) -> None:
        super().__init__()
        self._cells = Counter[tuple[bool | None, bool | None]]()

    def _count(self, first: RowOutcome, second: RowOutcome) -> tuple[bool, tuple[Any, ...]]:
        self._cells[first.correct, second.correct] += 1
        return first.correct != second.correct, (first.correct, second.correct, first.answer, second.answer)

    def figures(self) -> Fields:
        both, lost, gained = self._cells[True, True], self._cells[True, False], self._cells[False, True]
        return {
            "first": {"value": (both + lost) / self.pairs, "right_alone": lost},
            "second": {"value": (both + gained) / self.pairs, "right_alone": gained},
            "difference": (gained - lost) / self.pairs,
            "interval": share_interval(gained, lost, self.pairs),
            "p_value": mcnemar_p_value(gained, lost),
        }


class Logprob(Metric):
    """Of a whole row, since models with different tokenizers cannot be compared token by token."""

    name = "logprob"
    columns: ClassVar = {"first_logprob": 0.0, "second_logprob": 0.0}

    def __init__(self) -> None:
        super().__init__()
        self._logprobs, self._tokens, self._test = np.zeros(2), np.zeros(2), PairedT()

    def _count(self, first: RowOutcome, second: RowOutcome) -> tuple[bool, tuple[Any, ...]]:
        self._logprobs += (first.answer, second.answer)
        self._tokens += (first.scored_tokens, second.scored_tokens)
        self._test.add(difference := second.answer - first.answer)
        return abs(difference) > _LOGPROB_TOLERANCE_PER_TOKEN * first.scored_tokens, (first.answer, second.answer)

    def figures(self) -> Fields:
        first, second = (
            {"value": logprob / self.pairs, "perplexity": math.exp(-logprob / max(tokens, 1)), "scored_tokens": tokens}
            for logprob, tokens in zip(self._logprobs, self._tokens, strict=True)
        )
        tested = {"interval": self._test.interval(), "p_value": self._test.p_value()} if self.pairs > 1 else {}
        return {"first": first, "second": second, "difference": self._test.mean, **tested}


class Agreement(Metric):
    name = "agreement"
    columns: ClassVar = {"first_answer": None, "second_answer": None}

    def _count(self, first: RowOutcome, second: RowOutcome) -> tuple[bool, tuple[Any, ...]]:
        return first.answer != second.answer, (first.answer, second.answer)

    def figures(self) -> Fields:
        return {"agreement": 1 - self.changed / self.pairs}


class Cosine(Metric):
    name = "cosine"
    columns: ClassVar = {"cosine": 0.0}

    _total = 0.0

    def _count(self, first: RowOutcome, second: RowOutcome) -> tuple[bool, tuple[Any, ...]]:
        one, other = _unit_vectors(first), _unit_vectors(second)
        if one.shape != other.shape:
            sizes = "{:,} of width {:,} in the first job, and {:,} of width {:,}".format(*one.shape, *other.shape)
            raise UsageError(f"the vectors of {name_of(first)} cannot be compared: it has {sizes} in the second")
        cosine = min(float(np.sum(one * other)) / len(one), 1.0)
        self._total += cosine
        return cosine < 1 - _COSINE_TOLERANCE, (cosine,)

    def figures(self) -> Fields:
        return {"agreement": self._total / self.pairs}


# Where rows differ in kind, the first of these that fits any of them is the comparison's.
METRICS = (Accuracy, Logprob, Agreement, Cosine)


def metric_of(first: RowOutcome, second: RowOutcome) -> type[Metric]:
    """Right and wrong can be compared across kinds, such as labels with generated answers."""
    if first.correct is not None and second.correct is not None:
        return Accuracy
    if first.kind is None or second.kind is None:
        raise UsageError(f"{name_of(first)} has a kind of answer that cannot be compared")
    if first.kind != second.kind:
        kinds = f"the first has {first.kind} and the second {second.kind}"
        raise UsageError(f"the jobs are of different kinds: in {name_of(first)}, {kinds}")
    return Logprob if first.kind == "logprobs" else Cosine if first.kind == "embeddings" else Agreement


def _unit_vectors(outcome: RowOutcome) -> np.ndarray:
    vectors = np.array([np.frombuffer(base64.b64decode(vector), "<f4") for vector in outcome.answer], float)
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-30))
