"""How the internal models know their orchestrator, with no secret in any config or file.

The orchestrator keeps a random key in an anonymous file, and each message starts with where that is and with the
key. The callee reads it through /proc, which a client on the network cannot. A worker that is
unloaded appends its epoch to that file, which is how the orchestrator tells that from a crash.
"""

import contextlib
import hmac
import os
import secrets
import struct
from pathlib import Path

import psutil

_NAME = "minedraft-key"
_HEADER = struct.Struct("<II32s")  # process, descriptor, key


def new_header() -> bytes:
    """Valid for as long as this process lives."""
    key, descriptor = secrets.token_bytes(32), os.memfd_create(_NAME)
    os.write(descriptor, key)
    return _HEADER.pack(os.getpid(), descriptor, key)


def took_leave(header: bytes, epoch: int) -> bool:
    return f"[{epoch}]".encode() in _path(header).read_bytes()


class Doorkeeper:
    def __init__(self) -> None:
        self._known = secrets.token_bytes(_HEADER.size)

    def opened(self, message: memoryview) -> memoryview | None:
        """The message without its header, or None for a stranger's."""
        header = bytes(message[: _HEADER.size])
        if not hmac.compare_digest(header, self._known):
            if not _genuine(header):
                return None
            self._known = header
        return message[_HEADER.size :]

    def take_leave(self, epoch: int) -> None:
        if _genuine(self._known):
            with contextlib.suppress(OSError), _path(self._known).open("a") as file:
                file.write(f"[{epoch}]")


def _path(header: bytes) -> Path:
    pid, descriptor, _ = _HEADER.unpack(header)
    return Path(f"/proc/{pid}/fd/{descriptor}")


def _genuine(header: bytes) -> bool:
    try:
        (pid, _, key), path = _HEADER.unpack(header), _path(header)
        if psutil.Process(pid).ppid() != os.getppid() or os.readlink(path) != f"/memfd:{_NAME} (deleted)":
            return False
        return hmac.compare_digest(path.read_bytes()[: len(key)], key)
    except (struct.error, OSError, OverflowError, psutil.Error):
        return False
