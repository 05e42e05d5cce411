import http.client
import json
import socket

import httpx
import openai
import pytest

from ovbatch_api.server import listen
from ovbatch_core.errors import UsageError
from ovbatch_core.settings import Settings
from tests.api.serving import Server
from tests.support.command_line import wait_until


def test_another_address_is_refused_without_a_key(monkeypatch):
    monkeypatch.delattr(socket, "create_server")  # so that nothing listens, even if the check is broken
    with pytest.raises(UsageError, match="set OVBATCH_API_KEY"):
        listen("0.0.0.0", 0, Settings())


def test_a_port_in_use_is_one_line(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use; pass another" in cli("serve", "--port", taken.getsockname()[1], status=2).stderr


def test_the_key_guards_everything_but_the_health_checks(guarded):
    paths = guarded.http.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path in paths for method in paths[path]]
    routes += [("get", path) for path in ("/docs", "/openapi.json", "/page/status.js", "/models", "/nowhere")]
    with httpx.Client(base_url=guarded.url) as keyless:
        statuses = {(method, path): keyless.request(method, path).status_code for method, path in routes}
    assert {path: status for (_, path), status in statuses.items() if status != 401} == {
        "/healthz": 200,
        "/readyz": 200,
    }
    with guarded.client(api_key="open-barley") as sdk, pytest.raises(openai.AuthenticationError):
        sdk.models.list()


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "rebound.example"}, 403),
        ({"host": "localhost.example:8000"}, 403),
        ({"origin": "https://other.example"}, 403),
        ({"origin": "null"}, 403),
        ({"host": "localhost:8000", "origin": "http://localhost:3000"}, 403),
        ({"sec-fetch-site": "cross-site", "sec-fetch-dest": "image"}, 403),
        ({"sec-fetch-site": "cross-site", "sec-fetch-dest": "document"}, 200),
        ({"host": "localhost:8000", "origin": "http://localhost:8000"}, 200),
        ({"host": "[::1]:8000"}, 200),
    ],
)
def test_without_a_key_no_other_site_can_drive_the_server(server, headers, status):
    assert server.http.get("/v1/batches", headers=headers).status_code == status


def test_a_password_that_the_browser_remembers_serves_no_other_site(guarded):
    with httpx.Client(base_url=guarded.url, auth=("anyone", "open-sesame")) as browser:
        assert browser.get("/", headers={"host": "batch.example"}).status_code == 200
        assert browser.post("/v1/batches", headers={"origin": "https://other.example"}).status_code == 403


@pytest.mark.parametrize(("path", "limit"), [("/v1/files", "20 MB"), ("/v1/completions", "1 MB")])
def test_a_body_that_is_too_large_is_refused_before_it_is_sent(guarded, path, limit):
    connection = http.client.HTTPConnection(guarded.url.removeprefix("http://"))
    connection.request("POST", path, headers={"content-length": 10**12, "authorization": "Bearer open-sesame"})
    with connection.getresponse() as response:
        assert response.status == 413
        assert limit in json.load(response)["error"]["message"]
    connection.close()


def test_an_upload_of_no_stated_length_is_stopped_at_the_limit(guarded):
    chunks = [b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\n', *[b"x" * 10**6] * 21]
    form = {"content-type": "multipart/form-data; boundary=b"}
    assert guarded.http.post("/v1/files", content=iter(chunks), headers=form).status_code == 413
    assert guarded.count("files", "state = 'arriving'") == 0


def test_direct_requests_beyond_the_limit_are_turned_away_until_others_leave(guarded):
    def send():
        connection = http.client.HTTPConnection(guarded.url.removeprefix("http://"))
        connection.request("POST", "/v1/completions", '{"prompt": "Hi"}', {"authorization": "Bearer open-sesame"})
        return connection

    for _ in range(2):
        waiting = [send(), send()]
        wait_until(lambda: guarded.count("calls") == 2, "two calls")
        refused = guarded.http.post("/v1/completions", json={"prompt": "Hi"})
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        for connection in waiting:
            connection.close()
        wait_until(lambda: guarded.count("calls") == 0, "the calls to go")


def test_an_outage_is_a_503_that_shows_no_password(cli, postgres, postgres_url):
    cli.environment["OVBATCH_DATABASE_URL"] = postgres_url.replace("postgres@", "postgres:hunter2@")
    with Server(cli) as server:
        postgres.stop()
        try:
            answers = [server.http.get(path) for path in ("/healthz", "/readyz", "/v1/batches?key=hunter2")]
        finally:
            postgres.start()
        assert [answer.status_code for answer in answers] == [200, 503, 503]
        assert server.http.get("/readyz").status_code == 200
    assert "cannot use the database" in server.log
    assert "hunter2" not in server.log + "".join(answer.text for answer in answers)
