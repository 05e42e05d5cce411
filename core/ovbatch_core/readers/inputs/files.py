"""Turns a pipe, a folder or an S3 object into one local file, since the readers need to read it twice."""

import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

from pyarrow import fs

from ovbatch_core.domain.read_options import ReadOptions
from ovbatch_core.errors import UsageError
from ovbatch_core.locations import Location, S3Object, locate
from ovbatch_core.readers.inputs.base import Input, LocalFile
from ovbatch_core.readers.inputs.parquet_folder import join_folder


def name_of(paths: Sequence[str]) -> str:
    place = locate(paths[0])
    return (place.name or str(place)).encode(errors="replace").decode() if place else "standard input"


@contextmanager
def open_files(paths: Sequence[str], options: ReadOptions) -> Iterator[Input]:
    location = locate(paths[0])
    with tempfile.TemporaryDirectory(prefix="ovbatch-") as scratch:
        try:
            file = _fetch(location, Path(scratch, "input"))
            if file.is_dir():
                folder, file = file, Path(scratch, "joined")
                join_folder(folder, file, options.limit)
        except (OSError, UsageError) as error:
            reason = getattr(error, "strerror", None) or error
            raise UsageError(f"cannot read {location or 'standard input'}: {reason}") from None
        yield LocalFile(name_of(paths), options, file)


def _fetch(location: Location | None, copy: Path) -> Path:
    if isinstance(location, S3Object):
        _download(location, copy)
        return copy
    if location and location.is_dir():
        return location
    with location.open("rb") if location else nullcontext(sys.stdin.buffer) as stream:
        if location and location.is_file():
            return location
        with copy.open("wb") as target:
            shutil.copyfileobj(stream, target)
    return copy


def _download(location: S3Object, copy: Path) -> None:
    bucket, key = location.file_system(), str(location.key)
    found = bucket.get_file_info(key)
    if found.type == fs.FileType.NotFound:
        raise UsageError("there is no such object")
    for entry in [found] if found.is_file else bucket.get_file_info(fs.FileSelector(key, recursive=True)):
        below = Path(entry.path).relative_to(key)
        # A key is any text, and must not lead out of the copy.
        if entry.is_file and ".." not in below.parts:
            (copy / below).parent.mkdir(parents=True, exist_ok=True)
            fs.copy_files(entry.path, str(copy / below), source_filesystem=bucket)
