import http.client
from concurrent.futures import ThreadPoolExecutor

from tests.api.serving import Server, register_stalled_worker
from tests.support.command_line import wait_until

ROWS = 60_000  # more than OpenAI takes, and enough to be killed in the middle of


def test_a_server_killed_during_an_upload_and_a_validation_leaves_nothing_stuck(cli):
    (temporary := cli.folder / "tmp").mkdir()
    cli.environment.update(OVBATCH_LEASE_SECONDS="1", TMPDIR=str(temporary))
    storage = cli.folder / "home/storage"
    register_stalled_worker(cli)
    with Server(cli) as first:
        connection = http.client.HTTPConnection(first.url.removeprefix("http://"))
        headers = {"content-type": "multipart/form-data; boundary=b", "content-length": 10**8}
        opening = b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\n'
        connection.request("POST", "/v1/files", opening + b"x" * 10**7, headers)
        (torso,) = wait_until(lambda: list(storage.glob("files/*/0")), "a part of the upload")
        batch = first.create([{"text": f"row {number}"} for number in range(ROWS)], model="stalled")
        wait_until(lambda: list(storage.glob("jobs/*/*")), "the first window")
        first.process.kill()
        connection.close()
    assert first.count("jobs", "status = 'validating'") == first.count("files", "state = 'arriving'") == 1

    with Server(cli) as second:
        resumed = second.reach(batch, "in_progress")
        assert (resumed.status, resumed.request_counts.total) == ("in_progress", ROWS)
        assert second.http.get("/metrics").text.count(
            f'ovbatch_waiting_rows{{model="stalled",precision="exact"}} {ROWS}'
        )
        wait_until(lambda: not torso.parent.exists(), "the half upload to go")
        assert [file.id for file in second.sdk.files.list()] == [batch.input_file_id]
    assert not list(temporary.iterdir())


def test_a_stopping_server_tells_those_who_wait_and_exits_cleanly(cli):
    cli.environment["OVBATCH_LEASE_SECONDS"] = "3600"
    register_stalled_worker(cli)
    with Server(cli) as server, ThreadPoolExecutor() as threads:
        waiting = threads.submit(server.http.post, "/v1/completions", json={"prompt": "Hi"})
        wait_until(lambda: server.count("calls"), "the call")
        server.process.terminate()
        assert waiting.result().json()["error"]["message"] == "the server is stopping"
        assert server.process.wait() == 0
