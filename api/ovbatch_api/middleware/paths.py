"""Takes the base URLs that people configure: with no /v1, with /v1 twice, with /v2 or /v3, or as Azure has them."""

from starlette.types import ASGIApp, Receive, Scope, Send

from ovbatch_core.protocol.openai.endpoints import ENDPOINTS

# OpenVINO Model Server has these endpoints under /v3, and Cohere reranks under /v2.
_VERSIONS = ("v1", "v2", "v3")
_VERSIONED = {"batches", "files", "models", *(url.split("/")[2] for url in ENDPOINTS)}


def canonical(path: str) -> str:
    parts = [part for part in path.split("/") if part]
    if parts[:1] == ["openai"]:
        parts = parts[3:] if parts[1:2] == ["deployments"] else parts[1:]
    is_versioned = False
    while parts and parts[0] in _VERSIONS:
        parts, is_versioned = parts[1:], True
    if is_versioned or (parts and parts[0] in _VERSIONED):
        parts.insert(0, "v1")
    return "/" + "/".join(parts)


class CanonicalPaths:
    """It rewrites and does not redirect, since many clients drop the body or the key at a redirect."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["path"] = canonical(scope["path"])
        await self._app(scope, receive, send)
