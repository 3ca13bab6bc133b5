"""Ends a worker's process when its call is overdue. A BLS call has no deadline, and only that makes it return."""

import contextlib
import logging
import threading
from collections.abc import Iterator

import psutil

from minedraft.machine import is_alive

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.25


class Watchdog:
    def __init__(self, name: str) -> None:
        self._name = name
        self._process: psutil.Process | None = None  # which, unlike a pid, is never mistaken for a later process
        self._call: list[float] | None = None  # the seconds that the present call has left
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None

    @property
    def alive(self) -> bool:
        return self._process is not None and is_alive(self._process)

    def watch(self, pid: int) -> None:
        with contextlib.suppress(psutil.Error):
            self._process = psutil.Process(pid)
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name=f"minedraft-watch-{self._name}", daemon=True)
            self._thread.start()

    @contextlib.contextmanager
    def timing(self, seconds: float) -> Iterator[None]:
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
        # In ticks and not by the clock, so that pausing the whole machine makes no call late.
        while not self._stopping.wait(_TICK_SECONDS):
            if (call := self._call) is not None:
                call[0] -= _TICK_SECONDS
                if call[0] < 0 and self.alive:
                    logger.error("the %s does not answer, so its process is ended", self._name)
                    self.kill()
