"""Authenticates the orchestrator to the internal models, with no secret in any config or file on disk.

The orchestrator writes a random key to an anonymous file (memfd). Each message starts with a header that holds its
pid, that file's descriptor and the key. The callee checks the key by reading the file through /proc, which a client on
the network cannot do. A worker that is unloaded appends its epoch to the same file, so the orchestrator can tell an
unload from a crash.
"""

import contextlib
import hmac
import os
import secrets
import struct
from pathlib import Path

import psutil

from minedraft.machine import anonymous_file

_KEY_FILE_NAME = "minedraft-key"
_HEADER = struct.Struct("<II32s")  # pid, file descriptor, key


def new_header() -> bytes:
    """Creates a key and returns the header that proves it. The header is valid while this process lives."""
    key, descriptor = secrets.token_bytes(32), anonymous_file(_KEY_FILE_NAME)
    os.write(descriptor, key)
    return _HEADER.pack(os.getpid(), descriptor, key)


def was_unloaded(header: bytes, epoch: int) -> bool:
    """Whether the worker with this epoch was unloaded in an orderly way."""
    return f"[{epoch}]".encode() in _key_file(header).read_bytes()


class CallerAuth:
    """Checks that the messages to an internal model come from an orchestrator in the same server."""

    def __init__(self) -> None:
        self._verified_header = secrets.token_bytes(_HEADER.size)  # matches nothing until a caller is verified

    def authenticate(self, message: memoryview) -> memoryview | None:
        """Returns the message without its header, or None if the header is not valid."""
        header = bytes(message[: _HEADER.size])
        if not hmac.compare_digest(header, self._verified_header):
            if not _is_valid(header):
                return None
            self._verified_header = header
        return message[_HEADER.size :]

    def record_unload(self, epoch: int) -> None:
        """Makes `was_unloaded` true for this epoch in the orchestrator that called last."""
        if _is_valid(self._verified_header):
            with contextlib.suppress(OSError), _key_file(self._verified_header).open("a") as file:
                file.write(f"[{epoch}]")


def _key_file(header: bytes) -> Path:
    pid, descriptor, _ = _HEADER.unpack(header)
    return Path(f"/proc/{pid}/fd/{descriptor}")


def _is_valid(header: bytes) -> bool:
    try:
        (pid, _, key), path = _HEADER.unpack(header), _key_file(header)
        if psutil.Process(pid).ppid() != os.getppid() or os.readlink(path) != f"/memfd:{_KEY_FILE_NAME} (deleted)":
            return False
        return hmac.compare_digest(path.read_bytes()[: len(key)], key)
    except (struct.error, OSError, OverflowError, psutil.Error):
        return False
