"""Temporary files and folders. What a killed process leaves is removed by the next that needs a folder."""

import os
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, cast

from filelock import FileLock

_PREFIX = "ovbatch-scratch-"


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A lock marks it as in use. A process id could not, since containers that share a disk repeat them."""
    remove_abandoned_folders()
    top = Path(tempfile.mkdtemp(prefix=_PREFIX))
    try:
        with FileLock(top / "lock", thread_local=False):
            (top / "files").mkdir()
            yield top / "files"
    finally:
        _remove(top)


def remove_abandoned_folders() -> None:
    user = 0  # all that Windows reports
    if sys.platform != "win32":
        user = os.getuid()
    # One without `files` is so new that its owner may not have locked it yet.
    for files in list(Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/files")):
        with suppress(OSError):  # which a held lock raises too
            if files.parent.lstat().st_uid == user:
                with FileLock(files.with_name("lock"), timeout=0):
                    pass
                _remove(files.parent)


def _remove(top: Path) -> None:
    """Windows deletes no file that is still open. Such a folder stays, for a later process to remove."""
    shutil.rmtree(top / "files", ignore_errors=True)
    if not (top / "files").exists():
        shutil.rmtree(top, ignore_errors=True)


def scratch_file() -> BinaryIO:
    """The system removes it, even when the process is killed."""
    return cast("BinaryIO", tempfile.TemporaryFile())  # on Windows, a wrapper with the same methods


def check_writable(folder: Path) -> None:
    """Makes the folder, and raises OSError if it takes no files."""
    folder.mkdir(parents=True, exist_ok=True)
    # Not with tempfile, which on Windows answers a refusal by trying two billion other names.
    (probe := folder / f".ovbatch-{uuid.uuid4().hex[:8]}.probe").touch()
    probe.unlink()
