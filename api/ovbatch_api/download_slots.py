"""Bounds the downloads under way, since each holds a thread and a window of results, however slow its reader is."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import Depends, Request

from ovbatch_api.connection import ClientConnection
from ovbatch_api.errors import ApiError

_SLOTS = 16  # of the 40 threads that all routes share
_BLOCKED_SECONDS = 2.0  # after which a download gives way to one that waits
_POLL_SECONDS = 0.1


class DownloadSlots:
    def __init__(self) -> None:
        self._running: list[ClientConnection] = []
        self._waiting: list[ClientConnection] = []

    @asynccontextmanager
    async def hold(self, connection: ClientConnection) -> AsyncIterator[None]:
        await self._wait_for_slot(connection)
        self._running.append(connection)
        try:
            yield
        finally:
            self._running.remove(connection)

    async def _wait_for_slot(self, connection: ClientConnection) -> None:
        """The newest goes first, or a client would wait for every stalled one before it to have its turn."""
        deadline = time.monotonic() + connection.timeout_seconds
        self._waiting.append(connection)
        try:
            while self._waiting[-1] is not connection or not self._make_room():
                if time.monotonic() > deadline or connection.transport.is_closing():
                    message = f"this server is busy with its limit of {_SLOTS} downloads; try again"
                    raise ApiError(503, "unavailable", message, headers={"retry-after": "1"})
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            self._waiting.remove(connection)

    def _make_room(self) -> bool:
        """Whether a slot is free. If not, it cuts off the download that has waited longest for its reader."""
        if len(self._running) < _SLOTS:
            return True
        now = time.monotonic()
        slowest = min(self._running, key=lambda running: running.blocked_since or now)
        if now - (slowest.blocked_since or now) > _BLOCKED_SECONDS:
            slowest.abort()
        return False


async def _hold_slot(request: Request) -> AsyncIterator[None]:
    async with request.app.state.download_slots.hold(request.state.connection):
        yield


# FastAPI ends a dependency once the whole response has been sent.
DOWNLOAD_SLOT = Depends(_hold_slot)
