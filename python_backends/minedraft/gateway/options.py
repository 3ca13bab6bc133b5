"""How the gateway listens. The names are those of vLLM's flags."""

import ssl
from collections.abc import Sequence
from dataclasses import dataclass

from minedraft.errors import StartupError

RESPONSE_STORE_MIB = 256


@dataclass(frozen=True)
class HttpOptions:
    max_connections: int = 4096  # with a request in progress
    root_path: str | None = None
    allowed_origins: Sequence[str] = ("*",)
    allowed_methods: Sequence[str] = ("*",)
    allowed_headers: Sequence[str] = ("*",)
    allow_credentials: bool = False
    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None
    ssl_ca_certs: str | None = None
    ssl_cert_reqs: int = ssl.CERT_NONE.value

    @property
    def scheme(self) -> str:
        return "https" if self.ssl_certfile else "http"

    def check(self) -> None:
        """Raises `StartupError` if the TLS files cannot be used."""
        if not self.ssl_certfile:
            if self.ssl_keyfile or self.ssl_ca_certs or self.ssl_cert_reqs:
                raise StartupError("The other --ssl flags need --ssl-certfile.")
            return
        try:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=self.ssl_ca_certs)
            context.load_cert_chain(self.ssl_certfile, self.ssl_keyfile)
        except OSError as error:
            files = ", ".join(filter(None, (self.ssl_certfile, self.ssl_keyfile, self.ssl_ca_certs)))
            raise StartupError(f"Cannot set up TLS from {files}: {error}") from None
