"""How a model that is starting tells a reload by `reloader` from any other load."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_NAME = "minedraft-reloading"


@contextlib.contextmanager
def announcing_reload() -> Iterator[None]:
    descriptor = os.memfd_create(_NAME)
    try:
        yield
    finally:
        os.close(descriptor)


def being_reloaded() -> bool:
    for sibling in psutil.Process(os.getppid()).children():
        with contextlib.suppress(OSError):
            if f"/memfd:{_NAME} (deleted)" in map(os.readlink, Path(f"/proc/{sibling.pid}/fd").iterdir()):
                return True
    return False
