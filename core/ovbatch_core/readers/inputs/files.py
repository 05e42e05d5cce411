"""Opens what is named by paths: one file, a pipe, or the many files of a list, a glob or a folder."""

import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path, PurePosixPath

from ovbatch_core.domain.read_options import ReadOptions
from ovbatch_core.errors import UsageError
from ovbatch_core.locations import HUB, locate
from ovbatch_core.readers.detect import refusals_after
from ovbatch_core.readers.inputs.base import Input, LocalFile
from ovbatch_core.scratch import scratch_folder


def name_of(paths: Sequence[str]) -> str:
    place = PurePosixPath(paths[0]) if paths[0].startswith(HUB) else locate(paths[0])
    name = (place.name or str(place)).encode(errors="replace").decode() if place else "standard input"
    return name + f" and {len(paths) - 1:,} more" * (len(paths) > 1)


@contextmanager
def open_files(paths: Sequence[str], options: ReadOptions) -> Iterator[Input]:
    name = name_of(paths)
    shown = name if len(paths) > 1 else paths[0] if paths[0].startswith(HUB) else locate(paths[0]) or name
    with scratch_folder() as scratch:
        with refusals_after(f"cannot read {shown}"):
            source = _open(paths, name, options, scratch)
        yield source


def _open(paths: Sequence[str], name: str, options: ReadOptions, scratch: Path) -> Input:
    names_its_file = options.file_column is not None or options.format == "documents"
    if len(paths) == 1 and not paths[0].startswith(HUB):
        place = locate(paths[0])
        if place is None or (isinstance(place, Path) and place.exists() and not place.is_dir()):
            if not names_its_file:
                return LocalFile(name, options, _as_regular_file(place, scratch / "input"))
            if place is None or not place.is_file():
                raise UsageError("--file-column and --input-format documents need a file with a name")
    from ovbatch_core.readers.inputs.selection import open_parts  # its imports would slow down every small job

    return open_parts(paths, name, options, scratch)


def _as_regular_file(path: Path | None, copy: Path) -> Path:
    """A pipe is copied, since the readers need to read it twice."""
    with path.open("rb") if path else nullcontext(sys.stdin.buffer) as stream:
        if path and path.is_file():
            return path
        with copy.open("wb") as target:
            shutil.copyfileobj(stream, target)
    return copy
