"""What a comparison has found, as `ovbatch compare --json` prints it."""

from pydantic import BaseModel, computed_field

from ovbatch.comparison.statistics import ALPHA


class ComparedJob(BaseModel):
    id: str
    model: str | None
    precision: str
    value: float | None = None  # its accuracy, or its mean logprob
    right_alone: int | None = None  # the rows that the other job has wrong
    perplexity: float | None = None
    scored_tokens: int | None = None
    failed: int = 0
    failed_examples: list[str] = []


class Comparison(BaseModel):
    """Every figure is over the same `compared` rows, and a difference is the second job's less the first's."""

    metric: str
    first: ComparedJob
    second: ComparedJob
    difference: float | None = None
    interval: tuple[float, float] | None = None
    p_value: float | None = None
    agreement: float | None = None  # the share of equal answers, or the mean cosine
    rows: int
    compared: int
    changed: int
    failed: int  # in either job
    unmeasured: int  # succeeded, but do not fit the metric
    paired_by_place: int
    different_inputs: int

    @computed_field  # type: ignore[prop-decorator]
    @property
    def significant(self) -> bool | None:
        """Rounding alone can pass the test, so some row must have changed."""
        return None if self.p_value is None else self.p_value < ALPHA and self.changed > 0
