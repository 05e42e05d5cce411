import base64
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import openai
import pytest

from ovbatch_api.services.webhooks import WebhookSender
from ovbatch_core.backend import Backend
from ovbatch_core.db.server import webhooks
from ovbatch_core.domain.jobs import NewJob, TableDestination
from ovbatch_core.errors import UsageError
from ovbatch_core.settings import Settings
from tests.api.serving import Server, batch_params, submit
from tests.support.command_line import wait_until
from tests.support.job_fixture import answer
from tests.support.made_up_results import finish
from tests.support.servers import free_port

SECRET = "whsec_" + base64.b64encode(bytes(range(200, 232))).decode()


class Receiver(ThreadingHTTPServer):
    """It answers with `status`, or while that is None, not at all."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/hook?token=hunter2"
        self.status, self.requests = 204, []

    def events(self, secret=SECRET):
        with openai.OpenAI(api_key="none", webhook_secret=secret) as sdk:
            return [sdk.webhooks.unwrap(body, headers) for _, body, headers in self.requests]

    def endings(self):
        return sorted((event.data.id, event.type) for event in self.events())


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        status, body = self.server.status, self.rfile.read(int(self.headers["content-length"]))
        self.server.requests.append((self.path, body, dict(self.headers)))
        if status is None:
            with suppress(ConnectionError):
                self.rfile.read()
            return
        self.send_response(status)
        self.send_header("location", "/elsewhere")
        self.end_headers()


@pytest.fixture
def receiver():
    with Receiver() as listening:
        threading.Thread(target=listening.serve_forever, args=(0.01,)).start()
        yield listening
        listening.shutdown()


@pytest.fixture
def backend(url, tmp_path, receiver):
    with Backend(Settings(home=tmp_path, database_url=url, webhook_url=receiver.url, webhook_secret=SECRET)) as opened:
        yield opened


def pending(backend):
    return backend.database.rows(webhooks.events.select().add_columns(backend.database.now.label("now")))


def make_due(backend, **values):
    backend.database.change(webhooks.events.update().values(due_at=0, **values))


def test_each_end_of_a_job_is_one_event_that_the_sdk_accepts(backend, receiver):
    backend.jobs.cancel(submit(backend).id)  # before there is a webhook
    sender = WebhookSender(backend)
    retried, failed = submit(backend), submit(backend)
    backend.jobs.cancel(retried.id)
    backend.jobs.cancel(retried.id)
    finish(backend, backend.jobs.retry(retried.id), answer)
    backend.jobs.fail(failed.id, "it broke")
    backend.jobs.delete(failed.id)
    expired = backend.batch_requests.create(NewJob(input_name="late"), batch_params(), window_seconds=-1)
    backend.jobs.cancel(expired)

    sender.send_due()
    sender.send_due()
    expected = [(retried.id, "cancelled"), (retried.id, "completed"), (failed.id, "failed"), (expired, "expired")]
    assert receiver.endings() == sorted((job_id, f"batch.{status}") for job_id, status in expected)
    assert len({event.id for event in receiver.events()}) == 4
    for event in receiver.events():
        type(event).model_validate(event.to_dict(), strict=True)
    assert not pending(backend)
    with pytest.raises(openai.InvalidWebhookSignatureError):
        receiver.events("another secret")


def test_a_job_that_loads_a_table_ends_with_the_load(backend, receiver):
    sender = WebhookSender(backend)
    job = finish(backend, submit(backend, destination=TableDestination("answers")), answer)
    backend.table_loads.renew(job.id, None)
    assert not pending(backend)
    backend.table_loads.end(job)
    sender.send_due()
    assert receiver.endings() == [(job.id, "batch.completed")]


def test_failures_back_off_and_no_redirect_is_followed(backend, receiver, caplog):
    sender = WebhookSender(backend)
    backend.jobs.cancel(submit(backend).id)
    for receiver.status, attempts, seconds in [(307, 0, 1), (500, 8, 256), (404, 40, 3600)]:
        make_due(backend, attempts=attempts)
        (before,) = pending(backend)
        sender.send_due()
        (after,) = pending(backend)
        assert before.now <= after.due_at - seconds + 0.001 <= after.now + 0.002
    sender.send_due()
    assert [path for path, _, _ in receiver.requests] == ["/hook?token=hunter2"] * 3
    assert len({event.id for event in receiver.events()}) == 1

    make_due(backend, attempts=83)
    sender.send_due()
    assert not pending(backend)
    assert "307, and redirects are not followed" in caplog.text
    assert "given up after 84 attempts" in caplog.text


def test_a_receiver_that_is_down_or_silent_keeps_its_event(tmp_path, receiver, caplog, monkeypatch):
    monkeypatch.setattr("ovbatch_api.services.webhooks._TIMEOUT_SECONDS", 0.5)
    receiver.status = None
    for address in (f"http://127.0.0.1:{free_port()}/hunter2", receiver.url):
        with Backend(Settings(home=tmp_path, webhook_url=address, webhook_secret="plain")) as backend:
            sender = WebhookSender(backend)
            backend.jobs.cancel(submit(backend).id)
            sender.send_due()
            left = len(pending(backend))
    assert left == 2
    assert "cannot be reached" in caplog.text
    assert "did not answer" in caplog.text
    assert "hunter2" not in caplog.text


@pytest.mark.parametrize(
    ("address", "secret", "message"),
    [
        ("localhost/hook", SECRET, "OVBATCH_WEBHOOK_URL is no URL"),
        ("http://localhost:99999", SECRET, "OVBATCH_WEBHOOK_URL is no URL"),
        ("http://localhost", None, "needs OVBATCH_WEBHOOK_SECRET"),
        ("http://localhost", "whsec_é!", "must have base64"),
        ("http://localhost", "whsec_", "must have base64"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, address, secret, message):
    settings = Settings(home=tmp_path, webhook_url=address, webhook_secret=secret)
    with Backend(settings) as backend, pytest.raises(UsageError, match=message):
        WebhookSender(backend)


@pytest.mark.parametrize("proxy", ["ftp://127.0.0.1", "http://me:hunter2@127.0.0.1:x", "127.0.0.1:99999"])
def test_a_malformed_proxy_is_refused_at_the_start_and_costs_no_event(backend, receiver, monkeypatch, proxy):
    WebhookSender(backend)
    finish(backend, job := submit(backend), answer)
    with monkeypatch.context() as patched:
        patched.setenv("http_proxy", proxy)
        with pytest.raises(UsageError, match=r"^cannot use HTTP_PROXY, [^@]*$"):
            WebhookSender(backend)
    WebhookSender(backend).send_due()
    assert receiver.endings() == [(job.id, "batch.completed")]


def test_a_server_killed_between_a_batchs_end_and_its_webhook_still_delivers_it(cli, receiver):
    hook = {"OVBATCH_WEBHOOK_URL": receiver.url, "OVBATCH_WEBHOOK_SECRET": "plain", "OVBATCH_LEASE_SECONDS": "2"}
    cli.environment.update(hook)
    receiver.status = None
    with Server(cli) as first, cli.backend() as backend:
        early, late = submit(backend), submit(backend)
        first.sdk.batches.cancel(early.id)
        wait_until(lambda: receiver.requests, "the attempt that gets no answer")
        first.process.kill()
    with Backend(Settings(home=cli.folder / "home")) as backend:  # as a worker, with no setting of the server's
        finish(backend, backend.jobs.get(late.id), answer)

    receiver.status = 200
    with Server(cli) as second:
        wait_until(lambda: not second.count("webhook_events"), "the deliveries")
    unanswered, *delivered = receiver.events("plain")
    assert unanswered in delivered
    endings = {(event.data.id, event.type) for event in delivered}
    assert endings == {(early.id, "batch.cancelled"), (late.id, "batch.completed")}
