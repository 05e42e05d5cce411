"""A job's metrics, or those of one group of its rows, from its counts."""

import math
from statistics import NormalDist, fmean

from pydantic import BaseModel

from ovbatch_core.domain.jobs import Job, MetricCounts

_Z = NormalDist().inv_cdf(0.975)


class Estimate(BaseModel):
    value: float
    standard_error: float | None  # None for a single row

    @classmethod
    def of_share(cls, hits: int, rows: int) -> "Estimate | None":
        if not rows:
            return None
        share = hits / rows
        return cls(value=share, standard_error=math.sqrt(share * (1 - share) / (rows - 1)) if rows > 1 else None)


class Metrics(BaseModel):
    graded_rows: int
    ungraded_rows: dict[str, int] = {}  # by reason: no_gold, unusable_gold or pattern_timeout
    accuracy: Estimate | None
    accuracy_interval: tuple[float, float] | None = None  # Wilson's, at 95%
    normalized_accuracy: Estimate | None
    macro_f1: float | None = None
    confusion: dict[str, dict[str, int]] | None = None  # rows by gold label, then by the model's; no zeros
    label_counts: dict[str, dict[str, int]] = {}  # rows by question, then by label
    ndcg_at_10: float | None = None
    mrr: float | None = None  # the mean reciprocal rank of the first relevant document
    perplexity: float | None


class GroupMetrics(Metrics):
    rows: int  # that succeeded


def metrics_of(job: Job, counts: MetricCounts) -> Metrics:
    has_lengths = "choices" in job.kinds and not job.options.match
    confusion = _confusion(job, counts) if counts.confusion else None
    return Metrics(
        graded_rows=counts.graded + counts.ranked,
        ungraded_rows=dict(counts.ungraded.most_common()),
        accuracy=Estimate.of_share(counts.correct, counts.graded),
        accuracy_interval=wilson_interval(counts.correct, counts.graded) if counts.graded else None,
        normalized_accuracy=Estimate.of_share(counts.correct_normalized, counts.graded) if has_lengths else None,
        macro_f1=macro_f1(confusion) if confusion else None,
        confusion=confusion,
        label_counts={
            question.name or "label": {
                label.text: counts.labels[f"{number}/{index}"] for index, label in enumerate(question.labels)
            }
            for number, question in enumerate(job.options.label_questions)
        },
        ndcg_at_10=counts.ndcg / counts.ranked if counts.ranked else None,
        mrr=counts.reciprocal_rank / counts.ranked if counts.ranked else None,
        perplexity=math.exp(-counts.text_logprob / counts.text_tokens) if counts.text_tokens else None,
    )


def group_metrics(job: Job) -> dict[str, GroupMetrics]:
    groups = sorted(job.counts.groups.items())
    return {name: GroupMetrics(rows=counts.succeeded, **dict(metrics_of(job, counts))) for name, counts in groups}


def wilson_interval(hits: int, rows: int) -> tuple[float, float]:
    centre, half = hits + _Z**2 / 2, _Z * math.sqrt(hits * (rows - hits) / rows + _Z**2 / 4)
    return (centre - half) / (rows + _Z**2) if hits else 0.0, (centre + half) / (rows + _Z**2) if hits < rows else 1.0


def macro_f1(confusion: dict[str, dict[str, int]]) -> float:
    """Over the labels that are some row's gold or answer, as in scikit-learn."""

    def f1(label: str) -> float:
        own = confusion.get(label, {})
        return 2 * own.get(label, 0) / (sum(own.values()) + sum(row.get(label, 0) for row in confusion.values()))

    return fmean(map(f1, set(confusion).union(*confusion.values())))


def _confusion(job: Job, counts: MetricCounts) -> dict[str, dict[str, int]]:
    labels = job.options.label_questions[job.options.gold_question].labels
    table: dict[str, dict[str, int]] = {}
    for gold, chosen in sorted(tuple(map(int, key.split("/"))) for key in counts.confusion):
        table.setdefault(labels[gold].text, {})[labels[chosen].text] = counts.confusion[f"{gold}/{chosen}"]
    return table
