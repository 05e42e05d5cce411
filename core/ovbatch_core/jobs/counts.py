"""What one finished row adds to its job's sums."""

from collections import Counter
from copy import copy

from ovbatch_core.domain.jobs import Job, JobCounts
from ovbatch_core.domain.results import Result
from ovbatch_core.domain.rows import GROUP, Fields
from ovbatch_core.protocol import shapes
from ovbatch_core.protocol.grading.gold import cell_text


def group_of(fields: Fields) -> str:
    """A row with no value is in the group "". Postgres cannot store a NUL."""
    return "" if fields.get(GROUP) is None else cell_text(fields[GROUP]).replace("\0", "\\0")


def row_counts(job: Job, fields: Fields, result: Result) -> JobCounts:
    if result.error_code:
        return JobCounts(failures=Counter([result.error_code]))
    metrics = copy(shapes.grader_of(job.shape, fields, job.options).grade(fields, result).counts)
    metrics.succeeded = 1
    return JobCounts(
        **vars(metrics),
        groups={group_of(fields): metrics} if job.options.group_by else {},
        truncated=int(result.truncated),
        reused=int(result.reused),
        prompt_tokens=result.prompt_tokens,
        completion_tokens=result.completion_tokens,
    )
