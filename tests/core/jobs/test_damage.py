"""Whatever happens to a stored file, an export is right or refused, and a retry mends every lost result."""

import datetime
import io
import shutil
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ovbatch_api.services.uploads import Uploads
from ovbatch_core.backend import Backend
from ovbatch_core.domain.jobs import JobCounts
from ovbatch_core.domain.results import Result
from ovbatch_core.domain.rows import Record
from ovbatch_core.errors import DamagedError, OvbatchError, UnavailableError
from ovbatch_core.jobs.cleanup import collect_garbage
from ovbatch_core.jobs.damage import Inspection
from ovbatch_core.jobs.export import Export
from ovbatch_core.jobs.service import JobService
from ovbatch_core.settings import Settings
from ovbatch_core.storage.blobs import Storage
from ovbatch_core.storage.job_files import InputRows, JobFiles, job_folder
from ovbatch_core.storage.parquet import open_parquet, write_parquet
from ovbatch_core.writers.destination import WRITERS
from tests.support.damage import BREAKAGES, damage, damaged, every_damage, flipped
from tests.support.job_fixture import WIDTH, JobFixture, answer
from tests.support.made_up_results import finish

pytestmark = pytest.mark.usefixtures("small_windows")

TEXTS = [{"text": f"text {number}"} for number in range(6)]


def folder_of(job_fixture, job):
    return Path(job_fixture.backend.storage.location, job_folder(job.id))


def results_of(job_fixture, job):
    """Oldest first."""
    return sorted(folder_of(job_fixture, job).glob("result-*"), key=lambda path: int(path.name.split("-")[1]))


def run_typed(job_fixture):
    rows = [row | {"day": datetime.date(2020, 1, 2)} for row in TEXTS]
    pq.write_table(pa.Table.from_pylist(rows), job_fixture.folder / "rows.parquet")
    return job_fixture.run(job_fixture.folder / "rows.parquet")


def failing(*numbers):
    failure = {"error_code": "numerical_error", "error_message": "not a number"}
    return lambda row: Result(row=row.number, **failure) if row.number in numbers else answer(row)


def retry(job_fixture, job, answer=answer):
    """The rows that were computed."""
    computed = []
    JobService(job_fixture.backend).retry(job.id)
    assert (
        finish(job_fixture.backend, job, lambda row: computed.append(row.number) or answer(row), WIDTH).status
        == "completed"
    )
    return sorted(computed)


def test_a_flip_in_any_byte_is_found_and_a_row_group_depends_on_no_other(tmp_path):
    storage, path = Storage(str(tmp_path)), tmp_path / "job/file"
    groups = [pa.table({"text": [word] * 3}) for word in ("one", "two")]
    write_parquet(storage, "job/file", groups)
    assert pq.read_table(path) == pa.concat_tables(groups), "any other reader opens it"
    content, unharmed = path.read_bytes(), 0
    for place in range(len(content)):
        path.write_bytes(flipped(content, place))
        with pytest.raises(DamagedError, match="job/file is damaged"), open_parquet(storage, "job/file"):
            pass
        try:
            with open_parquet(storage, "job/file", 1) as file:
                second = file.read_row_group(1)
        except DamagedError:
            continue
        assert second == groups[1]
        unharmed += 1
    first_group_and_its_checksum = (
        pq.read_metadata(io.BytesIO(content)).row_group(1).column(0).dictionary_page_offset + 4
    )
    assert unharmed == first_group_and_its_checksum


@pytest.mark.parametrize("kind", ["input", "columns", "result"])
def test_an_export_names_the_damaged_file_before_it_writes_a_byte(job_fixture, kind):
    job = run_typed(job_fixture)
    paths = list(folder_of(job_fixture, job).glob(f"{kind}-*"))
    assert len(paths) == 2
    for path in paths:
        for index, content in enumerate(every_damage(path.read_bytes(), 40)):
            writer, stream = "parquet" if kind == "columns" else list(WRITERS)[index % 3], io.BytesIO()
            with damaged(path, content), pytest.raises(DamagedError, match=path.name) as refusal:
                WRITERS[writer](Export(job_fixture.backend, job), stream)
            assert (f"ovbatch retry {job.id}" if kind == "result" else "submit the rows again") in str(refusal.value)
            assert not stream.getvalue()


def test_typed_columns_that_are_all_gone_are_missed_and_jsonl_needs_none(job_fixture):
    job = run_typed(job_fixture)
    whole = job_fixture.results(job)
    for path in list(folder_of(job_fixture, job).glob("columns-*")):
        path.unlink()
    with pytest.raises(DamagedError, match="as JSONL"):
        job_fixture.export(job, "out.parquet")
    assert job_fixture.results(job) == whole


def test_another_jobs_file_is_not_taken_for_this_ones(job_fixture):
    job, other = job_fixture.run(TEXTS), job_fixture.run(TEXTS[::-1])
    shutil.copy(results_of(job_fixture, other)[0], results_of(job_fixture, job)[0])
    with pytest.raises(DamagedError):
        job_fixture.results(job)


def test_retry_computes_just_the_lost_rows(job_fixture):
    job = job_fixture.run([*TEXTS, {"text": 7}])
    whole = job_fixture.results(job)
    for kind in range(len(BREAKAGES) + 8):
        path = results_of(job_fixture, job)[0]
        rows = pq.read_table(path)["row"].to_pylist()
        damage(path, list(every_damage(path.read_bytes(), 8))[kind])
        with pytest.raises(DamagedError, match="computes the 3 lost rows"):
            job_fixture.submit(TEXTS, options={"reuse": job.id})
        assert retry(job_fixture, job) == sorted(rows)
        assert (job_fixture.results(job), job_fixture.backend.jobs.get(job.id).counts) == (whole, job.counts)
        collect_garbage(job_fixture.backend)
        assert len(results_of(job_fixture, job)) == 2


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_a_lost_file_that_supersedes_or_is_superseded_costs_only_the_rows_that_count(request, tmp_path, database):
    url = request.getfixturevalue("postgres_url") if database == "postgres" else None
    with Backend(Settings(home=tmp_path, database_url=url)) as backend:
        job_fixture = JobFixture(tmp_path, backend)
        whole = job_fixture.results(job_fixture.run(TEXTS[:3]))
        # The files hold the rows [0, 1, 2], [1, 2] and [2]. Row 2 has failed in each, so it always runs again.
        for lost, rows in {(0,): [0, 2], (1,): [1, 2], (2,): [2], (0, 2): [0, 2], (0, 1, 2): [0, 1, 2]}.items():
            job = job_fixture.run(TEXTS[:3], failing(1, 2))
            assert [retry(job_fixture, job, failing(2)), retry(job_fixture, job, failing(2))] == [[1, 2], [2]]
            paths = results_of(job_fixture, job)
            for index in lost:
                paths[index].unlink()
            with pytest.raises(DamagedError):
                job_fixture.results(job)
            assert retry(job_fixture, job, failing(2)) == rows
            assert backend.jobs.get(job.id).counts == JobCounts(succeeded=2, failures=Counter(numerical_error=1))
            assert retry(job_fixture, job) == [2]
            assert (job_fixture.results(job), backend.jobs.get(job.id).counts) == (whole, JobCounts(succeeded=3))


def test_a_lost_file_whose_rows_have_all_run_since_costs_none(job_fixture):
    job = job_fixture.run(TEXTS[:2], failing(0, 1))
    retry(job_fixture, job)
    whole = job_fixture.results(job)
    results_of(job_fixture, job)[0].unlink()
    assert (retry(job_fixture, job), job_fixture.results(job)) == ([], whole)


def test_a_loss_that_another_retry_has_mended_is_not_applied_again(job_fixture):
    job = job_fixture.run(TEXTS)
    results_of(job_fixture, job)[0].unlink()
    loss = Inspection(job_fixture.backend, job).loss()
    retry(job_fixture, job)
    with pytest.raises(OvbatchError, match="try again"):
        job_fixture.backend.jobs.retry(job.id, loss=loss)
    assert job_fixture.backend.jobs.get(job.id).counts == job.counts


def test_the_wrong_storage_is_an_outage_and_discards_nothing(job_fixture):
    job = job_fixture.run(TEXTS)
    with Backend(job_fixture.backend.settings.model_copy(update={"storage_url": str(job_fixture.folder)})) as astray:
        for action in (lambda: Export(astray, job), lambda: JobService(astray).retry(job.id)):
            with pytest.raises(UnavailableError, match="OVBATCH_STORAGE_URL"):
                action()
        assert not JobService(astray).resume(job)
    assert retry(job_fixture, job) == []


def test_a_command_that_is_run_again_mends_its_job_or_leaves_it(job_fixture):
    service, job = JobService(job_fixture.backend), run_typed(job_fixture)
    for name in ("input-1.parquet", "columns-1.parquet"):
        with damaged(folder_of(job_fixture, job) / name, None):
            assert not service.resume(job)
    assert service.resume(job)
    assert job_fixture.backend.jobs.get(job.id) == job
    results_of(job_fixture, job)[0].unlink()
    assert service.resume(job)
    assert job_fixture.backend.jobs.get(job.id).counts.finished == 3


def test_a_bucket_tells_a_lost_file_from_a_job_that_it_never_had(s3):
    storage = Storage(s3.new_bucket()("ovbatch"))
    files = JobFiles(storage, "job")
    with pytest.raises(UnavailableError):
        files.read_row_group(0, 1)
    files.write_window(0, InputRows(0, [Record(1, {}), Record(2, {"a": 1})], [b"{}", b'{"a": 1}']), [[0], [1]])
    assert [row.fields for row in files.read_row_group(0, 1)] == [{"a": 1}]
    storage.remove_file("jobs/job/input-0.parquet")
    with pytest.raises(DamagedError, match="is missing"):
        files.read_row_group(0, 1)


def test_an_upload_is_given_whole_or_not_at_all(job_fixture, monkeypatch):
    monkeypatch.setattr("ovbatch_api.services.uploads._PART_BYTES", 10)
    uploads, parts = Uploads(job_fixture.backend), [b"the first part\n", b"the second part\n"]
    with uploads.receiving() as upload:
        for part in parts:
            upload.write(part)
        file = upload.finish("rows.txt", None)
    folder = Path(job_fixture.backend.storage.location, "files", file.id)

    def check(paths, damages):
        for path in paths:
            for content in damages(path.read_bytes()):
                with damaged(path, content), pytest.raises(DamagedError, match=r"upload rows\.txt again"):
                    next(uploads.content(file))
        assert list(uploads.content(file)) == parts

    check([folder / "0", folder / "1"], lambda content: every_damage(content, 16))
    check([folder / "checksums"], lambda content: filter(None, every_damage(content, 16)))
    (folder / "checksums").unlink()  # as in format 1, where only the size tells
    check([folder / "0", folder / "1"], lambda content: [breakage(content) for breakage in BREAKAGES.values()])
