"""Kills a worker's process when a call to it times out."""

import contextlib
import logging
import threading
from collections.abc import Iterator

import psutil

from minedraft.machine import is_alive

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.25


class Watchdog:
    """Times the calls to one worker. A BLS call has no timeout, and returns early only if the callee dies."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._process: psutil.Process | None = None  # unlike a pid, it cannot come to mean another process
        self._call: list[float] | None = None  # one element: the seconds left to the current call
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None

    @property
    def alive(self) -> bool:
        return self._process is not None and is_alive(self._process)

    def watch(self, pid: int) -> None:
        """Sets the worker's process, which changes at each reload."""
        with contextlib.suppress(psutil.Error):
            self._process = psutil.Process(pid)
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name=f"minedraft-watchdog-{self._name}", daemon=True)
            self._thread.start()

    @contextlib.contextmanager
    def timing(self, seconds: float) -> Iterator[None]:
        """Kills the worker if the block takes longer than `seconds`."""
        self._call = [seconds]
        try:
            yield
        finally:
            self._call = None

    def kill(self) -> None:
        with contextlib.suppress(psutil.Error):
            if self._process:
                self._process.kill()

    def stop(self) -> None:
        self._stopping.set()

    def _run(self) -> None:
        # Counts ticks instead of reading the clock, so that no call times out because the machine was suspended.
        while not self._stopping.wait(_TICK_SECONDS):
            if (call := self._call) is not None:
                call[0] -= _TICK_SECONDS
                if call[0] < 0 and self.alive:
                    logger.error("the %s does not answer, so its process is ended", self._name)
                    self.kill()
