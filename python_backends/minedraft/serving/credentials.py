"""How the internal models know their orchestrator, with no secret in any config or file.

The orchestrator keeps a random key in an anonymous file, and each message starts with where that is and with the
key. The callee reads it through /proc, which a client on the network cannot.
"""

import hmac
import os
import secrets
import struct

import psutil

_NAME = "minedraft-key"
_HEADER = struct.Struct("<II32s")  # process, descriptor, key


def new_header() -> bytes:
    """Valid for as long as this process lives."""
    key, descriptor = secrets.token_bytes(32), os.memfd_create(_NAME)
    os.write(descriptor, key)
    return _HEADER.pack(os.getpid(), descriptor, key)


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


def _genuine(header: bytes) -> bool:
    try:
        pid, descriptor, key = _HEADER.unpack(header)
        path = f"/proc/{pid}/fd/{descriptor}"
        if psutil.Process(pid).ppid() != os.getppid() or os.readlink(path) != f"/memfd:{_NAME} (deleted)":
            return False
        with open(path, "rb") as file:
            return hmac.compare_digest(file.read(len(key)), key)
    except (struct.error, OSError, OverflowError, psutil.Error):
        return False
