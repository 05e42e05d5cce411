"""Where results go: standard output, or a file or an S3 object that appears whole or not at all."""

import os
import sys
import tempfile
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from ovbatch_core.errors import OvbatchError, UsageError
from ovbatch_core.jobs.export import Export
from ovbatch_core.locations import Location, S3Object, locate
from ovbatch_core.writers.csv import write_csv
from ovbatch_core.writers.jsonl import write_jsonl
from ovbatch_core.writers.parquet import write_parquet

WRITERS: dict[str, Callable[[Export, BinaryIO], None]] = {
    "jsonl": write_jsonl,
    "parquet": write_parquet,
    "csv": write_csv,
}
_FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".parquet": "parquet", ".csv": "csv"}
_HOW_RESULTS_BEGIN = (b'{"row":', b'{"id":"batch_req_', b'"row","custom_id",')

Write = Callable[[BinaryIO], object]


class Output:
    """It checks the destination as it is made, so that a mistake shows before the work and not after."""

    def __init__(
        self, path: Path | str | None, *, input_path: Path | str | None = None, changed_only: bool = False
    ) -> None:
        self._place = place = None if path is None else locate(path)
        self.format = "jsonl"
        self.changed_only = changed_only
        if place is None:
            return
        self.format = _FORMATS.get(Path(place.name).suffix.lower(), "")
        if not self.format:
            raise UsageError(f"the name {place} tells no format; end it in .jsonl, .parquet or .csv")
        try:
            if input_path is not None and _is_part_of(place, locate(input_path)):
                raise UsageError(f"{place} is the input, or lies in it; name another file for the results")
            _check_writable(place)
        except OSError as error:
            raise UsageError(f"cannot write {place}: {error.strerror or error}") from None

    def __str__(self) -> str:
        return str(self._place or "standard output")

    def spare(self, input_name: str) -> None:
        """For a command that knows the input by its name alone: a file of that name must hold results."""
        if self._place and self._place.name == input_name and _holds_other_than_results(self._place):
            raise UsageError(f"{self} may be the job's input; name another file for the results, or remove it")

    def write(self, export: Export) -> None:
        self.fill(lambda stream: WRITERS[self.format](export, stream), job_id=export.job.id)

    def fill(self, write: Write, *, job_id: str = "JOB") -> None:
        """Delivers what `write` puts into a stream, which must be in this output's format."""
        try:
            self._deliver(write)
        except BrokenPipeError:
            raise
        except OSError as error:
            advice = f"the results are kept, and `ovbatch results {job_id}` writes them again"
            raise OvbatchError(f"cannot write to {self}: {error.strerror or error}; {advice}") from None

    def _deliver(self, write: Write) -> None:
        if self._place is None:
            write(sys.stdout.buffer)
            sys.stdout.buffer.flush()
        elif isinstance(self._place, S3Object):
            # A stream to S3 publishes what it has even when an exception ends it.
            with tempfile.TemporaryDirectory(prefix="ovbatch-") as folder:
                _write_whole(write, draft := Path(folder, "results"))
                fs.copy_files(str(draft), str(self._place.key), destination_filesystem=self._place.file_system())
        else:
            _write_whole(write, self._place)


def _write_whole(write: Write, path: Path) -> None:
    draft = path.with_name(f".ovbatch-{uuid.uuid4().hex[:8]}.partial")
    try:
        with draft.open("wb") as stream:
            write(stream)
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _is_part_of(place: Location, source: Location | None) -> bool:
    if isinstance(place, S3Object) or isinstance(source, S3Object):
        return isinstance(place, S3Object) and isinstance(source, S3Object) and place.key.is_relative_to(source.key)
    with suppress(OSError):
        status = source.stat() if source else os.fstat(0)
        holders = (place, *place.resolve().parents)
        return any(os.path.samestat(holder.stat(), status) for holder in holders if holder.exists())
    return False


def _check_writable(place: Location) -> None:
    if isinstance(place, S3Object):
        if place.file_system().get_file_info(place.key.parts[0]).type == fs.FileType.NotFound:
            raise UsageError(f"cannot write {place}: there is no such bucket")
    elif place.is_dir():
        raise UsageError(f"{place} is a folder; name a file for the results")
    else:
        place.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=place.parent).close()


def _holds_other_than_results(place: Location) -> bool:
    try:
        if isinstance(place, S3Object):
            file = place.file_system().open_input_file(str(place.key))
        else:
            file = pa.OSFile(str(place))
        with file:
            if (start := file.read(32)).startswith(b"PAR1"):
                return b"ovbatch.job" not in (pq.read_schema(file).metadata or {})
            return not start.startswith(_HOW_RESULTS_BEGIN)
    except (OSError, pa.ArrowException) as error:
        return not isinstance(error, FileNotFoundError)
