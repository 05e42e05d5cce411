"""Carries the deltas of streamed answers from a worker to the server, past the database.

It may lose any of them. The result comes through the database as always, and the server then sends what is missing.
"""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pydantic import ConfigDict, TypeAdapter

from ovbatch_core.domain.results import Delta
from ovbatch_core.settings import Settings

log = logging.getLogger(__name__)

_Message = tuple[int, list[Delta]]  # its number within its stream, from 0
_MESSAGE = TypeAdapter(_Message, config=ConfigDict(ser_json_bytes="base64", val_json_bytes="base64"))
# A worker's steps, and a server's polls for answers, wait for Redis this long at most, once in each pause.
_TIMEOUT_SECONDS = 0.5
_PAUSE_SECONDS = 5.0
_KEY_SECONDS = 60
_STALE_FILE_SECONDS = 3600


class _Transport(ABC):
    @abstractmethod
    def append(self, lines: Mapping[str, bytes]) -> None:
        """One for each of these streams."""

    @abstractmethod
    def take(self, request_ids: Collection[str]) -> dict[str, list[bytes]]:
        """The lines that have come since the last call."""

    def open(self, request_id: str) -> None:  # noqa: B027 (Redis needs neither)
        pass

    def close(self, request_id: str) -> None:  # noqa: B027
        pass


class _Files(_Transport):
    """For one machine. The server makes each file, so a worker with another home, or a late one, leaves none behind."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._read_bytes: dict[str, int] = {}

    def open(self, request_id: str) -> None:
        if not self._read_bytes:
            self._remove_stale()
        self._read_bytes[request_id] = 0
        with suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            (self._folder / request_id).touch()

    def close(self, request_id: str) -> None:
        self._read_bytes.pop(request_id, None)
        with suppress(OSError):
            (self._folder / request_id).unlink()

    def append(self, lines: Mapping[str, bytes]) -> None:
        for request_id, line in lines.items():
            with suppress(OSError), (self._folder / request_id).open("r+b") as file:
                file.seek(0, 2)
                file.write(line + b"\n")

    def take(self, request_ids: Collection[str]) -> dict[str, list[bytes]]:
        lines = {}
        for request_id in request_ids:
            with suppress(OSError), (self._folder / request_id).open("rb") as file:
                file.seek(self._read_bytes[request_id])
                lines[request_id] = file.read().split(b"\n")[:-1]  # the last may be half written
                self._read_bytes[request_id] += sum(len(line) + 1 for line in lines[request_id])
        return lines

    def _remove_stale(self) -> None:
        """Those of a server that was killed."""
        with suppress(OSError):
            for path in self._folder.iterdir():
                if path.stat().st_mtime < time.time() - _STALE_FILE_SECONDS:
                    path.unlink()


class _RedisLists(_Transport):
    """For a cluster. Each call is one round trip, however many streams it has."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._paused_until = 0.0

    def append(self, lines: Mapping[str, bytes]) -> None:
        commands = self._client.pipeline()
        for request_id, line in lines.items():
            commands.rpush(_key(request_id), line).expire(_key(request_id), _KEY_SECONDS)
        self._execute(commands)

    def take(self, request_ids: Collection[str]) -> dict[str, list[bytes]]:
        commands = self._client.pipeline()
        for request_id in request_ids:
            commands.lrange(_key(request_id), 0, -1).delete(_key(request_id))
        return dict(zip(request_ids, self._execute(commands)[::2], strict=False))

    def _execute(self, commands: Any) -> list[Any]:
        from redis import RedisError

        if time.monotonic() >= self._paused_until:
            try:
                return list(commands.execute())
            except (RedisError, OSError) as error:
                log.warning("streamed answers arrive only when they are whole, as Redis fails: %s", error)
                self._paused_until = time.monotonic() + _PAUSE_SECONDS
        return []

    @cached_property
    def _client(self) -> Any:
        from kombu.utils.url import parse_url  # not at the top: one machine never needs these
        from redis import Redis
        from redis.backoff import NoBackoff
        from redis.retry import Retry

        # The URL's other options are for Celery, and this client would refuse them.
        address = urlsplit(self._url)
        tls = parse_url(self._url).get("ssl", {}) if address.scheme == "rediss" else {}
        return Redis.from_url(
            address._replace(query="").geturl(),
            socket_timeout=_TIMEOUT_SECONDS,
            socket_connect_timeout=_TIMEOUT_SECONDS,
            retry=Retry(NoBackoff(), 0),
            **tls,
        )


def _key(request_id: str) -> str:
    return f"ovbatch.stream.{request_id}"


def _transport(settings: Settings) -> _Transport:
    return _RedisLists(settings.broker_url) if settings.broker_url else _Files(settings.home / "streams")


class StreamWriter:
    """A worker's end."""

    def __init__(self, settings: Settings) -> None:
        self._transport = _transport(settings)
        self._unsent: dict[str, list[Delta]] = {}
        self._sent_messages: dict[str, int] = {}

    def add(self, request_id: str, delta: Delta) -> None:
        self._unsent.setdefault(request_id, []).append(delta)

    def flush(self) -> None:
        lines = {}
        for request_id, deltas in self._unsent.items():
            number = self._sent_messages.get(request_id, 0)
            lines[request_id] = _MESSAGE.dump_json((number, deltas))
            self._sent_messages[request_id] = number + 1
        self._unsent = {}
        if lines:
            self._transport.append(lines)

    def forget(self, request_id: str) -> None:
        self._unsent.pop(request_id, None)
        self._sent_messages.pop(request_id, None)


class StreamReader:
    """A server's end. A stream stops where a message is lost, or another worker begins anew."""

    def __init__(self, settings: Settings) -> None:
        self._transport = _transport(settings)
        self._next_message: dict[str, int] = {}  # of each stream that has not stopped

    def __bool__(self) -> bool:
        return bool(self._next_message)

    def open(self, request_id: str) -> None:
        """Before any worker can have the request."""
        self._transport.open(request_id)
        self._next_message[request_id] = 0

    def close(self, request_id: str) -> None:
        self._next_message.pop(request_id, None)
        self._transport.close(request_id)

    def read(self, request_ids: Collection[str]) -> dict[str, list[Delta]]:
        """What has come since the last call."""
        deltas: dict[str, list[Delta]] = {}
        live = [request_id for request_id in request_ids if request_id in self._next_message]
        for request_id, lines in (self._transport.take(live) if live else {}).items():
            for number, more in map(_parsed, lines):
                if number != self._next_message[request_id]:
                    del self._next_message[request_id]
                    break
                self._next_message[request_id] += 1
                deltas.setdefault(request_id, []).extend(more)
        return deltas


def _parsed(line: bytes) -> _Message:
    try:
        return _MESSAGE.validate_json(line)
    except ValueError:  # a worker died while it wrote the line
        return -1, []
