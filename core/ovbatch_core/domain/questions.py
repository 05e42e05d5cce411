"""Questions about a text whose answer is one of a list of labels, and the probabilities of those labels."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Literal

from ovbatch_core.constants import Activation
from ovbatch_core.domain.results import Result


@dataclass(frozen=True)
class Label:
    text: str
    description: str | None = None


@dataclass(frozen=True)
class Question:
    type: Literal["choice", "predicate", "score"]  # one of a list, yes or no, or a rating from its lowest level up
    instructions: str
    labels: tuple[Label, ...]
    name: str | None = None


YES_OR_NO = (Label("yes"), Label("no"))


@dataclass(frozen=True)
class Decision:
    """The answer to one question."""

    question: Question
    probabilities: list[float]  # in the order of the labels; they add up to 1

    @property
    def best(self) -> int:
        return self.probabilities.index(self.confidence)

    @property
    def label(self) -> str:
        return self.question.labels[self.best].text

    @property
    def confidence(self) -> float:
        return max(self.probabilities)

    def mean(self, values: Iterable[float]) -> float:
        """The expected value, where each label stands for one of `values`."""
        return sum(value * probability for value, probability in zip(values, self.probabilities, strict=True))


@dataclass(frozen=True)
class Classifier:
    """What the outputs of a model's classification head mean."""

    labels: tuple[str, ...]
    activation: Activation

    @property
    def question(self) -> Question | None:
        """None for a head that gives scores, as a regression or a reward model does."""
        has_labels = len(self.labels) > 1 and self.activation != "identity"
        return Question("choice", "", tuple(map(Label, self.labels))) if has_labels else None

    @property
    def is_multi_label(self) -> bool:
        return len(self.labels) > 1 and self.activation == "sigmoid"

    def chosen(self, scores: Sequence[float]) -> list[int]:
        if self.is_multi_label:
            return [index for index, probability in enumerate(scores) if probability >= 0.5]
        return [scores.index(max(scores))]


def decide(questions: Sequence[Question], result: Result, bias: Sequence[float] | None = None) -> list[Decision]:
    """The result has a likelihood for each label of each question, and `bias` has a logprob to subtract from each."""
    offsets = bias or [0.0] * len(result.likelihoods)
    scores = (each.logprob - offset for each, offset in zip(result.likelihoods, offsets, strict=True))
    return [Decision(question, _softmax(list(islice(scores, len(question.labels))))) for question in questions]


def measure_bias(questions: Sequence[Question], sample: Sequence[Result]) -> tuple[float, ...]:
    """The log of each label's mean probability. Dividing by that mean is batch calibration (Zhou et al., 2023).

    One row of equal probabilities joins the sample, so that a few rows, or identical ones, keep their clear answers.
    """
    rows = [[p for decision in decide(questions, result) for p in decision.probabilities] for result in sample]
    rows.append([1 / len(question.labels) for question in questions for _ in question.labels])
    return tuple(math.log(sum(column) / len(column)) for column in zip(*rows, strict=True))


def _softmax(scores: Sequence[float]) -> list[float]:
    highest = max(scores)
    weights = [math.exp(score - highest) for score in scores]
    total = sum(weights)
    return [weight / total for weight in weights]
