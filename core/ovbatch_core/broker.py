"""Redis, which carries the work as Celery messages. The database is its record, so any message may be lost."""

import hashlib
import re
import ssl
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Literal
from urllib.parse import parse_qs, urlsplit

from ovbatch_core.errors import UnavailableError, UsageError

WORK_TASK = "ovbatch.work"
_TIMEOUTS = {"socket_timeout": 5, "socket_connect_timeout": 2}  # or a Redis that has gone silent is awaited for ever
_PING_SECONDS = 0.5
_SILENCE_SECONDS = 2.0
_RECONCILER_SECONDS = 3.0
# kombu hands any ssl_* to redis-py, which fails only as it connects. These are the ones that it can take as text.
_TLS_OPTIONS = (
    *("ssl_ca_certs", "ssl_ca_data", "ssl_ca_path", "ssl_cert_reqs", "ssl_certfile", "ssl_check_hostname"),
    *("ssl_ciphers", "ssl_keyfile", "ssl_password", "ssl_validate_ocsp"),
)

Notice = Literal["jobs", "requests"]


def queue_name(model: str, precision: str) -> str:
    readable = re.sub(r"[^A-Za-z0-9_.-]+", "-", model)[-48:]
    return f"ovbatch.{readable}.{hashlib.sha256(model.encode()).hexdigest()[:8]}.{precision}"


class Broker:
    def __init__(self, url: str) -> None:
        try:
            address = urlsplit(url)
            self.location = f"{address.scheme}://{address.hostname}:{address.port or 6379}{address.path}"
        except ValueError:
            raise UsageError("OVBATCH_BROKER_URL is no URL; write redis://:PASSWORD@HOST:6379/0") from None
        if address.scheme not in ("redis", "rediss"):
            raise UsageError("OVBATCH_BROKER_URL must begin with redis:// or rediss://")
        if not re.fullmatch(r"/?[0-9]*", address.path):
            raise UsageError("OVBATCH_BROKER_URL must end in a database's number, as in redis://HOST:6379/0")
        # kombu splits a URL at each semicolon, even in a password, and knows rediss only in small letters.
        self._url = address.scheme + url[url.index(":") :].replace(";", "%3B")
        for name in parse_qs(address.query):
            if name.startswith("ssl_") and name not in _TLS_OPTIONS:
                raise UsageError(f"OVBATCH_BROKER_URL cannot set {name}; its TLS options are {', '.join(_TLS_OPTIONS)}")
        if address.query:
            try:
                self.app.connection_for_write()  # it reads the URL, and does not connect yet
            except (TypeError, LookupError, ValueError):
                names = ", ".join(parse_qs(address.query))
                raise UsageError(f"OVBATCH_BROKER_URL has an option that Celery refuses; check {names}") from None

    @cached_property
    def app(self) -> Any:
        app = _isolated_celery(self._url)
        app.conf.update(
            # Left alone, kombu accepts any certificate.
            broker_use_ssl=self._url.startswith("rediss:") and {"ssl_cert_reqs": ssl.CERT_REQUIRED},
            accept_content=["json"],
            task_serializer="json",
            task_ignore_result=True,
            broker_transport_options={**_TIMEOUTS, "max_retries": 0},
        )
        return app

    def publish(self, model: str, precision: str, shard: int, job_id: str) -> None:
        """The job is named for those who watch the queue. A worker needs only the shard."""
        with self._errors(), self.app.producer_or_acquire() as producer:
            options = {"queue": queue_name(model, precision), "producer": producer, "add_to_parent": False}
            self.app.send_task(WORK_TASK, (shard, job_id), **options, retry=False, ignore_result=True)

    def queue_length(self, model: str, precision: str) -> int:
        with self._errors():
            return int(self._redis.llen(queue_name(model, precision)))

    def purge(self, model: str, precision: str) -> None:
        with self._errors():
            self._redis.delete(queue_name(model, precision))

    def wake(self, model: str, precision: str, notice: Notice = "requests") -> None:
        """Tells all of a model's workers, busy ones too, what to look at in the database."""
        with self._errors():
            self._redis.publish(self._channel(model, precision), notice)

    def notices(self, models: Sequence[tuple[str, str]]) -> Iterator[str | None]:
        """Those of `wake`, and None about twice a second while Redis answers. It ends only by raising."""
        with self._errors(), self._redis.pubsub() as subscription:
            subscription.subscribe(*(self._channel(*model) for model in models))
            while True:
                message = subscription.get_message(timeout=_SILENCE_SECONDS)
                if message is None:
                    raise TimeoutError("it does not answer")
                yield message["data"].decode() if message["type"] == "message" else None
                ping_at = time.monotonic() + _PING_SECONDS
                while message := subscription.get_message(timeout=max(ping_at - time.monotonic(), 0)):
                    yield message["data"].decode() if message["type"] == "message" else None
                subscription.ping()

    def is_reconciler(self, worker_id: str, version: str) -> bool:
        """One of the workers of a model's version is, for as long as it keeps asking."""
        key, lifetime = f"ovbatch.reconciler.{version}", int(_RECONCILER_SECONDS * 1000)
        with self._errors():
            _, holder = self._redis.pipeline().set(key, worker_id, nx=True, px=lifetime).get(key).execute()
            return holder == worker_id.encode() and bool(self._redis.pexpire(key, lifetime))

    def close(self) -> None:
        if "app" in vars(self):
            self.app.close()
        if "_redis" in vars(self):
            self._redis.connection_pool.disconnect()

    @cached_property
    def _redis(self) -> Any:
        """For all that is no Celery message. kombu's connections read the URL, TLS and timeouts for it."""
        import redis

        with self.app.connection_for_write() as connection:
            pool = connection.default_channel.pool
            # Not `from_pool`: two threads may each make one, and the spare would close its connections when collected.
            return redis.Redis(connection_pool=redis.ConnectionPool(pool.connection_class, **pool.connection_kwargs))

    def _channel(self, model: str, precision: str) -> str:
        """Channels are common to all of a server's databases."""
        return f"{queue_name(model, precision)}.notices.{urlsplit(self._url).path.lstrip('/') or 0}"

    @contextmanager
    def _errors(self) -> Iterator[None]:
        from kombu.exceptions import OperationalError
        from redis import RedisError

        try:
            yield
        except (OperationalError, RedisError, OSError) as error:
            raise UnavailableError(f"cannot use the broker {self.location}: {str(error).rstrip('.')}") from error


def _isolated_celery(own_url: str) -> Any:
    """Celery lets the variables CELERY_*, which another application may have set, outrank an app's own settings."""
    from celery import Celery  # not at the top: one machine needs no Celery, and Windows has none
    from celery.loaders.app import AppLoader

    class Loader(AppLoader):  # type: ignore[misc]
        def read_configuration(self, env: str = "") -> None:
            return None

    class App(Celery):  # type: ignore[misc]
        backend_cls = "disabled"

        def connection_for_write(self, url: str | None = None, **options: Any) -> Any:
            return super().connection_for_write(own_url, **options)

        connection_for_read = connection_for_write

    return App("ovbatch", broker=own_url, loader=Loader)
