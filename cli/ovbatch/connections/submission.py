"""An input and the options of the job that is made from it."""

import hashlib
import io
import json
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import get_args

from ovbatch_core.constants import MAX_PRIORITY, Precision
from ovbatch_core.domain.jobs import SUBMIT_KEY_PREFIX, JobOptions, NewJob, TableDestination
from ovbatch_core.domain.read_options import ReadOptions
from ovbatch_core.errors import UsageError
from ovbatch_core.protocol.sampling import check_defaults
from ovbatch_core.protocol.submit import check_options, for_input
from ovbatch_core.readers.inputs import input_name, open_input
from ovbatch_core.readers.inputs.base import Input


@dataclass(frozen=True)
class Submission:
    path: Path | str | tuple[str, ...] = field(repr=False)  # INPUT as it was typed, which may hold a password
    _: KW_ONLY
    model: str | None = None
    precision: Precision = "exact"
    options: JobOptions = JobOptions()  # noqa: RUF009 (it is frozen)
    reading: ReadOptions = ReadOptions()  # noqa: RUF009 (it is frozen)
    priority: int = 0
    strict: bool = False
    destination: TableDestination | None = None

    def __post_init__(self) -> None:
        check_defaults(self.options.defaults)
        check_options(self.options)
        if self.precision not in get_args(Precision):
            raise UsageError(f"the precision {self.precision!r} is not one of {', '.join(get_args(Precision))}")
        if not isinstance(self.priority, int) or abs(self.priority) > MAX_PRIORITY:
            raise UsageError(f"the priority {self.priority!r} is not from {-MAX_PRIORITY} to {MAX_PRIORITY}")

    @property
    def paths(self) -> tuple[str, ...]:
        return self.path if isinstance(self.path, tuple) else (str(self.path),)

    @property
    def name(self) -> str:
        return input_name(self.paths, self.reading)

    def new_job(self, resume_key: str | None = None) -> NewJob:
        return NewJob(
            input_name=self.name,
            model=self.model,
            precision=self.precision,
            options=for_input(self.options, self.reading),
            priority=self.priority,
            resume_key=resume_key,
            destination=self.destination,
        )

    def open(self) -> AbstractContextManager[Input]:
        return open_input(self.paths, self.reading)

    def resume_key(self, source: Input) -> str:
        """Equal for submissions that would give the same results, if the source is one file. Else its rows tell."""
        # Only what the user chose, so that an option added later does not change the key of a stored job.
        chosen = [part.model_dump(exclude_defaults=True) for part in (self.options, self.reading)]
        digest = hashlib.sha256(
            json.dumps([self.model, self.precision, self.strict, *chosen], sort_keys=True, default=str).encode()
        )
        with source.file.open("rb") if source.file else io.BytesIO(source.name.encode()) as stream:
            while chunk := stream.read(2**20):
                digest.update(chunk)
        return digest.hexdigest()

    def reading_key(self, source: Input) -> str:
        """For `submit`, which resumes only a reading that broke off."""
        table = self.destination and hashlib.sha256(str(vars(self.destination)).encode()).hexdigest()
        return f"{SUBMIT_KEY_PREFIX}{self.resume_key(source)}-{table}"
