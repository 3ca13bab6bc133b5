"""A client for MineDraft servers, over gRPC or HTTP. See docs/client.md."""

from typing import TYPE_CHECKING

from minedraft_client._errors import (
    AuthenticationError,
    ClientError,
    DeadlineExceededError,
    InvalidRequestError,
    UnavailableError,
)
from minedraft_client._sync import Client, Stream
from minedraft_client._types import (
    Choice,
    Completion,
    Message,
    Parameters,
    Prompt,
    ServerInfo,
    Tokenization,
    TokenLogprob,
)

if TYPE_CHECKING:
    from minedraft_client._async import AsyncClient, AsyncStream
else:

    def __getattr__(name: str) -> type:
        """Imports the asyncio client at its first use, because aiohttp is slow to import."""
        if name not in ("AsyncClient", "AsyncStream"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from minedraft_client import _async

        return getattr(_async, name)


__all__ = [
    "AsyncClient",
    "AsyncStream",
    "AuthenticationError",
    "Choice",
    "Client",
    "ClientError",
    "Completion",
    "DeadlineExceededError",
    "InvalidRequestError",
    "Message",
    "Parameters",
    "Prompt",
    "ServerInfo",
    "Stream",
    "TokenLogprob",
    "Tokenization",
    "UnavailableError",
]
