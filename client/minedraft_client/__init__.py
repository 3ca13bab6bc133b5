"""A client for MineDraft servers, over gRPC or HTTP. See docs/client.md."""

from minedraft_client._async import AsyncClient, AsyncStream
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
