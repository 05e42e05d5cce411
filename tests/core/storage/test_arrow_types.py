"""The stored types of results, checked against the files that version 1.0 wrote."""

import zipfile
from dataclasses import make_dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from ovbatch_core.domain.results import Generation, Result
from ovbatch_core.storage.arrow_types import arrow_type
from ovbatch_core.storage.blobs import Storage
from ovbatch_core.storage.job_files import JobFiles, job_folder
from ovbatch_core.storage.parquet import write_parquet

FORMAT_1 = Path(__file__).parents[2] / "compatibility" / "format-1.zip"


def leaves(kind, path=""):
    if not kind.num_fields:
        return {(path, kind)}
    children = [("[]", kind.value_type)] if pa.types.is_list(kind) else [(child.name, child.type) for child in kind]
    return {leaf for name, child in children for leaf in leaves(child, f"{path}/{name}")}


def test_every_stored_field_keeps_its_type():
    with zipfile.ZipFile(FORMAT_1) as archive:
        name = next(name for name in archive.namelist() if "/result-" in name)
        stored = pq.read_schema(pa.BufferReader(archive.read(name)))
    assert leaves(pa.struct(stored)) <= leaves(arrow_type(Result))


def test_a_field_that_a_file_lacks_takes_its_default(tmp_path):
    storage = Storage(str(tmp_path))
    older = pa.table({"row": [3], "generations": [[{"text": "a", "finish_reason": "stop"}]]})
    write_parquet(storage, f"{job_folder('job')}/result", [older])
    results, _ = JobFiles(storage, "job").read_results("result")
    assert results == [Result(row=3, generations=(Generation("a", "stop"),))]


def test_a_new_field_gets_its_type_from_its_annotation():
    label = make_dataclass("Label", [("name", str), ("scores", tuple[float, ...] | None)])
    expected = pa.list_(pa.struct({"name": pa.string(), "scores": pa.list_(pa.float64())}))
    assert arrow_type(tuple[label, ...]) == expected
