"""Decides which of the listed files are the input, and whether they are tables or documents."""

import logging
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from ovbatch_core.domain.read_options import ReadOptions
from ovbatch_core.errors import UsageError
from ovbatch_core.readers import documents
from ovbatch_core.readers.compression import suffix_of
from ovbatch_core.readers.detect import format_by_name
from ovbatch_core.readers.inputs.base import Input, LocalFile
from ovbatch_core.readers.inputs.listing import Listing, PartFile, list_files
from ovbatch_core.readers.inputs.parts import COLUMNAR, ColumnarParts, Documents, Parts

log = logging.getLogger(__name__)

_ABOUT_THE_DATA = ("readme", "license", "licence", "notice", "changelog")


def open_parts(paths: Sequence[str], name: str, options: ReadOptions, scratch: Path) -> Input:
    listing = list_files(paths)
    parts, chosen = _choose(listing, options.format)
    if others := sorted({part.name for part in listing.parts if not _is_hidden(part)} - {part.name for part in parts}):
        kind = {"parquet": "Parquet files", "arrow": "Arrow files", "documents": "documents"}.get(
            chosen or "", "tables"
        )
        log.warning("Only the folder's %s are read, and not its others, such as %s.", kind, others[0])
    if options.sheet is not None and chosen in (*COLUMNAR, "documents"):
        raise UsageError(f"--sheet is for an Excel workbook, and this is {chosen}")
    if chosen == "documents":
        return Documents(name, options, parts, scratch)
    if chosen and chosen in COLUMNAR:
        return ColumnarParts(name, options, parts, scratch, format_name=chosen, names_files=not listing.is_one_file)
    if listing.is_one_file and options.file_column is None:
        return LocalFile(name, options, parts[0].as_local_file(scratch))
    return Parts(name, options, parts, scratch)


def _choose(listing: Listing, asked: str | None) -> tuple[list[PartFile], str | None]:
    """The files to read, and their format where it is the same for all."""
    if not listing.is_folder:
        formats = {asked or _format_of(part) for part in listing.parts}
        if not asked and not listing.is_one_file and formats in ({"documents"}, {"documents", "text"}):
            return listing.parts, "documents"
        is_packed = any(suffix_of(part.name) != PurePosixPath(part.name.lower()).suffix for part in listing.parts)
        is_columnar = len(formats) == 1 and formats <= COLUMNAR.keys() and not is_packed
        return listing.parts, formats.pop() if is_columnar else asked if asked == "documents" else None
    formats_of = {part: _format_of(part) for part in listing.parts if not _is_hidden(part)}
    texts = [part for part in listing.parts if suffix_of(part.name) in documents.SUFFIXES]
    for name in COLUMNAR if asked != "documents" else ():
        if (parts := [part for part, found in formats_of.items() if found == name]) and asked in (None, name):
            return _choose(Listing(parts, is_folder=False, is_one_file=False), name)
    files = {part: found for part, found in formats_of.items() if not _is_about_the_data(part)}
    if asked and asked != "documents":
        alike = {asked, None} | ({"json", "jsonl"} if asked.startswith("json") else set())
        return _required([part for part, found in files.items() if found in alike]), None
    tables = [part for part, found in files.items() if found not in (None, "text", "documents")]
    if asked or not tables:
        return _required(texts), "documents"
    if text := next((part for part in texts if part in files), None):
        raise UsageError(
            f"it has both tables, such as {tables[0].name}, and documents, such as {text.name}; "
            "pass --input-format documents, or name the tables with a glob"
        )
    return tables, None


def _required(parts: list[PartFile]) -> list[PartFile]:
    if not parts:
        raise UsageError("it is a folder with no file to read; if its files have unusual names, pass --input-format")
    return parts


def _format_of(part: PartFile) -> str | None:
    suffix = suffix_of(part.name)
    if named := format_by_name(part.name) or ("documents" if suffix in documents.SUFFIXES else None):
        return named
    # Hive gives its files no suffix.
    return "parquet" if (part.is_local or not suffix) and part.starts_with(b"PAR1") else None


def _is_hidden(part: PartFile) -> bool:
    """Spark leaves _SUCCESS and _temporary beside the data."""
    return any(name.startswith("_") and "=" not in name for name in part.name.split("/"))


def _is_about_the_data(part: PartFile) -> bool:
    return PurePosixPath(part.name).stem.lower() in _ABOUT_THE_DATA
