"""Finds the files that paths, globs and folders name: on this machine, on S3 or on Hugging Face."""

import errno
import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice, takewhile
from pathlib import Path, PurePosixPath
from typing import BinaryIO, cast

import pyarrow as pa
from fsspec import AbstractFileSystem
from fsspec.implementations.arrow import ArrowFSWrapper
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import glob_translate

from ovbatch_core.errors import UsageError
from ovbatch_core.json_codec import escape_surrogates
from ovbatch_core.locations import HUB, S3Object, has_wildcard, locate
from ovbatch_core.readers.typed_rows import first_line

log = logging.getLogger(__name__)

MAX_FILES = 200_000


@dataclass(frozen=True, slots=True)
class PartFile:
    """One file of an input."""

    store: AbstractFileSystem
    path: str
    name: str  # below the folder, or below the fixed beginning of the glob

    @property
    def is_local(self) -> bool:
        return isinstance(self.store, LocalFileSystem)

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """A remote file is read by ranges."""
        with (
            _reporting_failures(),
            Path(self.path).open("rb") if self.is_local else self.store.open(self.path, cache_type="none") as stream,
        ):
            yield cast(BinaryIO, stream)

    def starts_with(self, magic: bytes) -> bool:
        with self.open() as stream:
            return stream.read(len(magic)) == magic

    def as_local_file(self, folder: Path) -> Path:
        if self.is_local:
            return Path(self.path)
        with _reporting_failures():
            self.store.get_file(self.path, str(copy := folder / f"copy{''.join(Path(self.name).suffixes[-2:])}"))
        return copy


@dataclass(frozen=True)
class Listing:
    parts: list[PartFile]  # in natural order, with part-2 before part-10
    is_folder: bool
    is_one_file: bool


def list_files(paths: Sequence[str]) -> Listing:
    with _reporting_failures():
        found = [_Path(text, is_alone=len(paths) == 1) for text in dict.fromkeys(paths)]
        parts = list(islice(chain.from_iterable(path.parts() for path in found), MAX_FILES + 1))
    if len(parts) > MAX_FILES:
        raise UsageError(f"it has more files than the limit of {MAX_FILES:,}; make a job of each subfolder")
    distinct = {(part.is_local and os.path.normpath(part.path)) or part.path: part for part in parts}
    in_order = sorted(distinct.values(), key=lambda part: (_with_long_numbers(part.name), part.name))
    return Listing(in_order, any(path.is_folder for path in found), len(found) == 1 and found[0].is_file)


class _Path:
    """As the user typed it. The name of a file or a folder that exists is never a pattern."""

    def __init__(self, text: str, *, is_alone: bool) -> None:
        self._store, self._path, self._shown = _store_of(text)
        self._is_alone = is_alone
        try:
            kind = self._store.info(self._path)["type"]
        except OSError as error:
            # On Windows a name with * or ? is not missing but invalid.
            if not (isinstance(error, FileNotFoundError) or error.errno == errno.EINVAL):
                raise
            if not has_wildcard(self._path):
                raise self._refusal(
                    "there is no such object" if "://" in text else "No such file or directory"
                ) from None
            kind = None
        self.is_folder, self.is_file = kind == "directory", kind not in (None, "directory")

    def parts(self) -> Iterator[PartFile]:
        if self.is_file:
            name = PurePosixPath(self._path).name if self._is_alone else self._shown
            yield PartFile(self._store, self._path, escape_surrogates(name))
            return
        steps = self._path.rstrip("/").split("/")
        fixed = steps if self.is_folder else list(takewhile(lambda step: not has_wildcard(step), steps))
        pattern = "/".join(steps[len(fixed) :]) or "**"
        matches = re.compile(glob_translate(pattern)).match
        shown = self._shown.rstrip("/").split("/")
        prefix = "" if self._is_alone else "".join(f"{step}/" for step in shown[: len(shown) + len(fixed) - len(steps)])
        has_any, depth = False, None if "**" in pattern else pattern.count("/")
        for name in self._files_below(folder := "/".join(fixed), depth):
            if matches(name):
                has_any = True
                part = PartFile(self._store, f"{folder}/{name}", escape_surrogates(prefix + name))
                if part.is_local and not Path(part.path).is_file():
                    raise UsageError(f"{part.name} is a link to no file; mend it or remove it")
                yield part
        if not (has_any or self.is_folder):
            raise self._refusal("no file matches it")

    def _files_below(self, folder: str, depth: int | None) -> Iterator[str]:
        """A folder that cannot be listed is an error, since its rows would seem to be gone."""
        for entry in self._store.ls(f"{folder}/", detail=True):
            path = entry["name"].rstrip("/")
            name = path.rpartition("/")[2]
            if name == "_delta_log":
                raise UsageError(
                    "it is a Delta table, whose files also hold deleted rows; export the table as plain Parquet"
                )
            if (name.startswith(".") and "=" not in name) or len(path) <= len(folder):
                continue
            is_link = entry.get("islink")  # fsspec lists a link as "other", whatever it leads to
            if is_link and Path(path).is_dir():
                if depth != 0:
                    log.warning("%s is a link to a folder, and is not read; name it as an input.", path)
            elif is_link or entry["type"] == "file":
                yield name
            elif entry["type"] == "directory" and depth != 0:
                yield from (f"{name}/{below}" for below in self._files_below(path, depth and depth - 1))

    def _refusal(self, reason: str) -> UsageError:
        return UsageError(reason if self._is_alone else f"{self._shown}: {reason}")


def _store_of(text: str) -> tuple[AbstractFileSystem, str, str]:
    """With the path in it, and the path for a message."""
    if text.startswith(HUB):
        from huggingface_hub import HfFileSystem

        return HfFileSystem(skip_instance_cache=True), text.removeprefix(HUB).rstrip("/"), text
    location = locate(text)
    if isinstance(location, S3Object):
        return ArrowFSWrapper(location.file_system(), skip_instance_cache=True), str(location.key), str(location)
    if location is None:
        raise UsageError("standard input cannot be one of several inputs")
    return LocalFileSystem(), Path(os.path.abspath(location)).as_posix(), location.as_posix()  # noqa: PTH100 (it keeps links)


@contextmanager
def _reporting_failures() -> Iterator[None]:
    import httpx

    try:
        yield
    except (httpx.HTTPError, pa.ArrowException, NotImplementedError, ValueError, OverflowError) as error:
        raise UsageError(first_line(error)) from None


def _with_long_numbers(name: str) -> str:
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name)
