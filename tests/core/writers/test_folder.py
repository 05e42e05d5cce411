import duckdb
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ovbatch_core.errors import UsageError
from ovbatch_core.jobs.export import Export
from ovbatch_core.writers import folder
from ovbatch_core.writers.arrow import ResultTables
from ovbatch_core.writers.columnar.embeddings import EmbeddingTables, tables_of
from ovbatch_core.writers.folder import open_output
from tests.support.job_fixture import answer, answer_in_pieces

ROWS = [
    {"id": number, "text": "" if number == 4 else f"text {number}", "late": number > 6 or None} for number in range(8)
]
VALUES = (
    st.none() | st.booleans() | st.integers(-(2**65), 2**65) | st.floats(-9, 9) | st.text(max_size=2) | st.just([1])
)
SOME_ROWS = st.lists(
    st.fixed_dictionaries(
        {"text": st.sampled_from(["a", "b c", "d e f", "", None])},
        optional={"id": VALUES, "custom_id": VALUES, "note": VALUES, "embedding": VALUES},
    ),
    max_size=7,
)

pytestmark = pytest.mark.usefixtures("small_windows")


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(folder, "PART_BYTES", 1)


def test_other_programs_read_the_parts_as_one_table(job_fixture):
    import datasets

    job, out = job_fixture.run(ROWS), job_fixture.folder / "out"
    job_fixture.export(job, open_output(f"{out}/"))
    expected = pq.read_table(job_fixture.export(job, "whole.parquet")).to_pylist()
    assert sorted(path.name for path in out.iterdir()) == [f"part-0000{number}.parquet" for number in range(3)]
    assert ds.dataset(out).to_table().to_pylist() == expected
    assert duckdb.sql(f"SELECT * FROM '{out}/*.parquet'").to_arrow_table().to_pylist() == expected
    loaded = datasets.Dataset.from_parquet(f"{out}/*.parquet", cache_dir=job_fixture.folder / "cache")
    assert loaded.to_list() == expected


def test_earlier_parts_are_replaced_and_other_files_are_not(job_fixture):
    out = job_fixture.folder / "out"
    for rows in (ROWS, ROWS[:2]):
        job_fixture.export(job_fixture.run(rows), open_output(f"{out}/"))
    assert ds.dataset(out).count_rows() == 2
    job_fixture.save("out/notes.txt", "mine")
    with pytest.raises(UsageError, match=r"holds notes\.txt"):
        open_output(f"{out}/")


def test_parts_go_to_s3(job_fixture, s3):
    url = s3.new_bucket()
    for rows in (ROWS, ROWS[:4]):
        job_fixture.export(job_fixture.run(rows), open_output(url("out/")))
    assert ds.dataset(url("out")).to_table()["row"].to_pylist() == [0, 1, 2, 3]


@settings(max_examples=60)
@given(rows=SOME_ROWS, in_chunks=st.booleans())
def test_vectors_that_stay_in_arrow_give_the_same_tables_as_rows_do(job_fixture, rows, in_chunks):
    options = {"chunk": 8} if in_chunks else {}
    job = job_fixture.run([{"text": "first"}, *rows], answer_in_pieces if in_chunks else answer, options=options)
    fast, by_row = tables_of(Export(job_fixture.backend, job)), ResultTables(Export(job_fixture.backend, job))
    assert isinstance(fast, EmbeddingTables)
    assert fast.schema.equals(by_row.schema, check_metadata=True)
    assert [table.to_pylist() for table in fast] == [table.to_pylist() for table in by_row]


def test_a_name_with_a_colon_is_no_url(job_fixture, monkeypatch):
    monkeypatch.chdir(job_fixture.folder)
    job_fixture.export(job_fixture.run(ROWS[:1]), open_output("run-10:30/"))
    assert pq.read_table(job_fixture.folder / "run-10:30").num_rows == 1


def test_a_glob_that_is_not_valid_is_refused_in_one_line(tmp_path):
    with pytest.raises(UsageError, match=r"cannot read .*\*\*\.jsonl: .*entire path component"):
        open_output(str(tmp_path / "out.jsonl"), inputs=[str(tmp_path / "**.jsonl")])
