"""The gateway's errors, in the formats of OpenAI's and Anthropic's APIs."""

import re
from collections.abc import Mapping
from typing import Any

from fastapi import Request
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from minedraft_client import (
    AuthenticationError,
    ClientError,
    DeadlineExceededError,
    InvalidRequestError,
    UnavailableError,
)

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
    504: "timeout_error",
}


class ApiError(Exception):
    """An error with the HTTP status and the fields of OpenAI's error object."""

    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def openai_body(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "api_error")
        return {"type": "error", "error": {"type": kind, "message": str(self)}}

    def response(self, path: str, headers: Mapping[str, str] | None = None) -> JSONResponse:
        """Renders the error in the format of the API that `path` belongs to."""
        body = self.anthropic_body() if is_anthropic(path) else self.openai_body()
        retry = {"Retry-After": "1"} if self.status == 503 else {}
        return JSONResponse(body, self.status, {**(headers or {}), **retry})

    def renamed(self, names: Mapping[str, str]) -> "ApiError":
        """Returns the error with its field, which starts its message, renamed as `names` says."""
        if self.param is None or (name := names.get(self.param)) is None:
            return self
        return ApiError(self.status, str(self).replace(self.param, name, 1), param=name, code=self.code)


def is_anthropic(path: str) -> bool:
    return "/v1/messages" in path  # a root path may come before it


def invalid(param: str, problem: str) -> ApiError:
    """A 400 error about one field of the body."""
    return ApiError(400, f"{param} {problem}", param=param)


def to_api_error(error: ClientError) -> ApiError:
    """Maps an error from the server to the OpenAI API's status and code."""
    if isinstance(error, InvalidRequestError):
        # The server's message starts with the field's name, and the server has other names for `prompt`.
        message = re.sub(r"^(text_input|input_ids)\b", "prompt", str(error))
        field = re.match(r"\w+", message)
        code = "context_length_exceeded" if "leaves no room for an answer" in message else None
        return ApiError(400, message, param=field[0] if field else None, code=code)
    if isinstance(error, AuthenticationError):
        return ApiError(502, "the deployment wants another key; start the gateway with its --api-key")
    if isinstance(error, DeadlineExceededError):
        return ApiError(504, str(error), code="timeout")
    if isinstance(error, UnavailableError):
        return ApiError(503, str(error), code="unavailable")
    return ApiError(500, str(error))


async def error_response(request: Request, error: Exception) -> JSONResponse:
    """Renders any exception that a route raises."""
    path = request.url.path
    match error:
        case ApiError():
            return error.response(path)
        case ClientError():
            return to_api_error(error).response(path)
        case HTTPException():
            message = f"{error.detail}: {request.method} {path[:200]}"
            return ApiError(error.status_code, message).response(path, error.headers)
        case ClientDisconnect() | RecursionError():
            return ApiError(400, "the body is cut off, or nested too deeply").response(path)
    return ApiError(500, "the gateway failed; see its log").response(path)
