"""The cache of quantised weights on disk: a folder for each model and precision, with a file for each matrix.

A file is a key, the CRC-32 of each piece of the data, and the data. One that is missing, out of date or damaged is
written again.
"""

import contextlib
import errno
import fcntl
import hashlib
import logging
import os
import shutil
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from minedraft import machine
from minedraft.runtime.backends.cpu import quant_matrix
from minedraft.runtime.backends.cpu.build import SOURCE

logger = logging.getLogger(__name__)

FOLDER_VARIABLE = "MINEDRAFT_WEIGHT_CACHE"
_SPARE_DISK_BYTES = 1 << 30  # the cache never takes the last of a disk
_PIECE_BYTES = 2 << 20  # one thread reads and checks this much at a time
# The code that decides a matrix's bytes.
_FORMAT_FILES = (Path(quant_matrix.__file__), *(SOURCE / f"quant{end}" for end in (".h", "_inputs.c", "_packing.c")))


def cache_root() -> Path | None:
    """The folder that holds every model's cache, or None if the cache is turned off."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "minedraft" / "weights"
    folder = os.environ.get(FOLDER_VARIABLE, str(default))
    return Path(folder) if folder else None


class WeightCache:
    """The files in `folder`, for the weights in the files `sources` as they are now."""

    def __init__(self, folder: Path, sources: Sequence[Path]) -> None:
        self._folder, self._writable = folder, True
        self._threads = machine.thread_count(machine.allowed_cores())
        self._version = hashlib.sha256(b"".join(map(Path.read_bytes, _FORMAT_FILES)))
        for status in map(Path.stat, sources):
            # A copy can preserve the modification time, and nothing can preserve the change time.
            self._version.update(repr((status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())

    def read(self, name: str, description: bytes, data: memoryview) -> bool:
        """Fills `data` with what was written under this name and description. Returns whether it could."""
        key, pieces = self._key(description), _pieces(data)
        try:
            with (self._folder / name).open("rb") as file, ThreadPoolExecutor(self._threads) as threads:
                if file.read(len(key)) != key:
                    return False
                checksums, start = file.read(4 * len(pieces)), file.tell()

                def read_piece(index: int) -> bytes:
                    count = os.preadv(file.fileno(), [pieces[index]], start + index * _PIECE_BYTES)
                    return _checksum(pieces[index][:count])

                return b"".join(threads.map(read_piece, range(len(pieces)))) == checksums
        except OSError:
            return False

    def write(self, name: str, description: bytes, data: memoryview) -> None:
        """Replaces a file atomically. If the disk refuses, it warns once and writes nothing more."""
        if not self._writable:
            return
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            if shutil.disk_usage(self._folder).free < len(data) + _SPARE_DISK_BYTES:
                raise OSError(errno.ENOSPC, "the disk is nearly full")
            with (self._folder / ".lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                self._replace(name, b"".join([self._key(description), *map(_checksum, _pieces(data))]), data)
        except OSError as error:
            self._writable = False
            logger.warning(
                "WARNING: quantised weights cannot be cached in %s (%s), so every start quantises them. "
                "Set %s to another folder.",
                *(self._folder.parent, error.strerror, FOLDER_VARIABLE),
            )

    def _replace(self, name: str, header: bytes, data: memoryview) -> None:
        # The name is fixed, so the next writer reuses what a killed one left.
        partial = self._folder / ".partial"
        try:
            with partial.open("wb") as file:
                file.writelines((header, data))
            partial.replace(self._folder / name)
        except OSError:
            with contextlib.suppress(OSError):
                partial.unlink()
            raise

    def _key(self, description: bytes) -> bytes:
        return hashlib.sha256(self._version.digest() + description).digest()


def _pieces(data: memoryview) -> list[memoryview]:
    return [data[start : start + _PIECE_BYTES] for start in range(0, len(data), _PIECE_BYTES)]


def _checksum(data: memoryview) -> bytes:
    return zlib.crc32(data).to_bytes(4, "little")
