"""A job as code outside the database layer sees it: what was asked, and how far it is."""

from collections import Counter
from copy import copy
from dataclasses import dataclass, field, fields, replace
from enum import Enum
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from ovbatch_core.constants import GoldForm, Precision, Side
from ovbatch_core.domain.auto import NO_AUTO_COUNTS, AutoCounts
from ovbatch_core.domain.questions import Classifier, Question
from ovbatch_core.domain.read_options import ReadOptions
from ovbatch_core.domain.teams import OPERATOR

Shape = Literal["openai", "plain"]
_Counts = TypeVar("_Counts", bound="MetricCounts")

SUBMIT_KEY_PREFIX = "submit-"  # of a resume key that no `run` takes up
MIN_LEASE_ROWS = 16  # a shard is not cut smaller to suit a worker's speed, since fewer rows make inefficient batches
MAX_SHARDS_PER_CLAIM = 64


class Status(str, Enum):
    """The statuses of OpenAI's batch object that a job can have."""

    VALIDATING = "validating"
    IN_PROGRESS = "in_progress"
    FINALIZING = "finalizing"  # stored as completed, while its table is still being loaded
    CANCELLING = "cancelling"
    COMPLETED = "completed"
    CANCELLED = "cancelled"
    FAILED = "failed"
    EXPIRED = "expired"

    @property
    def is_final(self) -> bool:
        return self in (Status.COMPLETED, Status.CANCELLED, Status.FAILED, Status.EXPIRED)


class JobOptions(BaseModel):
    """What applies to all of a job's rows."""

    model_config = ConfigDict(frozen=True)

    defaults: dict[str, Any] = {}  # request options for the rows that do not give them
    overrides: dict[str, Any] = {}  # request options that a retry puts above the rows' own
    truncate: Side | None = None
    prefix: str | None = None  # goes before each text to embed, in place of the model's default prompt
    prompt_name: str | None = None  # picks that prefix from the model's own prompts
    chunk: int | None = Field(default=None, ge=1)  # embeds each text in chunks of this many tokens
    overlap: int = Field(default=0, ge=0)  # the tokens that a chunk shares with the one before
    stable_chunks: bool = False  # cuts at headings, paragraphs and sentences
    text_kind: Literal["embed", "score"] | None = None  # what "text" rows must be taken for; else the model decides
    text_column: str | None = None  # the name that the input had in the user's file, for errors
    reuse: str | None = None  # the id of the job whose results may be copied
    questions: tuple[Question, ...] = ()  # asked of each "text" row
    system: str | None = None  # the system message before those questions
    calibrate: bool = False
    label_bias: tuple[float, ...] | None = None  # what calibration measured; the first worker to finish it sets it
    classifier: Classifier | None = None  # the model's head, if it has one; the first claim sets it
    choices_column: str | None = None  # with it, choices may have labels, and get the space before them
    gold_column: str | None = None
    gold_as: GoldForm | None = None  # how the gold names a choice or a label; else each row's value tells
    gold_question: int = Field(default=0, ge=0)  # the index of the question that the gold answers
    match: str | None = None  # how a generated answer is compared with the gold
    group_by: str | None = None  # the column by whose values the metrics are split
    flatten: bool = False  # each property of a JSON answer gets a column
    reading: ReadOptions = ReadOptions()  # for an upload that a server reads after the create call

    @property
    def label_questions(self) -> tuple[Question, ...]:
        """Those that were asked, or the one that a classifier answers."""
        own = self.classifier and self.classifier.question
        return self.questions or ((own,) if own else ())

    @model_validator(mode="after")
    def _check_calibration(self) -> "JobOptions":
        labels = sum(len(question.labels) for question in self.questions)
        if (self.calibrate and not labels) or len(self.label_bias or ()) not in (0, labels):
            raise ValueError("calibration needs questions, and has one value for each of their labels")
        if self.gold_question >= max(len(self.questions), 1):
            raise ValueError("gold_question is the index of no question")
        return self


@dataclass
class MetricCounts:
    """The sums that the metrics come from, over the rows that succeeded."""

    succeeded: int = 0
    graded: int = 0  # rows with a usable gold
    ungraded: Counter[str] = field(default_factory=Counter)  # the other rows of a job with a gold, by reason
    correct: int = 0
    correct_normalized: int = 0  # by logprob per character
    labels: Counter[str] = field(default_factory=Counter)  # rows by "question/label", as indexes
    confusion: Counter[str] = field(default_factory=Counter)  # rows by "gold label/chosen label", as indexes
    ranked: int = 0  # rows of documents with a usable gold
    ndcg: float = 0.0
    reciprocal_rank: float = 0.0
    text_tokens: int = 0  # of whole texts that were scored
    text_logprob: float = 0.0

    def __add__(self: _Counts, other: _Counts) -> _Counts:
        total = copy(self)
        total.include(other)
        return total

    def include(self: _Counts, other: _Counts) -> None:
        """Adds in place. No field's own value is changed, so copies may share those."""
        for name, value in vars(other).items():
            if value:
                setattr(self, name, _sum(getattr(self, name), value))


def _sum(one: Any, other: Any) -> Any:
    if type(one) is dict:
        return one | {key: one[key] + value if key in one else value for key, value in other.items()}
    return one + other


@dataclass
class JobCounts(MetricCounts):
    """Sums over finished rows. Each commit adds its own to the job's, so no status reads a result file."""

    failures: Counter[str] = field(default_factory=Counter)  # rows by error code
    truncated: int = 0
    reused: int = 0  # rows copied from an earlier job
    repeated: int = 0  # rows copied from an identical row of this job
    prompt_tokens: int = 0
    completion_tokens: int = 0
    computed_tokens: int = 0  # went through the model
    estimated_tokens: int = 0  # the part of computed_tokens that the generation pipeline cannot confirm
    shared_tokens: int = 0  # were not computed, because another request had the same prefix
    groups: dict[str, MetricCounts] = field(default_factory=dict)  # by the value of the --group-by column
    auto: AutoCounts = field(default_factory=lambda: NO_AUTO_COUNTS)

    @property
    def failed(self) -> int:
        return self.failures.total()

    @property
    def finished(self) -> int:
        return self.succeeded + self.failed


@dataclass(frozen=True)
class TableDestination:
    """A table of the user's that results are loaded into."""

    name: str
    url: str | None = field(default=None, repr=False)  # None for ovbatch's own database; stored with no password
    mix_models: bool = False
    kept_columns: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Job:
    id: str
    status: Status
    input_name: str
    model: str | None  # None until ingest has read a row that names one
    precision: Precision
    options: JobOptions
    priority: int
    shape: Shape | None
    kinds: tuple[str, ...]  # the kinds of row in its input
    total: int
    windows: int
    counts: JobCounts
    fingerprint: str | None  # set by the first claim
    embedding_width: int | None  # set with the fingerprint; None for a language model
    error: str | None
    created_at: float
    published_at: float | None
    started_at: float | None
    cancelling_at: float | None
    ended_at: float | None
    has_unread_input: bool = False  # `total`, `windows` and `kinds` are then those of the part that has been read
    intake_token: int = 0  # rises when another submitter takes over the reading, and so voids the earlier one
    destination: TableDestination | None = None  # workers load it as the rows finish
    load_due_at: float | None = None  # when any of them may take up that load; None once there is no more to do
    load_error: str | None = None
    team: str = OPERATOR

    @classmethod
    def unstored(
        cls, shape: Shape | None, kinds: tuple[str, ...], options: JobOptions, embedding_width: int | None = None
    ) -> "Job":
        """Only for the names and types of the result columns. Its other fields are None."""
        unknown: dict[str, Any] = dict.fromkeys(each.name for each in fields(cls))
        return replace(cls(**unknown), shape=shape, kinds=kinds, options=options, embedding_width=embedding_width)


@dataclass(frozen=True)
class ModelVersion:
    """A model that a worker can run jobs on."""

    model: str
    precision: Precision
    fingerprint: str
    embedding_width: int | None
    classifier: Classifier | None = None


@dataclass(frozen=True)
class Lease:
    """The right to record one shard's results. A later claim of the shard has a higher token, and voids it."""

    job: Job
    shard: int
    token: int
    window: int
    row_group: int
    rows: tuple[int, ...] | None  # None for the whole row group
    size: int
    suspect: bool  # it was in an engine that died, so it runs with no other shard
    crashes: int  # how often its one row has killed the engine, alone


@dataclass(frozen=True, kw_only=True)
class NewJob:
    input_name: str
    model: str | None = None
    precision: Precision = "exact"
    options: JobOptions = JobOptions()  # noqa: RUF009 (it is frozen)
    priority: int = 0
    resume_key: str | None = None
    destination: TableDestination | None = None
    team: str = OPERATOR
