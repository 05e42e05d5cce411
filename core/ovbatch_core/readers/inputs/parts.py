"""Reads many files as one input, each when its turn comes.

pyarrow.dataset would change rows: it reads `zip=007` as 7, skips `_key=1`, and puts part-10 before part-2.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext
from functools import cached_property, reduce
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from ovbatch_core.domain.read_options import ReadOptions, Warn
from ovbatch_core.domain.rows import Fields, Record
from ovbatch_core.errors import UsageError
from ovbatch_core.protocol.fields import quote_value
from ovbatch_core.readers import arrow, documents, parquet
from ovbatch_core.readers.compression import open_decompressed
from ovbatch_core.readers.csv.cell_types import CellType
from ovbatch_core.readers.detect import read_file, refusals_after
from ovbatch_core.readers.inputs.base import Input
from ovbatch_core.readers.inputs.listing import PartFile
from ovbatch_core.readers.typed_rows import cast, castable_type, check_names, first_line, records_of, refusing_damage

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
COLUMNAR: dict[str | None, Callable[[Any], Iterator[pa.RecordBatch]]] = {
    "parquet": parquet.read_batches,
    "arrow": arrow.read_batches,
}
_FILES_AT_ONCE = 8


class Parts(Input):
    """Files of any format. A folder `lang=de` gives the column `lang`."""

    def __init__(self, name: str, options: ReadOptions, parts: list[PartFile], scratch: Path) -> None:
        super().__init__(name, options)
        self._parts, self._scratch = parts, scratch

    def read(self, warn: Warn) -> Iterator[Record]:
        warned: set[str] = set()

        def warn_once(warning: str) -> None:
            if warning not in warned:
                warned.add(warning)
                warn(f"{part.name}, {warning}")

        for part, added in zip(self._parts, _partitions(self._parts), strict=True):
            with refusals_after(part.name):
                path = part.as_local_file(self._scratch)
                with open_decompressed(path) as stream:
                    if not stream.peek(1):
                        continue
                for record in read_file(path, part.name, self.options, warn_once):
                    fields = record.fields | {name: added[name] for name in added if name not in record.fields}
                    fields |= self._file_column(part, fields)
                    yield Record(record.line, fields, record.error, origin=f"{part.name}, {record.place}")

    def _file_column(self, part: PartFile, names: Any) -> Fields:
        if (name := self.options.file_column) is None:
            return {}
        if name in names:
            raise UsageError(
                f"--file-column names {quote_value(name)}, and there is such a column; choose another name"
            )
        return {name: part.name}


class Documents(Parts):
    """A row for each file, whose id is its name."""

    def read(self, warn: Warn) -> Iterator[Record]:
        for line, part in enumerate(self._parts, 1):
            with refusals_after(part.name):
                (record,) = documents.read_document(part.as_local_file(self._scratch), self.options, warn)
            fields = {"id": part.name, **record.fields}
            yield Record(line, fields | self._file_column(part, fields), record.error, origin=part.name)


class ColumnarParts(Parts):
    """Parquet or Arrow files, with one schema for all. A remote one is read by ranges."""

    def __init__(self, *arguments: Any, format_name: str, names_files: bool) -> None:
        super().__init__(*arguments)
        self._format, self._names_files = format_name, names_files

    def read(self, warn: Warn) -> Iterator[Record]:
        schema = self._schema
        for part, added in zip(self._parts, _partitions(self._parts), strict=True):
            with self._reading(part) as batches:
                added |= self._file_column(part, ())
                records = records_of((_fitted(batch, schema, added) for batch in batches), self.options)
                for line, fields, _, typed, _, _ in records:
                    yield Record(
                        line, fields, None, typed, origin=f"{part.name}, line {line}" if self._names_files else None
                    )

    @contextmanager
    def _reading(self, part: PartFile) -> Iterator[Iterator[pa.RecordBatch]]:
        with (
            refusals_after(part.name) if self._names_files else nullcontext(),
            part.open() as stream,
            refusing_damage(self._format.title()) if part.is_local else nullcontext(),  # else it may be the network
            closing(COLUMNAR[self._format](stream)) as batches,  # type: ignore[type-var]
        ):
            yield batches

    @cached_property
    def _schema(self) -> pa.Schema:
        """A column whose type differs between files gets the wider one, or text."""
        found = defaultdict[str, list[pa.DataType]](list)
        with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
            for field in chain.from_iterable(pool.map(self._fields_of, self._parts)):
                found[field.name].append(field.type)
        types = {name: _column_type(in_parts) for name, in_parts in found.items()}
        for field in pa.Table.from_pylist(_partitions(self._parts)).schema:
            types.setdefault(field.name, field.type)
        return pa.schema(types | dict.fromkeys(self._file_column(self._parts[0], types), pa.string()))

    def _fields_of(self, part: PartFile) -> list[pa.Field]:
        with self._reading(part) as batches:
            if (first := next(batches, None)) is None:
                return []
            check_names(first.schema.names)
            return list(first.schema)


def _fitted(batch: pa.RecordBatch, schema: pa.Schema, added: Fields) -> pa.RecordBatch:
    given = {name: pa.repeat(value, len(batch)) for name, value in added.items()}
    given |= dict(zip(batch.schema.names, batch.columns, strict=True))
    try:
        columns = [cast(given.get(field.name, pa.nulls(len(batch))), field.type) for field in schema]
    except pa.ArrowException as error:
        raise UsageError(f"it does not fit the other files ({first_line(error)})") from None
    return pa.record_batch(columns, schema=schema)


def _partitions(parts: list[PartFile]) -> list[Fields]:
    """For each part, the columns that the names of the folders give."""
    folders = (PurePosixPath(part.name).parent.parts for part in parts)
    stated = [dict(unquote(name).split("=", 1) for name in names if "=" in name) for names in folders]
    partitions: list[Fields] = [{} for _ in parts]
    for name in dict.fromkeys(name for values in stated for name in values):
        cells, cell_type = [values.get(name, _NULL_PARTITION) for values in stated], CellType()
        for cell in set(cells) - {_NULL_PARTITION}:
            cell_type.observe(cell)
        convert = cell_type.converter()
        for partition, cell in zip(partitions, cells, strict=True):
            partition[name] = None if cell == _NULL_PARTITION else convert(cell)
    return partitions


def _column_type(types: list[pa.DataType]) -> pa.DataType:
    common = reduce(_common_type, types)
    return common if all(dtype == common for dtype in types) else castable_type(common)


def _common_type(one: pa.DataType, other: pa.DataType) -> pa.DataType:
    try:
        schemas = [pa.schema({"value": dtype}) for dtype in (one, other)]
        return pa.unify_schemas(schemas, promote_options="permissive").field("value").type
    except pa.ArrowException:
        return pa.string()
