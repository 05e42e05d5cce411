"""A file of requests, with the choices that make a job of it."""

import hashlib
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import KW_ONLY, dataclass
from pathlib import Path

from ovbatch_core.errors import UsageError
from ovbatch_core.jobs import JobOptions, Precision
from ovbatch_core.readers import Record
from ovbatch_core.readers.jsonl import read_jsonl
from ovbatch_core.rows.generation import check_defaults
from ovbatch_core.store.jobs import NewJob


@dataclass(frozen=True)
class Submission:
    path: Path
    _: KW_ONLY
    model: str | None = None
    precision: Precision = "exact"
    options: JobOptions = JobOptions()  # noqa: RUF009 (it is frozen)
    priority: int = 0
    strict: bool = False
    base: str | None = None  # these two say how to prepare the model, where this process does that
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        check_defaults(self.options.defaults)

    def new_job(self, resume_key: str | None = None) -> NewJob:
        name = "standard input" if str(self.path) == "-" else self.path.name
        return NewJob(
            input_name=name.encode(errors="replace").decode(),
            model=self.model,
            precision=self.precision,
            options=self.options,
            priority=self.priority,
            resume_key=resume_key,
        )

    def records(self, file: Path) -> Iterator[Record]:
        return read_jsonl(file)

    def resume_key(self, file: Path) -> str:
        """The same for two submissions whose results would be: by the file's content, not by its name."""
        digest = hashlib.sha256(repr((self.model, self.precision, self.strict, self.options, self.base)).encode())
        with file.open("rb") as stream:
            while chunk := stream.read(2**20):
                digest.update(chunk)
        return digest.hexdigest()

    @contextmanager
    def as_file(self) -> Iterator[Path]:
        """A file that can be read twice, which a pipe cannot."""
        with tempfile.TemporaryDirectory(prefix="ovbatch-") as folder:
            file = self.path
            try:
                with nullcontext(sys.stdin.buffer) if str(file) == "-" else file.open("rb") as stream:
                    if str(file) == "-" or not file.is_file():
                        file = Path(folder, "input")
                        with file.open("wb") as copy:
                            shutil.copyfileobj(stream, copy)
            except OSError as error:
                raise UsageError(f"cannot read {self.path}: {error.strerror}") from None
            yield file
