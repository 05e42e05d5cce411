"""What differs between operating systems, through the command. Unlike the other tests, these run on any of them.

pytest --confcutdir tests/platforms tests/platforms
"""

import csv
import ctypes
import json
import os
import re
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from datetime import datetime

import httpx
import openvino as ov
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ovbatch_core.errors import ErrorCode, RowError
from ovbatch_core.json_schemas import check_answer
from ovbatch_worker.models.cache import prepare
from ovbatch_worker.models.prepared import GRAPH_FILE
from tests.reference import stored_reference
from tests.reference.checks import check_embeddings, check_openai_rows
from tests.support.real_models import MINILM, SMOLLM
from tests.support.tiny_models import tiny_embedder, tiny_llama

TEXT = "Zoë → 日本"  # no legacy code page has all of it
IS_WINDOWS = sys.platform == "win32"


class Machine:
    """A user whose every folder has a space and such text in its name."""

    def __init__(self, folder):
        self.folder, self.temporary = folder, folder / "tmp"
        self.temporary.mkdir(parents=True)
        places = {"OVBATCH_HOME": folder / "home", "OVBATCH_MODEL_CACHE": folder / "cache", "TMPDIR": self.temporary}
        self.environment = os.environ | {name: str(place) for name, place in places.items()}
        self.environment["OVBATCH_LEASE_SECONDS"] = "3600"  # so that only the lock can free a dead worker's rows

    def __call__(self, *arguments, stdin=b"", stderr=subprocess.PIPE):
        done = subprocess.run(**self._command(arguments), input=stdin, stdout=subprocess.PIPE, stderr=stderr)
        messages = (done.stderr or b"").decode()
        assert done.returncode == 0, messages
        assert "Traceback" not in messages, messages
        return done.stdout.decode()

    def run(self, rows, model, *flags, **options):
        lines = "".join(json.dumps(row, ensure_ascii=False) + "\r\n" for row in rows)
        output = self("run", "-", "--model", model, *flags, stdin=lines.encode(), **options)
        return [json.loads(line) for line in output.splitlines()]

    @contextmanager
    def started(self, *arguments):
        group = subprocess.CREATE_NEW_PROCESS_GROUP if IS_WINDOWS else 0
        with (self.folder / "log").open("wb") as log:
            process = subprocess.Popen(**self._command(arguments), stdout=log, stderr=log, creationflags=group)
        with process:
            try:
                yield process
            finally:
                process.kill()

    @property
    def log(self):
        return (self.folder / "log").read_text(encoding="utf-8")

    def wait_until(self, condition, process):
        deadline = time.monotonic() + 600  # it only ends a test that is stuck
        while not (value := condition()):
            assert process.poll() is None, self.log
            assert time.monotonic() < deadline, self.log
            time.sleep(0.1)
        return value

    def leftovers(self):
        return list(self.temporary.glob("ovbatch-*"))

    def _command(self, arguments):
        command = [sys.executable, "-m", "ovbatch", *map(str, arguments)]
        return {"args": command, "cwd": self.folder, "env": self.environment}


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path / TEXT)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_llama(tmp_path_factory.mktemp("models") / TEXT)


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return tiny_embedder(tmp_path_factory.mktemp("models") / TEXT)


def test_a_language_model_gives_the_reference_answers(machine):
    check_openai_rows(machine, SMOLLM, stored_reference(SMOLLM))
    assert not machine.leftovers()


def test_an_embedding_model_gives_the_reference_answers(machine):
    check_embeddings(machine, MINILM, stored_reference(MINILM))


def test_piped_rows_keep_their_text_and_follow_a_schema(machine, llama):
    machine.environment["OVBATCH_STORAGE_URL"] = (machine.folder / "store").as_uri()
    (machine.folder / "schema.json").write_text(json.dumps({"const": TEXT}, ensure_ascii=False), encoding="utf-8")
    flags = ("--json-schema", "schema.json", "--max-tokens", 80)
    (result,) = machine.run([{"custom_id": TEXT, "prompt": TEXT}], llama, *flags, stderr=subprocess.DEVNULL)
    assert (result["custom_id"], json.loads(result["completion"])) == (TEXT, TEXT)
    assert list(machine.folder.glob("store/jobs/*/result-*"))


def test_a_schema_that_takes_for_ever_is_stopped():
    steps = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(60)}
    with pytest.raises(RowError, match="takes more than") as refusal:
        check_answer(json.dumps({"$ref": "#/$defs/d0", "$defs": steps | {"d60": {"type": "null"}}}), "null")
    assert refusal.value.code is ErrorCode.INVALID_SCHEMA
    check_answer("{}", "1")


def test_a_pattern_of_files_goes_to_a_folder_a_file_and_a_table(machine, embedder):
    (machine.folder / "in").mkdir()
    noon = datetime(2025, 1, 2, 12)
    for name in "ab":
        pq.write_table(pa.table({"id": [name], "text": [TEXT], "at": [noon]}), machine.folder / f"in/{name}.parquet")
    (machine.folder / "out.csv").write_text("replaced")
    flags = (f"in{os.sep}*.parquet", "--model", embedder, "--id-column", "id")
    machine("run", *flags, "-o", f"parts{os.sep}")
    assert pq.read_table(machine.folder / "parts")["custom_id"].to_pylist() == ["a", "b"]
    (job,) = machine.folder.glob("home/storage/jobs/*")
    machine("results", job.name, "-o", "out.csv")
    with (machine.folder / "out.csv").open(encoding="utf-8", newline="") as file:
        rows = [(row["custom_id"], datetime.fromisoformat(row["at"])) for row in csv.DictReader(file)]
    assert rows == [("a", noon), ("b", noon)]
    machine("sync", *flags, "--to-table", "vectors", "--to-url", f"sqlite:///{machine.folder / 'app.db'}")
    with closing(sqlite3.connect(machine.folder / "app.db")) as database:
        assert database.execute("SELECT count(embedding) FROM vectors").fetchone() == (2,)
    assert not machine.leftovers()


def test_a_killed_job_ends_its_engine_and_resumes_at_once(machine, llama):
    names = [f"row {number}" for number in range(600)]
    (machine.folder / "rows.jsonl").write_text("\n".join(json.dumps({"id": name, "prompt": name}) for name in names))
    command = ("run", "rows.jsonl", "--model", llama, "--max-tokens", 40, "--ignore-eos", "-o", "out.jsonl")
    with machine.started(*command) as first:
        machine.wait_until(lambda: list(machine.folder.glob("home/storage/jobs/*/result-*")), first)
        children = psutil.Process(first.pid).children(recursive=True)
    assert children
    assert not psutil.wait_procs(children, timeout=60)[1]
    assert not (machine.folder / "out.jsonl").exists()
    machine(*command)
    results = [json.loads(line) for line in (machine.folder / "out.jsonl").read_bytes().splitlines()]
    assert [(each["custom_id"], each["completion_tokens"]) for each in results] == [(name, 40) for name in names]
    assert len(list(machine.folder.glob("home/storage/jobs/*"))) == 1
    assert not [*machine.leftovers(), *machine.folder.glob("home/workers/*")]


def test_the_server_answers_and_stops_on_a_signal(machine, llama):
    with machine.started("serve", "--port", 0, "--model", f"tiny={llama}") as server:
        url = machine.wait_until(lambda: re.search(r"(http://[\d.:]+)\s", machine.log), server)[1]
        with httpx.Client(base_url=url, timeout=300) as http:
            assert "javascript" in http.get("/page/status.js").headers["content-type"]
            request = {"model": "tiny", "prompt": TEXT, "max_tokens": 8, "temperature": 0}
            whole = http.post("/v1/completions", json=request).json()["choices"][0]["text"]
            stream = http.post("/v1/completions", json=request | {"stream": True}).text
            pieces = [json.loads(event) for event in re.findall(r"data: (\{.*)", stream)]
            assert "".join(piece["choices"][0]["text"] for piece in pieces) == whole
            body = json.dumps({"custom_id": TEXT, "method": "POST", "url": "/v1/completions", "body": request})
            file = http.post("/v1/files", data={"purpose": "batch"}, files={"file": body.encode()}).json()
            order = {"input_file_id": file["id"], "endpoint": "/v1/completions", "completion_window": "24h"}
            batch = f"/v1/batches/{http.post('/v1/batches', json=order).json()['id']}"
            output = machine.wait_until(lambda: http.get(batch).json()["output_file_id"], server)
            assert http.get(f"/v1/files/{output}/content").json()["response"]["body"]["choices"][0]["text"] == whole
        if IS_WINDOWS and not ctypes.windll.kernel32.GetConsoleCP():
            pytest.skip("the answers were right, but a signal needs a console")
        server.send_signal(signal.CTRL_BREAK_EVENT if IS_WINDOWS else signal.SIGTERM)
        assert server.wait(60) == 0, machine.log
    assert not machine.leftovers()


def test_a_ready_graph_is_prepared_listed_and_removed(machine, llama):
    model = prepare(str(llama), machine.folder / "first cache")
    ready = tiny_llama(machine.folder / "ready")
    for weights in list(ready.glob("*.safetensors*")):
        weights.unlink()
    ov.save_model(ov.Core().read_model(model.folder / GRAPH_FILE), ready / GRAPH_FILE, compress_to_fp16=False)
    machine("models", "add", ready)
    assert TEXT in machine("models", "list")
    machine("models", "remove", ready)
    assert not list(machine.folder.glob(f"cache/*/{GRAPH_FILE}"))
    assert (ready / GRAPH_FILE).exists()
