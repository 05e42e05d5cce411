"""uvicorn's HTTP connection, with the limits that it lacks: on a request's head, and on an answer that is not read."""

import asyncio
import time

from httptools import HttpParserUpgrade, HttpRequestParser
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

# A client that moves less than this within the timeout counts as stalled.
MIN_PROGRESS_BYTES = 2**16
_MAX_HEAD_BYTES = 2**20


class ClientConnection(HttpToolsProtocol):
    """Its requests find it as `request.state.connection`. `middleware/timeouts` has the limit on their bodies."""

    timeout_seconds: float
    blocked_since: float | None = None  # when the answer began to wait for the client to read
    _head_bytes: int | None = None  # while a head is arriving
    _head_timer: asyncio.TimerHandle | None = None
    _write_timer: asyncio.TimerHandle | None = None

    def abort(self) -> None:
        """`close` would wait for the client to read what is buffered."""
        self.transport.abort()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = {**self.app_state, "connection": self}
        transport.set_write_buffer_limits(0)  # so that even the last bytes of an answer call `pause_writing`
        self._expect_head()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        _cancel(self._head_timer)
        _cancel(self._write_timer)

    def data_received(self, data: bytes) -> None:
        self._parse(data)
        if self._head_bytes is not None:
            self._head_bytes += len(data)
            if self._head_bytes > _MAX_HEAD_BYTES:
                self.abort()
        # Any byte stops uvicorn's keep-alive timer, also one of a body that has been refused.
        if self.cycle and self.cycle.response_complete and not self._head_timer:
            self._expect_head()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_bytes = 0

    def on_headers_complete(self) -> None:
        _cancel(self._head_timer)
        self._head_timer = self._head_bytes = None
        super().on_headers_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._expect_reading()

    def resume_writing(self) -> None:
        super().resume_writing()
        _cancel(self._write_timer)
        self.blocked_since = None

    def _parse(self, data: bytes) -> None:
        """httptools skips the body of a request that offers HTTP/2, as Java's do. It is parsed again without that."""
        while True:
            try:
                return super().data_received(data)
            except HttpParserUpgrade as upgrade:
                start = b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, self.scope["http_version"].encode())
                headers = [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
                data = b"\r\n".join([start, *headers, b"", data[upgrade.args[0] :]])
                self.parser = HttpRequestParser(self)  # after `Connection: close` the old one takes no more
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn does

    def _should_upgrade(self) -> bool:
        """If so, uvicorn starts no answer and calls `handle_websocket_upgrade`."""
        return any(name == b"upgrade" for name, _ in self.headers)

    def handle_websocket_upgrade(self) -> None:
        raise  # the parser's HttpParserUpgrade, for `_parse`

    def _expect_head(self) -> None:
        self._head_timer = self.loop.call_later(self.timeout_seconds, self.transport.close)

    def _expect_reading(self) -> None:
        unsent = self.transport.get_write_buffer_size()

        def check() -> None:
            if unsent - self.transport.get_write_buffer_size() < MIN_PROGRESS_BYTES:
                self.abort()
            else:
                self._expect_reading()

        self.blocked_since = time.monotonic()
        self._write_timer = self.loop.call_later(self.timeout_seconds, check)


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer:
        timer.cancel()
