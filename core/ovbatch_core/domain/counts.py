"""What one finished row adds to its job's sums."""

from collections import Counter

from ovbatch_core.domain.jobs import JobCounts
from ovbatch_core.domain.requests import Prompt, Request, ScoreRequest, TextRequest
from ovbatch_core.domain.results import Result


def row_counts(request: Request | None, result: Result) -> JobCounts:
    if result.error_code:
        return JobCounts(failures=Counter([result.error_code]))
    counts = JobCounts(
        succeeded=1,
        truncated=int(result.truncated),
        reused=int(result.reused),
        prompt_tokens=result.prompt_tokens,
        completion_tokens=result.completion_tokens,
    )
    if isinstance(request, ScoreRequest) and request.gold is not None:
        logprobs = [likelihood.logprob for likelihood in result.likelihoods]
        normalised = [
            logprob / _length(choice) for logprob, choice in zip(logprobs, request.continuations, strict=True)
        ]
        counts.graded = 1
        counts.correct = int(logprobs.index(max(logprobs)) == request.gold)
        counts.correct_normalized = int(normalised.index(max(normalised)) == request.gold)
    elif isinstance(request, TextRequest) and result.likelihoods:
        counts.text_tokens, counts.text_logprob = result.likelihoods[0].tokens, result.likelihoods[0].logprob
    return counts


def _length(choice: Prompt) -> int:
    """In characters, as lm-eval's acc_norm counts them: without the space that joins a choice to its context."""
    return max(len(choice.removeprefix(" ") if isinstance(choice, str) else choice), 1)
