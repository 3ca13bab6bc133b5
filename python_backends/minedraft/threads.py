"""Ends an object's background thread together with the object."""

import queue
import threading
import weakref
from collections.abc import Callable
from typing import Any


def stop_with(
    owner: object, thread: threading.Thread, work: "queue.SimpleQueue[Any]", timeout: float
) -> Callable[[], object]:
    """Puts None on `work` and joins `thread` once `owner` is freed, or at exit. Returns a function that does it now.

    A daemon thread that is inside torch when the interpreter ends aborts the process, even if it only frees a tensor.
    """
    return weakref.finalize(owner, _stop, thread, work, timeout)


def _stop(thread: threading.Thread, work: "queue.SimpleQueue[Any]", timeout: float) -> None:
    work.put(None)
    if thread is not threading.current_thread():  # the garbage collector can run on any thread
        thread.join(timeout)
