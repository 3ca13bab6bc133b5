"""The client's exceptions."""

import re


class ClientError(Exception):
    """A request failed."""


class InvalidRequestError(ClientError, ValueError):
    """The request is invalid. The message names the field."""


class AuthenticationError(ClientError):
    """The `api_key` is missing or wrong."""


class UnavailableError(ClientError):
    """The server cannot be reached, or cannot serve now."""


class DeadlineExceededError(ClientError, TimeoutError):
    """The timeout passed. The request is cancelled."""

    def __init__(self, message: str = "the timeout passed before the answer was complete") -> None:
        super().__init__(message)


def from_message(message: str, default: type[ClientError] = ClientError) -> ClientError:
    """Builds the exception for a server's error message. It starts with a code, as gRPC streams carry only text."""
    kinds: dict[str, type[ClientError]] = {
        "INVALID_ARG: ": InvalidRequestError,
        "UNAVAILABLE: ": UnavailableError,
        "DEADLINE_EXCEEDED: ": DeadlineExceededError,
    }
    for code, kind in kinds.items():
        if message.startswith(code):
            return kind(message.removeprefix(code))
    if re.search(r"(API|protocol) is restricted", message):  # Triton's message for a bad key
        return AuthenticationError("the API key is missing or wrong")
    return default(message)
