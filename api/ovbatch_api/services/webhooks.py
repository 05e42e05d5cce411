"""Tells the operator's receiver when a batch ends, with OpenAI's events and signature (Standard Webhooks)."""

import asyncio
import base64
import hmac
import logging
import time
from contextlib import suppress

import httpx
import orjson

from ovbatch_core.backend import Backend
from ovbatch_core.db.server.webhooks import WebhookEvent, WebhookOutbox
from ovbatch_core.errors import UsageError
from ovbatch_core.settings import Settings, refusing_bad_http_variables

log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 10
_EVENTS_AT_ONCE = 16
_IDLE_SECONDS = 0.5
_MAX_BACKOFF_SECONDS = 3600
# Three days of back-off, as at OpenAI. Attempts are counted, so the time that no server runs costs none.
_MAX_ATTEMPTS = 84
_SUBSCRIPTION_SECONDS = 30 * 86_400
_RENEWAL_SECONDS = 3600
_SECRET_PREFIX = "whsec_"


class WebhookSender:
    def __init__(self, backend: Backend) -> None:
        self._url, self._key = _receiver_url(backend.settings), _signing_key(backend.settings)
        with refusing_bad_http_variables():
            self._tls = httpx.create_ssl_context()
            self._new_client()  # now, so that no event spends its attempts on a setting that cannot work
        self._outbox = WebhookOutbox(backend.database, backend.settings.lease_seconds)
        self._subscribe()  # before the server takes its first batch

    def send_due(self) -> float:
        """Returns the seconds until it is worth looking again."""
        if time.monotonic() > self._renew_at:
            self._subscribe()
        events = self._outbox.claim(_EVENTS_AT_ONCE)
        if not events:
            return _IDLE_SECONDS
        for event, failure in zip(events, asyncio.run(self._post_all(events)), strict=True):
            self._record(event, failure)
        return 0

    def _subscribe(self) -> None:
        self._outbox.subscribe(_SUBSCRIPTION_SECONDS)
        self._renew_at = time.monotonic() + _RENEWAL_SECONDS

    def _new_client(self) -> httpx.AsyncClient:
        return httpx.AsyncClient(verify=self._tls, follow_redirects=False, timeout=None)

    async def _post_all(self, events: list[WebhookEvent]) -> list[str | None]:
        async with self._new_client() as client:
            return await asyncio.gather(*(self._attempt(client, event) for event in events))

    async def _attempt(self, client: httpx.AsyncClient, event: WebhookEvent) -> str | None:
        """Returns why it failed, without the URL, which may hold a secret."""
        try:
            # httpx's own timeout is for each read, so a receiver that answers byte by byte would never reach it.
            response = await asyncio.wait_for(self._post(client, event), _TIMEOUT_SECONDS)
        except asyncio.TimeoutError:
            return f"the receiver did not answer within {_TIMEOUT_SECONDS} s"
        except httpx.HTTPError as error:
            return f"the receiver cannot be reached ({error!r})"
        advice = ", and redirects are not followed" if response.is_redirect else ""
        return None if response.is_success else f"the receiver answered {response.status_code}{advice}"

    async def _post(self, client: httpx.AsyncClient, event: WebhookEvent) -> httpx.Response:
        event_id, now = f"evt_{event.job_id.removeprefix('batch_')}_{event.id}", str(int(time.time()))
        heading = {"id": event_id, "object": "event", "created_at": int(event.ended_at)}
        body = orjson.dumps(heading | {"type": f"batch.{event.status}", "data": {"id": event.job_id}})
        signature = base64.b64encode(hmac.digest(self._key, f"{event_id}.{now}.".encode() + body, "sha256"))
        headers = {
            "content-type": "application/json",
            "webhook-id": event_id,
            "webhook-timestamp": now,
            "webhook-signature": f"v1,{signature.decode()}",
        }
        async with client.stream("POST", self._url, content=body, headers=headers) as response:
            return response  # its body is of any size and of no use, and stays unread

    def _record(self, event: WebhookEvent, failure: str | None) -> None:
        if failure is None:
            self._outbox.remove(event)
        elif event.attempts >= _MAX_ATTEMPTS:
            self._outbox.remove(event)
            log.error("%s: its webhook is given up after %d attempts: %s", event.job_id, event.attempts, failure)
        else:
            seconds = min(2 ** (event.attempts - 1), _MAX_BACKOFF_SECONDS)
            self._outbox.postpone(event, seconds)
            log.warning("%s: its webhook failed: %s; trying again in %d s", event.job_id, failure, seconds)


def _receiver_url(settings: Settings) -> httpx.URL:
    with suppress(httpx.InvalidURL, UnicodeError):
        url = httpx.URL(settings.webhook_url or "")
        if url.scheme in ("http", "https") and url.host and 0 < (url.port or 80) < 2**16:
            return url
    raise UsageError("OVBATCH_WEBHOOK_URL is no URL; write https://HOST/PATH")


def _signing_key(settings: Settings) -> bytes:
    """The secret as the SDK reads it."""
    advice = f"make one with: echo {_SECRET_PREFIX}$(openssl rand -base64 32)"
    if settings.webhook_secret is None:
        raise UsageError(f"OVBATCH_WEBHOOK_URL needs OVBATCH_WEBHOOK_SECRET, to sign the events; {advice}")
    secret = settings.webhook_secret.get_secret_value()
    if not secret.startswith(_SECRET_PREFIX):
        return secret.encode()
    with suppress(ValueError):
        if key := base64.b64decode(secret.removeprefix(_SECRET_PREFIX), validate=True):
            return key
    raise UsageError(f"OVBATCH_WEBHOOK_SECRET must have base64 after {_SECRET_PREFIX}; {advice}")
