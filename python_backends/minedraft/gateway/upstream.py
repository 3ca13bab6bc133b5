"""The Triton server behind the gateway."""

import asyncio
import json
import time
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from minedraft.gateway.errors import ApiError
from minedraft_client import AsyncClient, ServerInfo

QUERY_TIMEOUT_SECONDS = 30

_INFO_CACHE_SECONDS = 60  # the deployment behind a gateway may be replaced
_MAX_CACHED_INFOS = 64
_DEFAULT_METRICS_PORT = 8002


class Upstream:
    """A client of the server, what the server says about itself, and the names that its model is served under."""

    def __init__(
        self, url: str, names: Sequence[str], api_key: str | None, metrics_url: str | None, triton_model_name: str
    ) -> None:
        self.client = AsyncClient(url, api_key=api_key, model_name=triton_model_name)
        self._names = list(names)
        host = urlsplit(url if "://" in url else f"//{url}").hostname or ""
        metrics_url = metrics_url or f"http://{f'[{host}]' if ':' in host else host}:{_DEFAULT_METRICS_PORT}"
        self._metrics_url = f"{metrics_url.rstrip('/').removesuffix('/metrics')}/metrics"
        self._infos: dict[int, tuple[float, ServerInfo]] = {}  # expiry and value, by template options

    async def describe(self, options: Mapping[str, Any] | None = None) -> ServerInfo:
        """Returns the server's description for these chat template options, from a cache if it is recent."""
        options = {name: value for name, value in (options or {}).items() if name != "documents"}
        key = hash(json.dumps(options))
        expiry, server = self._infos.get(key, (0.0, None))
        if server is None or time.monotonic() > expiry:
            server = await self.client.describe(options, timeout=QUERY_TIMEOUT_SECONDS)
            if len(self._infos) >= _MAX_CACHED_INFOS:
                self._infos.clear()
            self._infos[key] = time.monotonic() + _INFO_CACHE_SECONDS, server
        return server

    def model_names(self, server: ServerInfo) -> list[str]:
        """The base model's names, and then the adapters'."""
        return [*(self._names or [server.model]), *server.adapters]

    def model_name(self, requested: str | None, server: ServerInfo) -> str:
        """Returns the name for responses: an adapter's own, or else the first. Raises a 404 for an unknown name."""
        names = self.model_names(server)
        if requested and requested not in names:
            message = f"the model '{requested[:200]}' does not exist; this server has {', '.join(map(repr, names))}"
            raise ApiError(404, message, param="model", code="model_not_found")
        return requested if requested and requested in server.adapters else names[0]

    async def metrics(self) -> bytes:
        """Returns Triton's metrics page."""
        timeout = aiohttp.ClientTimeout(QUERY_TIMEOUT_SECONDS)
        try:
            async with aiohttp.request("GET", self._metrics_url, timeout=timeout, raise_for_status=True) as response:
                return await response.read()
        except (aiohttp.ClientError, asyncio.TimeoutError) as error:
            problem = f"the server's metrics are not at {self._metrics_url} ({error}); set the gateway's --metrics-url"
            raise ApiError(503, problem, code="unavailable") from None
