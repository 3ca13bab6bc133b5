"""The host and ports that a server listens on."""

import contextlib
import errno
import socket
from dataclasses import dataclass, replace

from minedraft.errors import StartupError

_SERVICES = ("http", "grpc", "metrics")


@dataclass(frozen=True)
class Addresses:
    """A host, and a port for each of Triton's services. Port 0 means any free port."""

    host: str = "127.0.0.1"
    http: int = 0
    grpc: int = 0
    metrics: int = 0

    def with_free_ports(self) -> "Addresses":
        """Checks that every port is free now, and returns a copy in which each 0 is replaced by a free port."""
        ports: dict[str, int] = {}
        with contextlib.ExitStack() as sockets:
            for service in _SERVICES:
                port = getattr(self, service)
                if port in ports.values():
                    raise StartupError(f"Port {port} is given twice. Choose another with --{service}-port.")
                ports[service] = sockets.enter_context(listen(self.host, port, service)).getsockname()[1]
        return replace(self, host=self.host, **ports)

    def reserve(self) -> contextlib.ExitStack:
        """Keeps the kernel from giving these ports out as free ones, until the result is closed.

        Triton opens its ports only after the models load. It can still do so, because these sockets do not listen.
        """
        with contextlib.ExitStack() as sockets:
            for service in _SERVICES:
                holder = sockets.enter_context(socket.socket(_family(self.host)))
                holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                holder.bind((self.host, getattr(self, service)))
            return sockets.pop_all()

    def flags(self) -> list[str]:
        """The tritonserver flags that set these addresses."""
        if ":" in self.host:
            # Triton's HTTP servers take an IPv6 address with a prefix, its gRPC server in brackets.
            http_host, grpc_host = f"ipv6:{self.host}", f"[{self.host}]"
        else:
            # Given a name such as localhost, the HTTP servers would listen on 255.255.255.255.
            http_host = grpc_host = socket.gethostbyname(self.host)
        flags = []
        for service in _SERVICES:
            host = grpc_host if service == "grpc" else http_host
            flags += [f"--{service}-address={host}", f"--{service}-port={getattr(self, service)}"]
        return flags

    def url(self, service: str) -> str:
        return local_url("grpc" if service == "grpc" else "http", self.host, getattr(self, service))


def listen(host: str, port: int, service: str) -> socket.socket:
    """Opens a listening socket. A failure names the flag `--{service}-port`, or `--port` if `service` is empty."""
    flag = f"--{service}-port" if service else "--port"
    try:
        return socket.create_server((host, port), family=_family(host))
    except (OSError, OverflowError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise StartupError(f"Port {port} is in use. Stop what holds it, or choose another with {flag}.") from None
        raise StartupError(f"Cannot listen on {host} port {port} ({error}). Check --host and {flag}.") from None


def local_url(scheme: str, host: str, port: int) -> str:
    """The URL at which a client on this machine reaches a server that listens on `host`."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}"


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET
