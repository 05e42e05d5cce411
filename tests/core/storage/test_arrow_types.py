"""The stored types of results, held against the files that version 1.0 wrote."""

import zipfile
from dataclasses import make_dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from ovbatch_core.domain.results import Result
from ovbatch_core.storage.arrow_types import arrow_type
from ovbatch_core.storage.blobs import Storage
from ovbatch_core.storage.job_files import JobFiles

FORMAT_1 = Path(__file__).parents[2] / "compatibility" / "format-1.zip"


def leaves(kind, path=""):
    if not kind.num_fields:
        return {(path, kind)}
    children = [("[]", kind.value_type)] if pa.types.is_list(kind) else [(child.name, child.type) for child in kind]
    return {leaf for name, child in children for leaf in leaves(child, f"{path}/{name}")}


def test_old_result_files_keep_their_types_and_take_the_defaults_of_newer_fields(tmp_path):
    with zipfile.ZipFile(FORMAT_1) as archive:
        archive.extractall(tmp_path)
    storage = tmp_path / "home" / "storage"
    generations = []
    for path in storage.glob("jobs/*/result-*"):
        assert leaves(pa.struct(pq.read_schema(path))) < leaves(arrow_type(Result))
        results, _ = JobFiles(Storage(str(storage)), path.parent.name).read_results(path.name)
        generations += [generation for result in results for generation in result.generations]
    assert {generation.reasoning for generation in generations} == {None}


def test_a_new_field_gets_its_type_from_its_annotation():
    label = make_dataclass("Label", [("name", str), ("scores", tuple[float, ...] | None)])
    expected = pa.list_(pa.struct({"name": pa.string(), "scores": pa.list_(pa.float64())}))
    assert arrow_type(tuple[label, ...]) == expected
