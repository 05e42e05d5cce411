"""What each kind of row decides, as comparisons of the scores in its result."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from ovbatch_core.constants import Activation
from ovbatch_core.domain.jobs import Job
from ovbatch_core.domain.requests import (
    ClassifyRequest,
    DecisionRequest,
    Request,
    RerankRequest,
    ScoreRequest,
    TextRequest,
)
from ovbatch_core.domain.results import Result
from ovbatch_core.domain.rows import LENGTHS, Fields
from ovbatch_core.protocol import shapes
from ovbatch_core.protocol.choices import choice_lengths, split_choices
from ovbatch_core.protocol.openai.endpoints import SCORE
from ovbatch_worker.engines.base import Outcome
from ovbatch_worker.inference.plan import Plan
from ovbatch_worker.models.prepared import PreparedModel
from ovbatch_worker.runner.auto.margins import Comparison

_MIN_PROBABILITY = 1e-300


class Decisions(NamedTuple):
    comparisons: list[Comparison]
    values: list[float]  # the logprobs or logits behind them


DecisionReader = Callable[[Result, Sequence[Outcome]], Decisions]
"""It takes the outcomes in the order of the plan's tasks."""


def reader_for(request: Request, rows: Sequence[Fields], job: Job, model: PreparedModel) -> DecisionReader | None:
    """For a request that all of `rows` make. None where the answer is a text or a number, and decides nothing."""
    match request:
        case ScoreRequest(_, continuations):
            lengths = [each for fields in rows for each in _lengths(fields, job)]
            if all(_is_usable(each, len(continuations)) for each in lengths):
                return partial(_choices, set(map(tuple, lengths)))
        case DecisionRequest():
            return partial(_labels, request, job.options.label_bias if job.shape == "plain" else None)
        case RerankRequest(_, [_, _, *_]) if any(shapes.kind_of(job.shape, fields) != SCORE.kind for fields in rows):
            return partial(_ranking, model.pair_activation if request.use_activation else "identity")
        case TextRequest() | ClassifyRequest() if len(model.labels) > 1:
            is_raw = isinstance(request, ClassifyRequest) and not request.use_activation
            if model.activation != "identity":
                return partial(_classes, "identity" if is_raw else model.activation)
    return None


def with_runners_up(plan: Plan) -> Plan:
    """The margin of `is_greedy` needs the likeliest token other than the scored one."""
    return plan.with_tasks(alternatives=2) if isinstance(plan.request, ScoreRequest) else plan


def _lengths(fields: Fields, job: Job) -> list[Any]:
    """Each list of lengths by which some metric divides the choices' logprobs."""
    if LENGTHS in fields:
        return fields[LENGTHS] if isinstance(fields[LENGTHS], list) else [None]
    has_choices = shapes.kind_of(job.shape, fields) == "choices"
    return [choice_lengths(split_choices(fields["choices"])[0])] if has_choices else []


def _is_usable(lengths: Any, count: int) -> bool:
    is_list = isinstance(lengths, list) and len(lengths) == count
    return is_list and all(isinstance(length, int) and 0 < length < 2**31 for length in lengths)


def _choices(lengths: set[tuple[int, ...]], result: Result, outcomes: Sequence[Outcome]) -> Decisions:
    logprobs, tokens = [each.logprob for each in result.likelihoods], [each.tokens for each in result.likelihoods]
    # Equal lengths would only repeat the raw comparison.
    divisors = [None, *sorted(each for each in lengths if len(set(each)) > 1)] if len(logprobs) > 1 else []
    best = [Comparison.of_sums("choice", logprobs, tokens, each) for each in divisors]
    return Decisions(best + [Comparison.of_logits("is_greedy", (_lead(each), 0)) for each in outcomes], logprobs)


def _lead(outcome: Outcome) -> float:
    assert outcome.greedy_lead is not None, "the plan has asked for the runners-up"
    return outcome.greedy_lead


def _labels(request: DecisionRequest, bias: Sequence[float] | None, result: Result, _: Sequence[Outcome]) -> Decisions:
    offsets = bias or [0.0] * len(result.likelihoods)
    labels = ((each.logprob - offset, each.tokens) for each, offset in zip(result.likelihoods, offsets, strict=True))
    comparisons = []
    for question in request.questions:
        logprobs, tokens = zip(*islice(labels, len(question.labels)), strict=True)
        comparisons.append(Comparison.of_sums("label", logprobs, tokens))
    return Decisions(comparisons, [each.logprob for each in result.likelihoods])


def _ranking(activation: Activation, result: Result, _: Sequence[Outcome]) -> Decisions:
    logits = list(_logits(activation, result.relevances))
    return Decisions([Comparison.of_logits("ranking", logits)], logits)


def _classes(activation: Activation, result: Result, _: Sequence[Outcome]) -> Decisions:
    inputs = [list(_logits(activation, each.scores)) for each in result.classifications]
    values = [logit for logits in inputs for logit in logits]
    # With a sigmoid, each label is also chosen or not on its own.
    alone = [(logit, 0.0) for logit in values] if activation == "sigmoid" else []
    return Decisions([Comparison.of_logits("label", logits) for logits in [*inputs, *alone]], values)


def _logits(activation: Activation, scores: Sequence[float]) -> Iterator[float]:
    """Drift is of one size in logits, where a probability near 0 or 1 would hide it."""
    for score in scores:
        against = _log(1 - score) if activation == "sigmoid" else 0.0
        yield score if activation == "identity" else _log(score) - against


def _log(probability: float) -> float:
    return math.log(max(probability, _MIN_PROBABILITY))
