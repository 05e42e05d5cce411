"""Puts the outcomes of a row's tasks together into its result."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ovbatch_core.constants import Activation
from ovbatch_core.domain.requests import (
    ChatRequest,
    CompletionRequest,
    DecisionRequest,
    GenerationRequest,
    Sampling,
    Tokens,
)
from ovbatch_core.domain.results import Alternative, Classification, Generation, Likelihood, Position, Result
from ovbatch_core.json_schemas import check_answer
from ovbatch_worker.engines.base import Outcome, Task, TokenScore
from ovbatch_worker.inference.plan import Answered, Part, Plan
from ovbatch_worker.inference.positions import Offsets, is_as_sent, positions_of, prompt_text
from ovbatch_worker.inference.replies import ReplyReader, cut_off
from ovbatch_worker.models.tokenizer import Tokenizer

_MIN_SHARE = 1e-7  # float32 cannot tell a smaller difference from none
_ACTIVATIONS: dict[Activation, Callable[[NDArray[np.float64]], NDArray[np.float64]]] = {
    "softmax": lambda logits: np.exp(logits - np.logaddexp.reduce(logits)),
    "sigmoid": lambda logits: np.exp(-np.logaddexp(0, -logits)),
    "identity": lambda logits: logits,
}


def summed(plan: Plan, outcome: Outcome) -> Outcome:
    """What is kept of an outcome until its row is done. A long text's scores would take 100 bytes a token."""
    if isinstance(plan.request, GenerationRequest) or not (scores := outcome.scores):
        return outcome
    total, is_greedy = sum(score.logprob for score in scores), all(score.is_greedy for score in scores)
    lead = min(map(_lead, scores)) if len(scores[0].alternatives) > 1 else None
    return replace(outcome, scores=(), likelihood=Likelihood(total, is_greedy, len(scores)), greedy_lead=lead)


def _lead(score: TokenScore) -> float:
    return score.logprob - next(logprob for token, logprob in score.alternatives if token != score.token)


def assemble(plan: Plan, outcomes: Mapping[Task, Outcome]) -> Result:
    """The result has the row number 0, since it may serve several rows. An unusable answer is a RowError."""
    return replace(
        plan.assembler([(part, [outcomes[task] for task in part.tasks]) for part in plan.parts]),
        truncated=any(part.is_truncated for part in plan.parts),
        prompt_tokens=sum(len(part.tokens) for part in plan.parts),
        completion_tokens=sum(len(outcome.generated) for outcome in outcomes.values()),
    )


def vectors(answered: Answered) -> Result:
    spans = tuple(part.span for part, _ in answered if part.span)
    return Result(row=0, vectors=tuple(outcomes[0].vector for _, outcomes in answered), spans=spans)


def classifications(labels: Sequence[str], activation: Activation, answered: Answered) -> Result:
    each = _head_outputs(activation, answered)
    return Result(row=0, classifications=tuple(Classification(labels[one.index(max(one))], one) for one in each))


def cross_encoder_relevances(activation: Activation, answered: Answered) -> Result:
    return Result(row=0, relevances=tuple(score for (score,) in _head_outputs(activation, answered)))


def yes_or_no_relevances(activation: Activation, answered: Answered) -> Result:
    """The sigmoid of the difference is the probability of "yes" among the two."""
    logprobs = np.array([each.logprob for each in likelihoods(answered).likelihoods])
    differences = logprobs[::2] - logprobs[1::2]
    return Result(row=0, relevances=tuple(_activated(activation, [each])[0] for each in differences))


def _head_outputs(activation: Activation, answered: Answered) -> Iterator[tuple[float, ...]]:
    return (_activated(activation, np.frombuffer(outcome.vector, "<f4")) for _, (outcome,) in answered)


def _activated(activation: Activation, logits: ArrayLike) -> tuple[float, ...]:
    return tuple(_ACTIVATIONS[activation](np.asarray(logits, np.float64)).tolist())


def likelihoods(answered: Answered) -> Result:
    """One for each part. A long text is scored in several windows, which are added up."""
    totals = []
    for _, outcomes in answered:
        windows = [outcome.likelihood for outcome in outcomes if outcome.likelihood]
        logprob, tokens = sum(window.logprob for window in windows), sum(window.tokens for window in windows)
        totals.append(Likelihood(logprob, all(window.is_greedy for window in windows), tokens))
    return Result(row=0, likelihoods=tuple(totals))


def label_likelihoods(request: DecisionRequest, answered: Answered) -> Result:
    """Where one label begins another, the shorter keeps only the probability that does not go on into the longer."""
    scored = zip((part.tokens for part, _ in answered), likelihoods(answered).likelihoods, strict=True)
    exclusive = []
    for question in request.questions:
        labels = list(islice(scored, len(question.labels)))
        own: dict[Tokens, float] = {}
        for tokens, likelihood in sorted(labels, key=lambda label: -len(label[0])):
            longer = (logprob for other, logprob in own.items() if other[: len(tokens)] == tokens != other)
            share = sum(math.exp(logprob - likelihood.logprob) for logprob in longer)
            own[tokens] = likelihood.logprob + math.log(max(1 - share, _MIN_SHARE))
        exclusive += [replace(likelihood, logprob=own[tokens]) for tokens, likelihood in labels]
    return Result(row=0, likelihoods=tuple(exclusive))


def completions(request: CompletionRequest, tokenizer: Tokenizer, answered: Answered) -> Result:
    return _generations(request.sampling, partial(_checked_continuation, request, tokenizer), answered)


def chat_replies(request: ChatRequest, tokenizer: Tokenizer, answered: Answered) -> Result:
    return _generations(request.sampling, partial(_reply, request, tokenizer), answered)


def _generations(sampling: Sampling, decode: Callable[[Part, Outcome], Generation], answered: Answered) -> Result:
    generations = []
    for part, outcomes in answered:
        # With nothing to generate, all choices are the same one.
        for outcome in outcomes if len(outcomes) == sampling.n else (list(outcomes) or [Outcome()]) * sampling.n:
            generations.append(decode(part, outcome))
    return Result(row=0, generations=tuple(generations))


def _checked_continuation(request: CompletionRequest, tokenizer: Tokenizer, part: Part, outcome: Outcome) -> Generation:
    _check_json(request.sampling, outcome, outcome.text)
    return continuation(request, tokenizer, part, outcome)


def continuation(request: CompletionRequest, tokenizer: Tokenizer, part: Part, outcome: Outcome) -> Generation:
    prompt = prompt_text(part, tokenizer)
    text = prompt + outcome.text if request.echo else outcome.text
    if request.sampling.logprobs is None:
        return Generation(text, outcome.finish_reason)
    offsets = Offsets(tokenizer, len(prompt), tokenizer.special_tokens).extend(outcome.generated)
    if not request.echo:
        return Generation(text, outcome.finish_reason, positions_of(outcome.scores, offsets, tokenizer))
    starts = tokenizer.offsets(prompt) if is_as_sent(part) else Offsets(tokenizer).extend(part.tokens)
    first = Position(Alternative(part.tokens[0], tokenizer.token_bytes(part.tokens[0]), None), 0, ())
    return Generation(
        text, outcome.finish_reason, (first, *positions_of(outcome.scores, starts[1:] + offsets, tokenizer))
    )


def _check_json(sampling: Sampling, outcome: Outcome, answer: str) -> None:
    if sampling.json_schema is None:
        return
    if not outcome.is_cut:
        check_answer(sampling.json_schema, answer)
    # Only the finish reason "length" tells the reader of a text that it is cut off.
    elif sampling.needs_whole_json or outcome.finish_reason != "length":
        raise cut_off("the JSON answer", outcome)


def _reply(request: ChatRequest, tokenizer: Tokenizer, part: Part, outcome: Outcome) -> Generation:
    reader = ReplyReader(request, str(part.source), tokenizer)
    sections = reader.sections(outcome.text)
    generation = reader.generation(sections, outcome)
    if not reader.has_calls(sections):
        _check_json(request.sampling, outcome, generation.text)
    if request.sampling.logprobs is None and sections.reasoning is None:
        return generation
    offsets = Offsets(tokenizer, 0, reader.hidden_tokens).extend(outcome.generated)
    if sections.reasoning is not None:
        generation = replace(generation, reasoning_tokens=bisect_left(offsets, sections.content_start))
    if request.sampling.logprobs is None:
        return generation
    # A chat lists the tokens of its reasoning and its content, so not the end of the turn, a stop string or a call.
    count = bisect_left(offsets, sections.content_end)
    return replace(generation, positions=positions_of(outcome.scores[:count], offsets[:count], tokenizer))
