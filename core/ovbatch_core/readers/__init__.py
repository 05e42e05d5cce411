"""The table of input formats. It imports no reader, so that `ovbatch --help` can list the formats quickly."""

from typing import NamedTuple


class FormatSpec(NamedTuple):
    # "module:function" in this package, with the signature (Path, ReadOptions, Warn) -> Iterator[Record].
    reader: str
    suffixes: tuple[str, ...]
    magic_bytes: tuple[bytes, ...] = ()  # what a file can begin with, after decompression


READERS = {
    "jsonl": FormatSpec("json:read_jsonl", (".jsonl", ".ndjson", ".jsonlines")),
    "json": FormatSpec("json:read_json", (".json",)),
    "csv": FormatSpec("csv.reader:read_csv", (".csv",)),
    "tsv": FormatSpec("csv.reader:read_tsv", (".tsv", ".tab")),
    "parquet": FormatSpec("parquet:read_parquet", (".parquet", ".pq"), (b"PAR1\x15",)),
    "arrow": FormatSpec("arrow:read_arrow", (".arrow", ".arrows", ".feather"), (b"ARROW1", b"\xff\xff\xff\xff")),
    "xlsx": FormatSpec("workbook.reader:read_workbook", (".xlsx", ".xlsm"), (b"PK\x03\x04",)),
    "documents": FormatSpec("documents:read_document", ()),
    "text": FormatSpec("text:read_text", (".txt", ".text")),
}
