import subprocess
import sys
from pathlib import Path

from tests.api.serving import Server, completions, register_stalled_worker


def test_no_request_drawn_from_the_openapi_document_gets_a_server_error(cli, postgres_url):
    cli.environment["OVBATCH_DATABASE_URL"] = postgres_url  # it refuses more text than SQLite does
    # With two models, a direct request must name one, and so none waits for the stalled worker.
    register_stalled_worker(cli, "other")
    with Server(cli) as server:
        server.reach(server.create(completions(2, "stalled")), "in_progress")
        assert server.http.post("/v1/batches/%00/cancel").status_code == 404
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json", "--seed=1"]
        options = ["--checks=not_a_server_error", "--phases=examples,fuzzing", "--max-examples=15", "--no-color"]
        done = subprocess.run([*command, *options], cwd=cli.folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
