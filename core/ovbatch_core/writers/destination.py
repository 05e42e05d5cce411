"""Writes results to standard output, or atomically to a file or an S3 object."""

import os
import re
import sys
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from ovbatch_core.errors import OvbatchError, UsageError
from ovbatch_core.jobs.export import Export
from ovbatch_core.locations import Location, S3Object, has_wildcard, locate, scheme_of
from ovbatch_core.scratch import check_writable, scratch_folder
from ovbatch_core.writers.csv import write_csv
from ovbatch_core.writers.jsonl import write_jsonl
from ovbatch_core.writers.outcomes import write_outcomes
from ovbatch_core.writers.parquet import write_parquet

WRITERS: dict[str, Callable[[Export, BinaryIO], None]] = {
    "jsonl": write_jsonl,
    "parquet": write_parquet,
    "csv": write_csv,
    "outcomes": write_outcomes,
}
_FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".parquet": "parquet", ".csv": "csv"}
_RESULT_PREFIXES = (b'{"row":', b'{"id":"batch_req_', b'"row","custom_id",')

Write = Callable[[BinaryIO], object]


class Output:
    """The constructor checks the destination, so that a mistake shows before the job runs."""

    is_table = False

    def __init__(self, path: Path | str | None, *, inputs: Sequence[str] = (), changed_only: bool = False) -> None:
        self._location = location = None if path is None else locate(path)
        self.format = "jsonl"
        self.changed_only = changed_only
        if location is None:
            return
        self.format = _FORMATS.get(Path(location.name).suffix.lower(), "")
        if not self.format:
            raise UsageError(
                f"the name {location} tells no format that is written; "
                "end it in .jsonl, .parquet or .csv, or in / for a folder"
            )
        try:
            refuse_inside_input(location, inputs)
            _check_destination(location)
        except OSError as error:
            raise UsageError(f"cannot write {location}: {error.strerror or error}") from None

    def __str__(self) -> str:
        return str(self._location or "standard output")

    def refuse_if_input(self, input_name: str) -> None:
        """Refuses to overwrite a file that has the input's name, unless it holds results."""
        if self._location and self._location.name == input_name and _holds_other_than_results(self._location):
            raise UsageError(f"{self} may be the job's input; name another file for the results, or remove it")

    def write(self, export: Export) -> None:
        self.write_with(lambda stream: WRITERS[self.format](export, stream), job_id=export.job.id)

    def write_with(self, write: Write, *, job_id: str = "JOB") -> None:
        """Delivers what `write` puts into a stream, which must be in this output's format."""
        with self._reporting_failure(job_id):
            self._deliver(write)

    @contextmanager
    def _reporting_failure(self, job_id: str) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            raise
        except OSError as error:
            advice = f"the results are kept, and `ovbatch results {job_id}` writes them again"
            raise OvbatchError(f"cannot write to {self}: {error.strerror or error}; {advice}") from None

    def _deliver(self, write: Write) -> None:
        if self._location is None:
            write(sys.stdout.buffer)
            sys.stdout.buffer.flush()
        elif isinstance(self._location, S3Object):
            # A stream to S3 publishes what it has even when an exception ends it.
            with scratch_folder() as folder:
                _write_atomically(write, copy := folder / "results")
                fs.copy_files(str(copy), str(self._location.key), destination_filesystem=self._location.file_system())
        else:
            _write_atomically(write, self._location)


def _write_atomically(write: Write, path: Path) -> None:
    temporary = path.with_name(f".ovbatch-{uuid.uuid4().hex[:8]}.partial")
    try:
        with temporary.open("wb") as stream:
            write(stream)
            stream.flush()
            os.fsync(stream.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def refuse_inside_input(location: Location, inputs: Sequence[str]) -> None:
    if any(_is_part_of(location, locate(text)) for text in inputs if scheme_of(text) in (None, "s3")):
        raise UsageError(f"{location} is the input, or lies in it; name another file for the results")


def _is_part_of(location: Location, source: Location | None) -> bool:
    if isinstance(location, S3Object):
        key = source.key if isinstance(source, S3Object) else None
        return bool(key and (location.key.is_relative_to(key) or _matches(location.key, key)))
    if isinstance(source, S3Object):
        return False
    if source and _matches(location.absolute(), source.absolute()):
        return True
    with suppress(OSError):
        status = source.stat() if source else os.fstat(0)
        ancestors = (location, *location.resolve().parents)
        return any(os.path.samestat(ancestor.stat(), status) for ancestor in ancestors if ancestor.exists())
    return False


def _matches(path: PurePath, pattern: PurePath) -> bool:
    if not has_wildcard(pattern.as_posix()):
        return False
    from fsspec.utils import glob_translate

    try:
        return bool(re.match(glob_translate(pattern.as_posix()), path.as_posix()))
    except ValueError as error:
        raise UsageError(f"cannot read {pattern}: {error}") from None


def _check_destination(location: Location) -> None:
    if isinstance(location, S3Object):
        if location.file_system().get_file_info(location.key.parts[0]).type == fs.FileType.NotFound:
            raise UsageError(f"cannot write {location}: there is no such bucket")
    elif location.is_dir():
        raise UsageError(f"{location} is a folder; name a file for the results")
    else:
        check_writable(location.parent)


def _holds_other_than_results(location: Location) -> bool:
    try:
        if isinstance(location, S3Object):
            file = location.file_system().open_input_file(str(location.key))
        else:
            file = pa.OSFile(str(location))
        with file:
            if (start := file.read(32)).startswith(b"PAR1"):
                return b"ovbatch.job" not in (pq.read_schema(file).metadata or {})
            return not start.startswith(_RESULT_PREFIXES)
    except (OSError, pa.ArrowException) as error:
        return not isinstance(error, FileNotFoundError)
