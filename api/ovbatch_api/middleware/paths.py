"""Routes a request by its canonical path, whichever base URL its client was given."""

from starlette.types import ASGIApp, Receive, Scope, Send

from ovbatch_core.protocol.openai.endpoints import canonical_path


class CanonicalPaths:
    """It rewrites and does not redirect, since many clients drop the body or the key at a redirect."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["path"] = canonical_path(scope["path"])
        await self._app(scope, receive, send)
