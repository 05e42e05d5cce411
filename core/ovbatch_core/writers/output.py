"""Where results go: standard output, or a file that appears whole or not at all."""

import os
import sys
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from ovbatch_core.errors import OvbatchError, UsageError
from ovbatch_core.export import Export
from ovbatch_core.writers.jsonl import write_jsonl
from ovbatch_core.writers.parquet import write_parquet

_WRITERS: dict[str, Callable[[Export, BinaryIO], None]] = {
    ".jsonl": write_jsonl,
    ".ndjson": write_jsonl,
    ".parquet": write_parquet,
}


class Output:
    """It checks the destination as it is made, so that a mistake shows before the work and not after."""

    def __init__(self, path: Path | None, *, input_path: Path | None = None) -> None:
        self._path = None if path is None or str(path) == "-" else path
        if self._path is None:
            return
        if self._path.suffix.lower() not in _WRITERS:
            raise UsageError(f"the name {path} tells no format; end it in {' or '.join(_WRITERS)}")
        try:
            if self._path.is_dir():
                raise UsageError(f"{path} is a folder; name a file for the results")
            if input_path and input_path.exists() and self._path.exists() and self._path.samefile(input_path):
                raise UsageError(f"{path} is the input; name another file for the results")
            self._path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._path.parent).close()
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}") from None

    def __str__(self) -> str:
        return str(self._path or "standard output")

    def write(self, export: Export) -> None:
        try:
            if self._path is None:
                write_jsonl(export, sys.stdout.buffer)
                sys.stdout.buffer.flush()
            else:
                _write_whole(export, self._path)
        except BrokenPipeError:
            raise
        except OSError as error:
            advice = f"the results are kept, and `ovbatch results {export.job.id}` writes them again"
            raise OvbatchError(f"cannot write to {self}: {error.strerror or error}; {advice}") from None


def _write_whole(export: Export, path: Path) -> None:
    draft = path.with_name(f".ovbatch-{uuid.uuid4().hex[:8]}.partial")
    try:
        with draft.open("wb") as stream:
            _WRITERS[path.suffix.lower()](export, stream)
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
