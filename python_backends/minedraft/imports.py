"""Shortens the imports of torch and transformers, which take most of a process's start."""

import contextlib
import gc
import os
import sys
from collections.abc import Iterator


def block_torch_import() -> None:
    """Stops transformers from importing torch, which costs seconds and 200 MB, where no model is run."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """Pauses garbage collection, since importing torch and transformers creates many objects and almost no garbage."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
