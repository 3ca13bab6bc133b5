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
from itertools import islice
from typing import Any

import triton_python_backend_utils as pb_utils

from minedraft.serving.failures import error_response

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_MOST_POLLED = 256  # at a time, and the others in turn: each is a round trip to the server


@dataclass(eq=False)
class Channel:
    """One request's way back. `on_cancel` must stop the work and lead to a final response."""

    sender: Any
    on_cancel: Callable[[], None] | None = None
    on_end: Callable[[], None] | None = None  # after the final response
    failure: Callable[[Exception], Any] = error_response


class Outbox:
    def __init__(self) -> None:
        self._actions: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._watched: dict[Channel, None] = {}  # the next to be polled is first
        self._held: list[object] = []
        self._thread = threading.Thread(target=self._run, name="minedraft-outbox", daemon=True)
        self._thread.start()

    def watch(self, channel: Channel) -> None:
        self._actions.put(lambda: self._watched.setdefault(channel))

    def post(self, channel: Channel, build: Callable[[], Any], *, final: bool) -> None:
        """`build` makes the response, on the outbox's thread."""
        self._actions.put(lambda: self._send(channel, build, final))

    def hold(self, value: object) -> None:
        """Keeps `value` until the stub's housekeeping thread has done all that it was given so far."""
        self._actions.put(lambda: self._held.append(value))

    def fail(self, channel: Channel, error: Exception) -> None:
        self.post(channel, lambda: channel.failure(error), final=True)

    def stop(self) -> None:
        self._actions.put(None)
        self._thread.join()

    def _run(self) -> None:
        next_poll = 0.0
        while True:
            try:
                if self._watched and time.monotonic() >= next_poll:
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
        for channel in list(islice(self._watched, _MOST_POLLED)):
            del self._watched[channel]
            if channel.sender is None:
                continue
            cancelled = channel.sender.is_cancelled()
            self._held.clear()  # the housekeeping thread carried that question, and it works in order
            if not cancelled:
                self._watched[channel] = None
            elif channel.on_cancel:
                channel.on_cancel()

    def _send(self, channel: Channel, build: Callable[[], Any], final: bool) -> None:
        if (sender := channel.sender) is None:
            return
        try:
            response = build()
        except Exception as error:
            logger.exception("a response could not be built")
            response, final = channel.failure(error), True
            if channel.on_cancel:
                channel.on_cancel()
        if not final:
            sender.send(response, flags=0)
            return
        on_end = channel.on_end
        # An open sender keeps its model loaded, so it must not wait for the cycle collector.
        channel.sender = channel.on_cancel = channel.on_end = None
        self._watched.pop(channel, None)
        try:
            sender.send(response, flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        finally:
            if on_end:
                on_end()
