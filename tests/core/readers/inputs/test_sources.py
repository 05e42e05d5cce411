"""The same rows give the same results, wherever they lie."""

import gzip
import json
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from pyarrow import fs

from ovbatch_core.errors import UsageError
from ovbatch_core.readers.inputs import listing
from tests.core.writers.test_sql import query
from tests.support.job_fixture import jsonl, vector_of

ROWS = [{"id": f"{n:03}", "text": f"ticket {n}, é", "stars": n, "day": f"2024-03-{n + 1:02}"} for n in range(12)]
EXPECTED = [(row["id"], vector_of(row["text"]).tolist(), row["stars"], row["day"]) for row in ROWS]
SELECT = "SELECT id, text, stars, day FROM tickets ORDER BY stars"

pytestmark = pytest.mark.usefixtures("small_windows")


def outcome(job_fixture, source, **reading):
    results = job_fixture.results(job_fixture.run(source, reading=reading))
    vectors = pa.array([row["embedding"] for row in results], pa.list_(pa.float32())).to_pylist()
    return [(row["custom_id"], vector, row["stars"], row["day"]) for row, vector in zip(results, vectors, strict=True)]


def save_parts(job_fixture, write=lambda rows: gzip.compress(jsonl(rows).encode()), suffix=".jsonl.gz"):
    (job_fixture.folder / "dump").mkdir()
    return [job_fixture.save(f"dump/part-{number}{suffix}", write([row])) for number, row in enumerate(ROWS)]


def as_parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), sink := pa.BufferOutputStream())
    return sink.getvalue().to_pybytes()


def save_tickets(url):
    query(url, "CREATE TABLE tickets (id text, text text, stars integer, day date)")
    query(url, "INSERT INTO tickets VALUES " + ", ".join(str(tuple(row.values())) for row in ROWS))


def test_one_file_a_glob_a_folder_and_a_list_are_alike(job_fixture):
    parts = save_parts(job_fixture)
    job_fixture.save("dump/README.md", "About the dump")
    dump = job_fixture.folder / "dump"
    for source in (ROWS, dump / "*.gz", dump, tuple(map(str, sorted(parts)))):
        assert outcome(job_fixture, source) == EXPECTED


def test_links_to_files_are_read_and_no_link_is_left_out_in_silence(job_fixture, caplog):
    """Hugging Face's cache, DVC and git-annex keep each file as a link."""
    dump = job_fixture.folder / "dump"
    for part in save_parts(job_fixture)[::2]:
        part.symlink_to(part.rename(job_fixture.folder / part.name))
    (dump / "loop").symlink_to(dump)
    for source in (dump, dump / "*.gz"):
        assert outcome(job_fixture, source) == EXPECTED
    assert caplog.text.count("loop is a link to a folder") == 1
    (job_fixture.folder / "part-2.jsonl.gz").unlink()
    with pytest.raises(UsageError, match=r"part-2\.jsonl\.gz is a link to no file"):
        job_fixture.submit(dump)


def test_a_workbook_is_alike(job_fixture):
    with xlsxwriter.Workbook(path := job_fixture.folder / "tickets.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ROWS[0])
        for number, row in enumerate(ROWS, 1):
            sheet.write_row(number, 0, row.values())
    assert outcome(job_fixture, path) == EXPECTED


@pytest.mark.parametrize("new_writer", [pa.ipc.new_file, pa.ipc.new_stream])
def test_arrow_is_alike(job_fixture, new_writer):
    table = pa.Table.from_pylist(ROWS)
    with new_writer(path := job_fixture.folder / "rows.arrow", table.schema) as writer:
        writer.write_table(table, max_chunksize=5)
    assert outcome(job_fixture, path) == EXPECTED
    with pytest.raises(UsageError, match="damaged, or is not Arrow"):
        job_fixture.submit(job_fixture.save("cut.arrow", path.read_bytes()[:-200]))


def test_categories_and_nested_text_as_polars_saves_them_are_carried(job_fixture):
    rows = [{"kind": n, "kinds": [n], "tags": [n, "y"], "source": {"name": n, "pages": [None] * 3}} for n in "abcd"]
    categories = {"kind": polars.Categorical, "kinds": polars.List(polars.Categorical)}
    for start in (0, 2):
        frame = polars.DataFrame(rows[start : start + 2]).cast(categories).with_columns(text=polars.lit("a"))
        frame.write_ipc(job_fixture.folder / f"{start}.arrow")
    table = pq.read_table(job_fixture.export(job_fixture.run(job_fixture.folder / "*.arrow"), "out.parquet"))
    assert table.select(list(rows[0])).to_pylist() == rows


def test_arrow_types_that_parquet_lacks_are_carried_as_json(job_fixture):
    table = pa.table({"text": ["a"], "extra": [{}], "runs": pa.RunEndEncodedArray.from_arrays([1], [7])})
    with pa.ipc.new_file(path := job_fixture.folder / "rows.arrow", table.schema) as writer:
        writer.write_table(table)
    written = pq.read_table(job_fixture.export(job_fixture.run(path), "out.parquet"))
    assert written.select(["extra", "runs"]).to_pylist() == [{"extra": "{}", "runs": 7}]


def test_a_query_is_alike_and_cannot_write(job_fixture, url):
    save_tickets(url)
    assert outcome(job_fixture, url, query=SELECT) == EXPECTED
    for statement in ("DELETE FROM tickets RETURNING text", f"{SELECT}; DELETE FROM tickets", "SELECT absent"):
        with pytest.raises(UsageError, match="cannot read"):
            job_fixture.submit(url, reading={"query": statement})
    assert query(url, "SELECT count(*) FROM tickets") == [(12,)]


def test_postgres_values_come_as_postgres_writes_them_whatever_its_date_style(job_fixture, postgres_url):
    query(postgres_url, f"ALTER DATABASE {postgres_url.rpartition('/')[2]} SET DateStyle = German")
    values = {
        "interval '1 month'": "1 mon",
        "0::numeric(20, 8)": "0.00000000",
        "time '24:00'": "24:00:00",
        "array[row(1, 'a'), row(1, 'b')]": ["(1,a)", "(1,b)"],
        "timestamptz '2024-03-01 12:00Z'": "2024-03-01 12:00:00.000000Z",
    }
    columns = ", ".join(f'{expression} AS "{expression}"' for expression in values)
    (row,) = job_fixture.results(job_fixture.run(postgres_url, reading={"query": f"SELECT 'a' AS text, {columns}"}))
    assert {expression: row[expression] for expression in values} == values


@pytest.mark.parametrize(
    "value",
    ["date '12000-01-01'", "timestamp '0044-03-15 BC'", "timestamptz '290000-01-01'", "array[date '12000-01-01']"],
)
def test_a_time_that_python_lacks_is_quoted_with_the_remedy(job_fixture, postgres_url, value):
    with pytest.raises(UsageError, match=r"cannot read postgres.*\d{4}-\d\d-\d\d.*column to text"):
        job_fixture.run(postgres_url, reading={"query": f"SELECT 'a' AS text, {value} AS at"})


def test_a_time_that_only_utc_puts_after_the_year_9999_is_carried(job_fixture, postgres_url):
    query(postgres_url, f"ALTER DATABASE {postgres_url.rpartition('/')[2]} SET TimeZone = 'America/New_York'")
    reading = {"query": "SELECT 'a' AS text, timestamptz '9999-12-31 23:00' AS at"}
    (row,) = job_fixture.results(job_fixture.run(postgres_url, reading=reading))
    assert row["at"] == "10000-01-01 04:00:00.000000Z"


@pytest.mark.parametrize("spelling", ["postgres:hunter2@{}", "postgres@{}?password=hunter2"])
def test_no_password_is_stored_or_shown(cli, postgres_url, tiny_model, spelling):
    save_tickets(postgres_url)
    url = "postgresql://" + spelling.format(postgres_url.partition("@")[2])
    submit = partial(cli, "submit", "--model", tiny_model)
    commands = [
        submit(url, "--query", SELECT, "--to-table", "answers", "--to-url", url),
        submit(url, "--query", "SELECT absent", status=2),
        submit(url.replace("/test", "/absent"), "--query", SELECT, status=2),
        submit(url, status=2),
        cli("list", "--json"),
    ]
    assert not any("hunter2" in done.stdout + done.stderr for done in commands)
    stored = [path for path in (cli.folder / "home").rglob("*") if path.is_file()]
    assert stored
    assert not any(b"hunter2" in path.read_bytes() for path in stored)


@pytest.mark.parametrize("as_parts", [{}, {"write": as_parquet, "suffix": ".parquet"}], ids=["gzip", "parquet"])
def test_parts_on_s3_are_alike(job_fixture, s3, as_parts):
    url = s3.new_bucket()
    for path in save_parts(job_fixture, **as_parts):
        fs.copy_files(str(path), url(f"dump/{path.name}"))
    for name in ("dump", "dump/", "dump/part-*"):
        assert outcome(job_fixture, url(name)) == EXPECTED


def test_an_error_names_its_file_and_a_flag_adds_the_name(job_fixture):
    save_parts(job_fixture)
    job_fixture.save("dump/part-10.jsonl.gz", gzip.compress(b'{"text": "a"}\n{"text": \n'))
    results = job_fixture.results(job_fixture.run(job_fixture.folder / "dump", reading={"file_column": "file"}))
    assert [row["error_message"][:25] for row in results if row["error_code"]] == ["part-10.jsonl.gz, line 2:"]
    assert [row["file"] for row in results[9:]] == [f"part-{number}.jsonl.gz" for number in (9, 10, 10, 11)]


def test_refusals_name_the_cause(job_fixture, monkeypatch):
    parts = save_parts(job_fixture)
    parts[-1].write_bytes(parts[-1].read_bytes()[:-9])
    with pytest.raises(UsageError, match=r"part-11\.jsonl\.gz"):
        job_fixture.submit(job_fixture.folder / "dump")
    with pytest.raises(UsageError, match="no file matches"):
        job_fixture.submit(job_fixture.folder / "dump/*.csv")
    monkeypatch.setattr(listing, "MAX_FILES", 11)
    with pytest.raises(UsageError, match="more files than the limit of 11"):
        job_fixture.submit(job_fixture.folder / "dump")
    assert job_fixture.backend.jobs.newest() == []


def test_a_folder_of_documents_has_a_row_for_each_file(job_fixture):
    (job_fixture.folder / "docs/sub").mkdir(parents=True)
    job_fixture.save("docs/a.md", "\ufeff# Title\r\n\r\nBody\r\n")
    job_fixture.save("docs/sub/b.html", "<script>x()</script><h2>Fish &amp; chips</h2><p>Hot,\n <b>salty</b></p>")
    job_fixture.save("docs/.hidden.md", "not this")
    job_fixture.save("docs/logo.png", b"\x89PNG")
    texts = {"a.md": "# Title\n\nBody", "sub/b.html": "## Fish & chips\n\nHot, salty"}
    table = pq.read_table(job_fixture.export(job_fixture.run(job_fixture.folder / "docs"), "out.parquet"))
    assert table["custom_id"].to_pylist() == list(texts)
    assert table["embedding"].to_pylist() == [vector_of(text).tolist() for text in texts.values()]


class Hub(BaseHTTPRequestHandler):
    """The routes of Hugging Face's API that its file system calls, for one dataset."""

    def do_GET(self):
        path, files = unquote(urlsplit(self.path).path), self.server.files
        if "/resolve/main/" in path:
            content = files[path.partition("/resolve/main/")[2]]
            first, _, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
            self.server.ranges.append("Range" in self.headers)
            self._send(content[int(first) : int(last or len(content)) + 1], 206 if "Range" in self.headers else 200)
        elif not path.startswith("/api/datasets/owner/tickets"):
            self._send(b"{}", 404, {"X-Error-Code": "RepoNotFound"})
        elif path.endswith("/tree/main/data"):
            entries = [{"type": "file", "path": name, "size": len(files[name]), "oid": "0"} for name in files]
            self._send(json.dumps(entries).encode())
        elif path.endswith("/tree/main"):
            self._send(b'[{"type": "directory", "path": "data", "oid": "0"}]')
        else:
            self._send(b'{"id": "owner/tickets", "sha": "0"}')

    def _send(self, content, status=200, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.ranges = {}, []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        # Both follow HF_ENDPOINT, but only as the library is imported.
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", url := f"http://127.0.0.1:{server.server_port}")
        download = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", download)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        yield server
        server.shutdown()


def test_a_hugging_face_dataset_is_alike_and_read_by_ranges(job_fixture, hub):
    hub.files |= {"data/train-0.parquet": as_parquet(ROWS[:5]), "data/train-1.parquet": as_parquet(ROWS[5:])}
    for name in ("", "/data", "/data/train-*.parquet"):
        assert outcome(job_fixture, f"hf://datasets/owner/tickets{name}") == EXPECTED
    assert set(hub.ranges) == {True}
    hub.files["data/all.jsonl"] = jsonl(ROWS).encode()
    assert outcome(job_fixture, "hf://datasets/owner/tickets/data/all.jsonl") == EXPECTED
    with pytest.raises(UsageError, match="cannot read hf://datasets/owner/absent"):
        job_fixture.submit("hf://datasets/owner/absent")
