"""Any input as one file on this machine that can be read twice, which a pipe, a folder or an S3 object is not."""

import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from pyarrow import fs

from ovbatch_core.errors import UsageError
from ovbatch_core.locations import Location, S3Object
from ovbatch_core.readers.parquet_folder import join_folder


@contextmanager
def local_file(place: Location | None, limit: int | None = None) -> Iterator[Path]:
    """Of a folder, it has at least the first `limit` rows."""
    with tempfile.TemporaryDirectory(prefix="ovbatch-") as scratch:
        try:
            file = _fetched(place, Path(scratch, "input"))
            if file.is_dir():
                folder, file = file, Path(scratch, "joined")
                join_folder(folder, file, limit)
        except (OSError, UsageError) as error:
            reason = getattr(error, "strerror", None) or error
            raise UsageError(f"cannot read {place or 'standard input'}: {reason}") from None
        yield file


def _fetched(place: Location | None, copy: Path) -> Path:
    if isinstance(place, S3Object):
        _download(place, copy)
        return copy
    if place and place.is_dir():
        return place
    with place.open("rb") if place else nullcontext(sys.stdin.buffer) as stream:
        if place and place.is_file():
            return place
        with copy.open("wb") as target:
            shutil.copyfileobj(stream, target)
    return copy


def _download(place: S3Object, copy: Path) -> None:
    bucket, key = place.file_system(), str(place.key)
    found = bucket.get_file_info(key)
    if found.type == fs.FileType.NotFound:
        raise UsageError("there is no such object")
    for entry in [found] if found.is_file else bucket.get_file_info(fs.FileSelector(key, recursive=True)):
        below = Path(entry.path).relative_to(key)
        # A key is any text, and must not lead out of the copy.
        if entry.is_file and ".." not in below.parts:
            (copy / below).parent.mkdir(parents=True, exist_ok=True)
            fs.copy_files(entry.path, str(copy / below), source_filesystem=bucket)
