"""Calls the drafter on a separate thread, so that the engine can stop waiting for a call that hangs."""

import queue
import threading
import time

from minedraft.errors import WorkerError
from minedraft.protocol import Drafter, DraftOutput, Forwarded
from minedraft.scheduling.step import DraftCall
from minedraft.threads import stop_with

MIN_WAIT_SECONDS = 3.0
_BACKOFF_SECONDS = 10.0  # after a call that failed

_Result = tuple[DraftOutput, Forwarded] | Exception | None  # None says that a call has started


class DrafterClient:
    def __init__(self, drafter: Drafter) -> None:
        self._calls: queue.SimpleQueue[DraftCall | None] = queue.SimpleQueue()
        self._results: queue.SimpleQueue[_Result] = queue.SimpleQueue()
        self._abandoned = False  # a late call's result has not been taken from the queue
        self._retry_at = self._timeout = 0.0
        thread = threading.Thread(None, _serve, "minedraft-draft", (drafter, self._calls, self._results), daemon=True)
        thread.start()
        self.close = stop_with(self, thread, self._calls, MIN_WAIT_SECONDS)

    @property
    def available(self) -> bool:
        """False after a recent failure, and while a late call may still write to its blocks."""
        return not (self._abandoned and self._results.empty()) and time.monotonic() >= self._retry_at

    def start(self, call: DraftCall, timeout: float) -> None:
        """Starts the call, which needs `available`."""
        if self._abandoned:
            self._results.get()
        self._timeout = max(MIN_WAIT_SECONDS, timeout)
        self._calls.put(call)
        # This hands the GIL to the other thread, which keeps it until the call is on its way.
        self._results.get()

    def result(self) -> tuple[DraftOutput, Forwarded]:
        """Waits for the call. Raises `WorkerError` if it fails or is late."""
        try:
            result, self._abandoned = self._results.get(timeout=self._timeout), False
        except queue.Empty:
            self._abandoned = True
            raise WorkerError("the drafter is late") from None
        if isinstance(result, Exception):
            self._retry_at = time.monotonic() + _BACKOFF_SECONDS
            raise result
        assert result is not None
        return result

    def cancel_backoff(self) -> None:
        self._retry_at = 0.0


def _serve(
    drafter: Drafter, calls: "queue.SimpleQueue[DraftCall | None]", results: "queue.SimpleQueue[_Result]"
) -> None:
    while call := calls.get():
        results.put(None)
        try:
            results.put(drafter.draft(call.command, call.tensors))
        except Exception as error:
            results.put(error)
        del call  # its tensors occupy Triton's buffers
