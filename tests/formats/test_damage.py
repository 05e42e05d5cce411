"""Whatever happens to a stored file, an export is right or refused, and a retry mends every lost result."""

import datetime
import io
import shutil
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from benchmarks.made_up_results import finish
from ovbatch_api.services.uploads import Uploads
from ovbatch_core.backend import Backend
from ovbatch_core.domain.jobs import JobCounts
from ovbatch_core.domain.results import Result
from ovbatch_core.errors import DamagedError, OvbatchError, UnavailableError
from ovbatch_core.jobs.cleanup import collect_garbage
from ovbatch_core.jobs.damage import Inspection
from ovbatch_core.jobs.export import Export
from ovbatch_core.jobs.service import JobService
from ovbatch_core.settings import Settings
from ovbatch_core.storage.blobs import Storage
from ovbatch_core.storage.job_files import JobFiles, StoredRow, job_folder
from ovbatch_core.storage.parquet import open_parquet, write_parquet
from ovbatch_core.writers.destination import WRITERS
from tests.damage import BREAKAGES, damage, damaged, every_damage, flipped
from tests.formats.desk import WIDTH, Desk, answer

pytestmark = pytest.mark.usefixtures("small_windows")

TEXTS = [{"text": f"text {number}"} for number in range(6)]


def folder_of(desk, job):
    return Path(desk.backend.storage.location, job_folder(job.id))


def results_of(desk, job):
    """Oldest first."""
    return sorted(folder_of(desk, job).glob("result-*"), key=lambda path: int(path.name.split("-")[1]))


def run_typed(desk):
    rows = [row | {"day": datetime.date(2020, 1, 2)} for row in TEXTS]
    pq.write_table(pa.Table.from_pylist(rows), desk.folder / "rows.parquet")
    return desk.run(desk.folder / "rows.parquet")


def failing(*numbers):
    failure = {"error_code": "numerical_error", "error_message": "not a number"}
    return lambda row: Result(row=row.number, **failure) if row.number in numbers else answer(row)


def retry(desk, job, answer=answer):
    """The rows that were computed."""
    computed = []
    JobService(desk.backend).retry(job.id)
    assert (
        finish(desk.backend, job, lambda row: computed.append(row.number) or answer(row), WIDTH).status == "completed"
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
        pq.read_metadata(io.BytesIO(content)).row_group(1).column(0).dictionary_page_offset + 32
    )
    assert unharmed == first_group_and_its_checksum


@pytest.mark.parametrize("kind", ["input", "columns", "result"])
def test_an_export_names_the_damaged_file_before_it_writes_a_byte(desk, kind):
    job = run_typed(desk)
    paths = list(folder_of(desk, job).glob(f"{kind}-*"))
    assert len(paths) == 2
    for path in paths:
        for index, content in enumerate(every_damage(path.read_bytes(), 40)):
            writer, stream = "parquet" if kind == "columns" else list(WRITERS)[index % 3], io.BytesIO()
            with damaged(path, content), pytest.raises(DamagedError, match=path.name) as refusal:
                WRITERS[writer](Export(desk.backend, job), stream)
            assert (f"ovbatch retry {job.id}" if kind == "result" else "submit the rows again") in str(refusal.value)
            assert not stream.getvalue()


def test_typed_columns_that_are_all_gone_are_missed_and_jsonl_needs_none(desk):
    job = run_typed(desk)
    whole = desk.results(job)
    for path in list(folder_of(desk, job).glob("columns-*")):
        path.unlink()
    with pytest.raises(DamagedError, match="as JSONL"):
        desk.export(job, "out.parquet")
    assert desk.results(job) == whole


def test_another_jobs_file_is_not_taken_for_this_ones(desk):
    job, other = desk.run(TEXTS), desk.run(TEXTS[::-1])
    shutil.copy(results_of(desk, other)[0], results_of(desk, job)[0])
    with pytest.raises(DamagedError):
        desk.results(job)


def test_retry_computes_just_the_lost_rows(desk):
    job = desk.run([*TEXTS, {"text": 7}])
    whole = desk.results(job)
    for kind in range(len(BREAKAGES) + 8):
        path = results_of(desk, job)[0]
        rows = pq.read_table(path)["row"].to_pylist()
        damage(path, list(every_damage(path.read_bytes(), 8))[kind])
        with pytest.raises(DamagedError, match="computes the 3 lost rows"):
            desk.submit(TEXTS, options={"reuse": job.id})
        assert retry(desk, job) == sorted(rows)
        assert (desk.results(job), desk.backend.jobs.get(job.id).tally) == (whole, job.tally)
        collect_garbage(desk.backend)
        assert len(results_of(desk, job)) == 2


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_a_lost_file_that_supersedes_or_is_superseded_costs_only_the_rows_that_count(request, tmp_path, database):
    url = request.getfixturevalue("postgres_url") if database == "postgres" else None
    with Backend(Settings(home=tmp_path, database_url=url)) as backend:
        desk = Desk(tmp_path, backend)
        whole = desk.results(desk.run(TEXTS[:3]))
        # The files hold the rows [0, 1, 2], [1, 2] and [2]. Row 2 has failed in each, so it always runs again.
        for lost, rows in {(0,): [0, 2], (1,): [1, 2], (2,): [2], (0, 2): [0, 2], (0, 1, 2): [0, 1, 2]}.items():
            job = desk.run(TEXTS[:3], failing(1, 2))
            assert [retry(desk, job, failing(2)), retry(desk, job, failing(2))] == [[1, 2], [2]]
            paths = results_of(desk, job)
            for index in lost:
                paths[index].unlink()
            with pytest.raises(DamagedError):
                desk.results(job)
            assert retry(desk, job, failing(2)) == rows
            assert backend.jobs.get(job.id).tally == JobCounts(succeeded=2, failures=Counter(numerical_error=1))
            assert retry(desk, job) == [2]
            assert (desk.results(job), backend.jobs.get(job.id).tally) == (whole, JobCounts(succeeded=3))


def test_a_lost_file_whose_rows_have_all_run_since_costs_none(desk):
    job = desk.run(TEXTS[:2], failing(0, 1))
    retry(desk, job)
    whole = desk.results(job)
    results_of(desk, job)[0].unlink()
    assert (retry(desk, job), desk.results(job)) == ([], whole)


def test_a_loss_that_another_retry_has_mended_is_not_applied_again(desk):
    job = desk.run(TEXTS)
    results_of(desk, job)[0].unlink()
    loss = Inspection(desk.backend, job).loss()
    retry(desk, job)
    with pytest.raises(OvbatchError, match="try again"):
        desk.backend.jobs.retry(job.id, loss=loss)
    assert desk.backend.jobs.get(job.id).tally == job.tally


def test_the_wrong_storage_is_an_outage_and_discards_nothing(desk):
    job = desk.run(TEXTS)
    with Backend(desk.backend.settings.model_copy(update={"storage_url": str(desk.folder)})) as astray:
        for action in (lambda: Export(astray, job), lambda: JobService(astray).retry(job.id)):
            with pytest.raises(UnavailableError, match="OVBATCH_STORAGE_URL"):
                action()
        assert not JobService(astray).resume(job)
    assert retry(desk, job) == []


def test_a_command_that_is_run_again_mends_its_job_or_leaves_it(desk):
    service, job = JobService(desk.backend), run_typed(desk)
    for name in ("input-1.parquet", "columns-1.parquet"):
        with damaged(folder_of(desk, job) / name, None):
            assert not service.resume(job)
    assert service.resume(job)
    assert desk.backend.jobs.get(job.id) == job
    results_of(desk, job)[0].unlink()
    assert service.resume(job)
    assert desk.backend.jobs.get(job.id).tally.finished == 3


def test_a_bucket_tells_a_lost_file_from_a_job_that_it_never_had(s3):
    storage = Storage(s3.new_bucket()("ovbatch"))
    files = JobFiles(storage, "job")
    with pytest.raises(UnavailableError):
        files.read_row_group(0, 1)
    files.write_window(0, [[StoredRow(0, 1, b"{}")], [StoredRow(1, 2, b'{"a": 1}')]])
    assert [row.fields for row in files.read_row_group(0, 1)] == [{"a": 1}]
    storage.remove_file("jobs/job/input-0.parquet")
    with pytest.raises(DamagedError, match="is missing"):
        files.read_row_group(0, 1)


def test_an_upload_is_given_whole_or_not_at_all(desk, monkeypatch):
    monkeypatch.setattr("ovbatch_api.services.uploads._PART_BYTES", 10)
    uploads, parts = Uploads(desk.backend), [b"the first part\n", b"the second part\n"]
    with uploads.receiving() as upload:
        for part in parts:
            upload.write(part)
        file = upload.finish("rows.txt", None)
    folder = Path(desk.backend.storage.location, "files", file.id)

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
