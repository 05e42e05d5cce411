"""An input file and the options of the job that is made from it."""

import hashlib
import json
import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import get_args

from ovbatch_core.constants import MAX_PRIORITY, Precision
from ovbatch_core.domain.jobs import JobOptions, NewJob
from ovbatch_core.domain.read_options import ReadOptions, Warn
from ovbatch_core.domain.rows import Record
from ovbatch_core.errors import UsageError
from ovbatch_core.locations import locate
from ovbatch_core.protocol.sampling import check_defaults
from ovbatch_core.protocol.submit import check_options, for_input
from ovbatch_core.readers.detect import read_rows
from ovbatch_core.readers.fetch import local_file

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Submission:
    path: Path | str  # a file, a folder of Parquet, an s3:// URL, or - for standard input
    _: KW_ONLY
    model: str | None = None
    precision: Precision = "exact"
    options: JobOptions = JobOptions()  # noqa: RUF009 (it is frozen)
    reading: ReadOptions = ReadOptions()  # noqa: RUF009 (it is frozen)
    priority: int = 0
    strict: bool = False

    def __post_init__(self) -> None:
        check_defaults(self.options.defaults)
        check_options(self.options)
        if self.precision not in get_args(Precision):
            raise UsageError(f"the precision {self.precision!r} is not one of {', '.join(get_args(Precision))}")
        if not isinstance(self.priority, int) or abs(self.priority) > MAX_PRIORITY:
            raise UsageError(f"the priority {self.priority!r} is not from {-MAX_PRIORITY} to {MAX_PRIORITY}")

    @property
    def name(self) -> str:
        place = locate(self.path)
        return (place.name or str(place)).encode(errors="replace").decode() if place else "standard input"

    def new_job(self, resume_key: str | None = None) -> NewJob:
        return NewJob(
            input_name=self.name,
            model=self.model,
            precision=self.precision,
            options=for_input(self.options, self.reading),
            priority=self.priority,
            resume_key=resume_key,
        )

    def records(self, file: Path, warn: Warn = log.warning) -> Iterator[Record]:
        return read_rows(file, self.reading, name=self.name, warn=warn)

    def resume_key(self, file: Path) -> str:
        """Equal for submissions that would give the same results. It hashes the file's content, not its name."""
        # Only what the user chose, so that an option added later does not change the key of a stored job.
        chosen = [part.model_dump(exclude_defaults=True) for part in (self.options, self.reading)]
        digest = hashlib.sha256(
            json.dumps([self.model, self.precision, self.strict, *chosen], sort_keys=True, default=str).encode()
        )
        with file.open("rb") as stream:
            while chunk := stream.read(2**20):
                digest.update(chunk)
        return digest.hexdigest()

    def as_file(self) -> AbstractContextManager[Path]:
        return local_file(locate(self.path), self.reading.limit)
