"""Celery messages on Redis. A message is a reason to look for work, never the record of any."""

import hashlib
import re
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

from ovbatch_core.errors import UnavailableError, UsageError

WORK_TASK = "ovbatch.work"
# More messages than this would wake nobody who is not already woken.
MAX_QUEUE_LENGTH = 256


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
        self._url = url

    @cached_property
    def app(self) -> Any:
        from celery import Celery  # not at the top: one machine needs no Celery, and Windows has none

        app = Celery("ovbatch", broker=self._url)
        app.conf.update(
            # CELERY_BROKER_URL, which another application may have set, outranks `broker`, but not these.
            broker_read_url=self._url,
            broker_write_url=self._url,
            # Left alone, kombu accepts any certificate.
            broker_use_ssl=self._url.startswith("rediss:") and {"ssl_cert_reqs": ssl.CERT_REQUIRED},
            accept_content=["json"],
            task_serializer="json",
            task_ignore_result=True,
            # Without these a publish to a Redis that has gone silent hangs for ever.
            broker_transport_options={"socket_timeout": 5, "socket_connect_timeout": 2, "max_retries": 0},
        )
        return app

    def wake(self, model: str, precision: str, count: int = 1) -> None:
        """Wakes up to `count` idle workers of a model."""
        queue = queue_name(model, precision)
        with self._producer() as producer:
            for _ in range(min(count, MAX_QUEUE_LENGTH - _length(producer, queue))):
                self.app.send_task(WORK_TASK, queue=queue, producer=producer, retry=False, ignore_result=True)

    def queue_length(self, model: str, precision: str) -> int:
        with self._producer() as producer:
            return _length(producer, queue_name(model, precision))

    def close(self) -> None:
        if "app" in vars(self):
            self.app.close()

    @contextmanager
    def _producer(self) -> Iterator[Any]:
        from kombu.exceptions import OperationalError
        from redis import RedisError

        try:
            with self.app.producer_or_acquire() as producer:
                yield producer
        except (OperationalError, RedisError, OSError) as error:
            raise UnavailableError(f"cannot use the broker {self.location}: {str(error).rstrip('.')}") from error


def _length(producer: Any, queue: str) -> int:
    return int(producer.channel.queue_declare(queue).message_count)
