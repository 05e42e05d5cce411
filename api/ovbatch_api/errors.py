"""Every failure in OpenAI's error shape, with a status that the SDK retries only where that can help."""

from collections.abc import Mapping

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import Response
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ovbatch_core.errors import (
    DamagedError,
    ErrorCode,
    NotFoundError,
    OvbatchError,
    RowError,
    UnavailableError,
    UsageError,
)
from ovbatch_core.protocol.fields import quote_value
from ovbatch_core.protocol.openai.responses import status_code

NO_RETRY = {"x-should-retry": "false"}


class ErrorDetails(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class ErrorReply(BaseModel):
    error: ErrorDetails


class ApiError(OvbatchError):
    """A failure that knows its own HTTP status."""

    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        *,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param
        self.headers = headers

    @classmethod
    def of_row(cls, code: str, message: str) -> "ApiError":
        return cls(status_code(code), code, message, headers=NO_RETRY)

    def response(self) -> Response:
        kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
        kind = "server_error" if self.status >= 500 else kinds.get(self.status, "invalid_request_error")
        reply = ErrorReply(error=ErrorDetails(message=str(self), type=kind, param=self.param, code=self.code))
        return Response(reply.model_dump_json(), self.status, self.headers, "application/json")


def handle_errors(app: FastAPI) -> None:
    async def respond(request: Request, error: Exception) -> Response:
        return _translated(request, error).response()

    for kind in (OvbatchError, HTTPException, RequestValidationError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, respond)


def _translated(request: Request, error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case RowError():
            return ApiError.of_row(error.code.value, error.message)
        case NotFoundError():
            return ApiError(404, "not_found", str(error))
        case UnavailableError():
            return ApiError(503, "unavailable", str(error), headers={"retry-after": "1"})
        case DamagedError():
            return ApiError(409, "damaged", str(error), headers=NO_RETRY)
        case UsageError():
            return ApiError(400, "invalid_request", str(error))
        case OvbatchError():
            return ApiError(409, "conflict", str(error), headers=NO_RETRY)
        case RequestValidationError():
            fault = error.errors()[0]
            name = str(fault["loc"][-1])
            message = f'"{name}" is {quote_value(fault.get("input"))}: {fault["msg"][0].lower()}{fault["msg"][1:]}'
            return ApiError(400, ErrorCode.INVALID_VALUE.value, message, param=name)
        case HTTPException(status_code=404 | 405):
            return _unknown_route(request, error)
        case HTTPException():
            return ApiError(error.status_code, "invalid_request", error.detail)
        case ClientDisconnect():
            return ApiError(400, "disconnected", "the client left before the answer")
    return ApiError(500, "internal_error", "the server failed; its log has the cause", headers=NO_RETRY)


def _unknown_route(request: Request, error: HTTPException) -> ApiError:
    paths = request.app.openapi()["paths"]
    routes = ", ".join(f"{method.upper()} {path}" for path, methods in paths.items() for method in methods)
    message = f"there is no route {request.method} {quote_value(request.scope['path'])}; the routes are: {routes}"
    return ApiError(error.status_code, "unknown_route", message, headers=error.headers)
