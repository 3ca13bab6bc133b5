"""Restricts Triton's APIs with keys."""

import re
import secrets
from dataclasses import dataclass, field

from minedraft.errors import StartupError

_OWNER_ONLY = "model-repository,shared-memory,logging,trace"
_OWNER_HEADER = "minedraft-owner"


@dataclass(frozen=True)
class Access:
    """The keys of one server. The owner is the process that starts it.

    `api_key`, if set, guards inference. `owner_key` guards the APIs that manage the server. Health, metadata, configs,
    statistics and metrics need no key.
    """

    api_key: str | None = None
    owner_key: str = field(default_factory=lambda: secrets.token_hex(16))

    def __post_init__(self) -> None:
        if self.api_key is not None and not re.fullmatch(r"[!-~]+", self.api_key):
            raise StartupError("--api-key must be printable ASCII without spaces, and not empty.")

    def flags(self) -> list[str]:
        """The tritonserver flags that enforce the keys."""
        rules = [f"{_OWNER_ONLY}:{_OWNER_HEADER}={self.owner_key}"]
        if self.api_key:
            rules.append(f"inference:authorization=Bearer {self.api_key}")
        return [f"--{flag}={rule}" for flag in ("http-restricted-api", "grpc-restricted-protocol") for rule in rules]

    def headers(self) -> dict[str, str]:
        """The HTTP headers with which the owner may call every API."""
        return {_OWNER_HEADER: self.owner_key} | ({"authorization": f"Bearer {self.api_key}"} if self.api_key else {})
