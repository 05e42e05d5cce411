import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import fs

from ovbatch_core.errors import UsageError
from ovbatch_core.writers.destination import Output
from tests.support.job_fixture import packed


@pytest.fixture
def url(s3):
    return s3.new_bucket()


def put(url, content):
    files, key = fs.FileSystem.from_uri(url)
    with files.open_output_stream(key, compression=None) as stream:
        stream.write(content)


def get(url):
    files, key = fs.FileSystem.from_uri(url)
    with files.open_input_file(key) as file:
        return file.read()


def test_rows_come_from_a_bucket_and_results_go_to_one(job_fixture, cli, url):
    put(url("in/rows.csv.gz"), packed(b"id,prompt\n007,hello\n", "gzip"))
    assert "1 of 1 rows can run" in cli("check", url("in/rows.csv.gz")).stdout
    cli("results", job_fixture.run(url("in/rows.csv.gz")).id, "-o", url("out/results.parquet"))
    (result,) = pq.read_table(io.BytesIO(get(url("out/results.parquet")))).to_pylist()
    assert (result["custom_id"], result["completion"]) == ("007", "hello")


def test_a_key_may_have_spaces_and_any_letters(job_fixture, url):
    put(url("donn%C3%A9es%201.csv"), b"prompt\nhello\n")
    assert job_fixture.run(url("données 1.csv")).total == 1


def test_a_prefix_is_a_folder_of_parquet(job_fixture, url):
    for name in ("b", "a"):
        pq.write_table(pa.table({"prompt": [name]}), stream := io.BytesIO())
        put(url(f"data/lang={name}/part.parquet"), stream.getvalue())
    assert [(row["completion"], row["lang"]) for row in job_fixture.results(job_fixture.run(url("data/")))] == [
        ("a", "a"),
        ("b", "b"),
    ]


def test_a_write_that_is_interrupted_publishes_nothing(url):
    def write(stream):
        stream.write(b"half")
        raise KeyboardInterrupt

    put(url("out.jsonl"), b"old")
    with pytest.raises(KeyboardInterrupt):
        Output(url("out.jsonl")).write_with(write)
    assert get(url("out.jsonl")) == b"old"


def test_mistakes_are_refused_before_the_work_and_show_no_password(job_fixture, url):
    with pytest.raises(UsageError, match=r"cannot read s3://test\d+/none.csv: there is no such object"):
        job_fixture.submit(url("none.csv").replace("s3://", "s3://tests:tests-secret@"))
    with pytest.raises(UsageError, match="is the input"):
        Output(url("data/out.parquet"), inputs=[url("data")])
    with pytest.raises(UsageError, match="no such bucket"):
        Output(url("out.csv").replace("s3://test", "s3://none"))
