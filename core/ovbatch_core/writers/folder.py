"""Writes results as a folder of Parquet parts, which DuckDB, Spark and `datasets` read as one table."""

import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from ovbatch_core.errors import UsageError
from ovbatch_core.jobs.export import Export
from ovbatch_core.locations import S3Object, locate
from ovbatch_core.scratch import check_writable, scratch_file
from ovbatch_core.writers.columnar.embeddings import tables_of
from ovbatch_core.writers.destination import Output, Write, refuse_inside_input
from ovbatch_core.writers.parquet import write_tables

PART_BYTES = 256 * 2**20  # in memory

_DONE = "_SUCCESS"
_OWN_FILE = re.compile(rf"part-[0-9]{{5,}}\.parquet|{_DONE}")


def open_output(path: str | None, *, inputs: Sequence[str] = (), changed_only: bool = False) -> Output:
    """A path that ends in a slash is a folder."""
    is_folder = path is not None and (path.partition("?")[0] if path.startswith("s3://") else path).endswith(
        ("/", "\\")
    )
    return (FolderOutput if is_folder else Output)(path, inputs=inputs, changed_only=changed_only)


class FolderOutput(Output):
    def __init__(self, path: str | None, *, inputs: Sequence[str] = (), changed_only: bool = False) -> None:
        super().__init__(None, changed_only=changed_only)
        self.format, self._location = "parquet", locate(path or ".")
        assert self._location
        refuse_inside_input(self._location, inputs)
        try:
            self._earlier_files()
            if isinstance(self._location, Path):
                check_writable(self._location.absolute().parent)
        except OSError as error:
            raise UsageError(f"cannot write {self}: {error.strerror or error}") from None

    def write(self, export: Export) -> None:
        with self._reporting_failure(export.job.id):
            tables = tables_of(export)
            self._write_parts(tables.schema, tables)

    def _deliver(self, write: Write) -> None:
        with scratch_file() as stream:
            write(stream)
            with closing(pq.ParquetFile(stream)) as file:
                self._write_parts(file.schema_arrow, map(file.read_row_group, range(file.num_row_groups)))

    def _write_parts(self, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
        """They are written elsewhere first, so that a failure leaves the earlier ones."""
        place = self._location
        if isinstance(place, Path):
            place = place.resolve()
        with tempfile.TemporaryDirectory(
            prefix=".ovbatch-", dir=place.parent if isinstance(place, Path) else None
        ) as top:
            (folder := Path(top, "parts")).mkdir()
            for number, run in enumerate(_runs(iter(tables))):
                with (folder / f"part-{number:05}.parquet").open("wb") as stream:
                    write_tables(schema, run, stream)
            earlier = self._earlier_files()
            if isinstance(place, S3Object):
                _replace_objects(place, earlier, folder)
            elif place:
                if place.exists():
                    place.rename(Path(top, "earlier"))
                folder.rename(place)

    def _earlier_files(self) -> list[str]:
        """Those of an earlier export. A folder that holds anything else is refused."""
        place = self._location
        if isinstance(place, S3Object):
            files, path = place.file_system(), str(place.key)
        else:
            files, path = fs.LocalFileSystem(), str(Path(str(place)).absolute())  # Arrow takes run-10:30 for a URL
        if files.get_file_info(path).is_file:
            raise UsageError(f"{self} is a file; name a folder for the results, or leave out the slash")
        entries = files.get_file_info(fs.FileSelector(path, allow_not_found=True))
        for entry in entries:
            if not (entry.is_file and _OWN_FILE.fullmatch(entry.base_name) and _holds_results(files, entry)):
                raise UsageError(f"{self} holds {entry.base_name}, which is no result; name a new or empty folder")
        return sorted(entry.path for entry in entries)


def _holds_results(files: fs.FileSystem, entry: fs.FileInfo) -> bool:
    with suppress(pa.ArrowInvalid):
        return entry.base_name == _DONE or b"ovbatch.job" in (
            pq.read_schema(entry.path, filesystem=files).metadata or {}
        )
    return False


def _replace_objects(place: S3Object, earlier: list[str], folder: Path) -> None:
    """S3 cannot rename a folder, so the marker goes first and comes back last."""
    bucket = place.file_system()
    for path in earlier:
        bucket.delete_file(path)
    (marker := folder / _DONE).touch()
    for file in [*sorted(folder.glob("part-*")), marker]:
        fs.copy_files(str(file), f"{place.key}/{file.name}", destination_filesystem=bucket)


def _runs(tables: Iterator[pa.Table]) -> Iterator[Iterator[pa.Table]]:
    """There is one even with no rows, which gives the table its columns."""

    def run(first: pa.Table) -> Iterator[pa.Table]:
        size = 0
        for table in chain([first], tables):
            yield table
            if (size := size + table.nbytes) >= PART_BYTES:
                return

    first = next(tables, None)
    yield iter(()) if first is None else run(first)
    yield from map(run, tables)
