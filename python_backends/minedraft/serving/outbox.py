"""The one thread that touches response senders.

Asking a sender whether it is cancelled during or after its last response is a use-after-free in
the server, so sending and asking must not be on different threads.
"""

import logging
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import triton_python_backend_utils as pb_utils

from minedraft.serving.failures import error_response

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.25  # each poll is a round trip to the server for every open request


@dataclass(eq=False)
class Channel:
    """One request's way back. `on_cancel` must stop the work and lead to a final response."""

    sender: Any
    on_cancel: Callable[[], None] | None = None


class Outbox:
    def __init__(self) -> None:
        self._actions: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._watched: set[Channel] = set()
        self._thread = threading.Thread(target=self._run, name="minedraft-outbox", daemon=True)
        self._thread.start()

    def watch(self, channel: Channel) -> None:
        self._actions.put(lambda: self._watched.add(channel))

    def post(self, channel: Channel, build: Callable[[], Any], *, final: bool) -> None:
        """`build` makes the response, on the outbox's thread."""
        self._actions.put(lambda: self._send(channel, build, final))

    def fail(self, channel: Channel, error: Exception) -> None:
        self.post(channel, lambda: error_response(error), final=True)

    def stop(self) -> None:
        self._actions.put(None)
        self._thread.join()

    def _run(self) -> None:
        next_poll = 0.0
        while True:
            try:
                if time.monotonic() >= next_poll:
                    next_poll = time.monotonic() + _POLL_SECONDS
                    self._poll()
                if (action := self._actions.get(timeout=_POLL_SECONDS if self._watched else None)) is None:
                    return
                action()
            except queue.Empty:
                continue
            except Exception:
                logger.exception("a response could not be sent")

    def _poll(self) -> None:
        for channel in [
            channel for channel in self._watched if channel.sender is None or channel.sender.is_cancelled()
        ]:
            self._watched.remove(channel)
            if channel.sender is not None and channel.on_cancel:
                channel.on_cancel()

    def _send(self, channel: Channel, build: Callable[[], Any], final: bool) -> None:
        if (sender := channel.sender) is None:
            return
        try:
            response = build()
        except Exception as error:
            logger.exception("a response could not be built")
            response, final = error_response(error), True
            if channel.on_cancel:
                channel.on_cancel()
        if final:
            # An open sender keeps its model loaded, so it must not wait for the cycle collector.
            channel.sender = channel.on_cancel = None
            self._watched.discard(channel)
        sender.send(response, flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL if final else 0)
