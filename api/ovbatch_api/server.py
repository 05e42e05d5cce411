"""The socket and the HTTP server on it."""

import gc
import socket
import sys
from contextlib import suppress

import uvicorn

from ovbatch_api.app import create_app
from ovbatch_api.connection import MIN_PROGRESS_BYTES, ClientConnection
from ovbatch_api.middleware.access_log import AccessLog
from ovbatch_api.middleware.security import is_loopback
from ovbatch_api.state import AppState
from ovbatch_core.errors import UsageError
from ovbatch_core.settings import Settings

# With the worker's own grace, it stays inside the 10 s that Docker allows.
_DRAIN_SECONDS = 2
# Longer than clients keep an idle connection, so that none sends a request into one that is closing.
_KEEP_ALIVE_SECONDS = 75
# There the hard limit is "unlimited", which may be refused as a soft one.
_MACOS_OPEN_FILES = 10_240
# By number, since a Python that was built against old headers, as conda's is, lacks the name.
_TCP_NOTSENT_LOWAT = {"linux": 25, "darwin": 0x201}


def listen(host: str, port: int, settings: Settings, *, has_keys: bool = False) -> socket.socket:
    """Separate from serving, so that a port in use is reported before a model is downloaded."""
    if not is_loopback(host) and settings.api_key is None and not has_keys:
        raise UsageError(f"--host {host} lets other machines in; set OVBATCH_API_KEY or run `ovbatch keys add` first")
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        reason = (error.strerror or str(error)).partition(" (while")[0]
        raise UsageError(f"cannot listen on {host}, port {port}: {reason}; pass another --host or --port") from None
    # asyncio sets this only on sockets of its own making. Without it each answer waits 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Else the kernel buffers megabytes for a client, and one that reads slowly looks as if it had stalled.
    if option := _TCP_NOTSENT_LOWAT.get(sys.platform):
        with suppress(OSError):
            listener.setsockopt(socket.IPPROTO_TCP, option, 2 * MIN_PROGRESS_BYTES)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class HttpServer:
    def __init__(self, state: AppState) -> None:
        self._state = state
        settings = state.backend.settings

        class TimedConnection(ClientConnection):
            timeout_seconds = settings.client_timeout_seconds

        config = uvicorn.Config(
            AccessLog(create_app(state), is_on=settings.access_log),  # outside it, so that a 500 has an id too
            http=TimedConnection,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,  # a URL is the caller's text, and may hold a secret
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_DRAIN_SECONDS,
        )
        self._uvicorn = uvicorn.Server(config)

    def run(self, listener: socket.socket) -> None:
        """Until SIGTERM, SIGINT or `stop`."""
        # An answer with logprobs is thousands of objects. Without this, each makes the GC scan all imported modules.
        gc.freeze()
        _allow_more_open_files()
        with self._state.running(), suppress(KeyboardInterrupt):
            self._uvicorn.run([listener])

    def stop(self) -> None:
        self._uvicorn.should_exit = True


def _allow_more_open_files() -> None:
    """Each connection is one, and the usual soft limit is 256 or 1,024."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = max(soft, _MACOS_OPEN_FILES) if hard == resource.RLIM_INFINITY else hard
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
