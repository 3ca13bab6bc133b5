"""OpenAI's error objects."""

import re
from typing import Any

from fastapi.responses import JSONResponse

from minedraft_client import (
    AuthenticationError,
    ClientError,
    DeadlineExceededError,
    InvalidRequestError,
    UnavailableError,
)


class ApiError(Exception):
    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def body(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, {"Retry-After": "1"} if self.status == 503 else None)


def invalid(param: str, problem: str) -> ApiError:
    return ApiError(400, f"{param} {problem}", param=param)


def translated(error: ClientError) -> ApiError:
    if isinstance(error, InvalidRequestError):
        # The server's message starts with the field, and a prompt has other names there.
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
