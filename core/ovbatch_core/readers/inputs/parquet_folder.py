"""Joins a folder of Parquet files, as Spark and pandas write a table, into one file.

pyarrow.dataset would change rows: it reads `zip=007` as 7, skips `_key=1`, and puts part-10 before part-2.
"""

import logging
import re
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from ovbatch_core.errors import UsageError
from ovbatch_core.readers import READERS
from ovbatch_core.readers.csv.cell_types import CellType
from ovbatch_core.readers.parquet import cast, first_line, read_batches

log = logging.getLogger(__name__)

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def join_folder(folder: Path, target: Path, limit: int | None = None) -> None:
    """The files are read in name order, with part-2 before part-10. A folder `lang=de` gives the column `lang`."""
    parts = _parts(folder)
    partitions = _partitions(parts)
    part, rows = parts[0], 0
    try:
        types: dict[str, pa.DataType] = {}
        for part in parts:
            first = next(read_batches(folder / part), None)
            for field in first.schema if first else ():
                types[field.name] = _common_type(types.get(field.name, field.type), field.type)
        schema = pa.schema(types | {name: values.type for name, values in partitions.items() if name not in types})
        with pq.ParquetWriter(target, schema, compression="snappy", use_dictionary=False) as writer:
            for index, part in enumerate(parts):
                for batch in read_batches(folder / part):
                    given = {name: pa.repeat(values[index], len(batch)) for name, values in partitions.items()}
                    given |= dict(zip(batch.schema.names, batch.columns, strict=True))
                    columns = [cast(given.get(field.name, pa.nulls(len(batch))), field.type) for field in schema]
                    writer.write_batch(pa.record_batch(columns, schema=schema))
                    rows += len(batch)
                    if limit and rows >= limit:
                        return
    except (pa.ArrowException, OSError, ValueError, UsageError) as error:
        reason = first_line(error)
        raise UsageError(f"{part} is not Parquet, or does not fit the folder's other files ({reason})") from None


def _parts(folder: Path) -> list[Path]:
    if (folder / "_delta_log").exists():
        raise UsageError("it is a Delta table, whose files also hold deleted rows; export the table as plain Parquet")
    files = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    # Spark leaves _SUCCESS, _temporary and .crc files beside the data.
    visible = [path for path in files if not any(name[0] in "._" and "=" not in name for name in path.parts)]
    parts = [path for path in visible if _is_parquet(folder / path)]
    if not parts:
        raise UsageError("it is a folder with no Parquet file; name one file, or join text files with cat and pass -")
    if others := set(visible).difference(parts):
        log.warning("Only the folder's Parquet files are read, and not its others, such as %s.", min(others))
    return sorted(parts, key=lambda path: re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), path.as_posix()))


def _is_parquet(path: Path) -> bool:
    if path.suffix.lower() in READERS["parquet"].suffixes:
        return True
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


def _partitions(parts: list[Path]) -> dict[str, pa.Array]:
    """For each column that the folders' names give, its value in each part."""
    stated = [dict(unquote(name).split("=", 1) for name in part.parent.parts if "=" in name) for part in parts]
    partitions = {}
    for name in dict.fromkeys(name for values in stated for name in values):
        cells, cell_type = [values.get(name, _NULL_PARTITION) for values in stated], CellType()
        for cell in set(cells) - {_NULL_PARTITION}:
            cell_type.observe(cell)
        convert = cell_type.converter()
        partitions[name] = pa.array([None if cell == _NULL_PARTITION else convert(cell) for cell in cells])
    return partitions


def _common_type(one: pa.DataType, other: pa.DataType) -> pa.DataType:
    try:
        schemas = [pa.schema({"value": dtype}) for dtype in (one, other)]
        return pa.unify_schemas(schemas, promote_options="permissive").field("value").type
    except pa.ArrowException:
        return pa.string()
