"""Which of Triton's APIs a client may use."""

import re
import secrets
from dataclasses import dataclass, field

from minedraft.errors import StartupError

_OWNER_ONLY = "model-repository,shared-memory,logging,trace"
_OWNER_HEADER = "minedraft-owner"


@dataclass(frozen=True)
class Access:
    """Health, metadata, configs, statistics and metrics stay open."""

    api_key: str | None = None
    owner_key: str = field(default_factory=lambda: secrets.token_hex(16))  # known only to whoever starts the server

    def __post_init__(self) -> None:
        if self.api_key is not None and not re.fullmatch(r"[!-~]+", self.api_key):
            raise StartupError("--api-key must be printable ASCII without spaces, and not empty.")

    def flags(self) -> list[str]:
        rules = [f"{_OWNER_ONLY}:{_OWNER_HEADER}={self.owner_key}"]
        if self.api_key:
            rules.append(f"inference:authorization=Bearer {self.api_key}")
        return [f"--{flag}={rule}" for flag in ("http-restricted-api", "grpc-restricted-protocol") for rule in rules]

    def headers(self) -> dict[str, str]:
        """The owner's, for HTTP."""
        return {_OWNER_HEADER: self.owner_key} | ({"authorization": f"Bearer {self.api_key}"} if self.api_key else {})
