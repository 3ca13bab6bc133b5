"""Sends responses and polls for cancellation, on one thread.

Calling `is_cancelled()` on one of Triton's response senders during or after its final response is a use-after-free in
the server, so one thread must do both.
"""

import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import islice
from operator import methodcaller
from typing import Any

import triton_python_backend_utils as pb_utils

from minedraft import machine
from minedraft.serving.errors import error_response

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_MAX_POLLED = 256  # streams per poll, in rotation, because each costs a round trip to the server
_BURST_SECONDS = 0.02  # of sending, before pacing begins


@dataclass(eq=False)
class ResponseStream:
    """Where one request's responses go."""

    sender: Any  # Triton's response sender; None once the final response is sent
    on_cancel: Callable[[], None] | None = None  # must stop the work and cause a final response
    on_end: Callable[[], None] | None = None  # runs after the final response
    build_error: Callable[[Exception], Any] = error_response
    paced: Callable[[], tuple[Any, bool]] | None = None  # builds the response that is waiting for its turn
    started: bool = False  # whether a response has been sent


class ResponseSender:
    """Owns the sending thread. Its methods queue work for that thread, and may be called from any other."""

    def __init__(self, is_cancelled: Callable[[Any], bool] = methodcaller("is_cancelled")) -> None:
        self._is_cancelled = is_cancelled
        self._actions: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._polled: dict[ResponseStream, None] = {}  # an ordered set, with the next stream to poll first
        # A response costs the server and its client several times what it costs this thread. With few cores, fast
        # streams would slow the engine, so this thread then sends for only a share of the time.
        cores = min(len(machine.allowed_cores()), machine.cpu_limit())
        self._max_share = min(1.0, max(1, cores - 1) / 10)
        self._paced: deque[ResponseStream] = deque()
        self._next_paced = 0.0
        self._builder = ThreadPoolExecutor(1, "minedraft-large-outputs")
        self._thread = threading.Thread(target=self._run, name="minedraft-sender", daemon=True)
        self._thread.start()

    def poll_for_cancellation(self, stream: ResponseStream) -> None:
        """Polls the stream until it ends, and calls its `on_cancel` if the client cancels."""
        self._actions.put(lambda: self._polled.setdefault(stream))

    def send(self, stream: ResponseStream, build: Callable[[], Any], *, final: bool) -> None:
        """Sends the response that `build` returns. `build` runs on the sending thread."""
        self._actions.put(partial(self._send_in_order, stream, lambda: (build(), final)))

    def send_output(self, stream: ResponseStream, build: Callable[[], tuple[Any, bool]], *, urgent: bool) -> None:
        """Sends a request's output. `build` returns the response, and whether it is the final one.

        Unless it is urgent or the stream's first, it may wait for its turn, and gather more tokens meanwhile.
        """
        self._actions.put(partial(self._pace if stream.started and not urgent else self._send_in_order, stream, build))

    def send_large_output(self, stream: ResponseStream, build: Callable[[], tuple[Any, bool]]) -> None:
        """Like `send_output`, but `build` runs on another thread, so that other streams do not wait for it.

        A stream must use only one of the two, since they do not keep each other's order.
        """
        self._builder.submit(build).add_done_callback(
            lambda built: self._actions.put(partial(self._send_in_order, stream, built.result))
        )

    def send_error(self, stream: ResponseStream, error: Exception) -> None:
        """Ends the stream with an error."""
        self.send(stream, lambda: stream.build_error(error), final=True)

    def stop(self) -> None:
        self._builder.shutdown()
        self._actions.put(None)
        self._thread.join()

    def _run(self) -> None:
        next_poll = 0.0
        while True:
            try:
                if self._polled and time.monotonic() >= next_poll:
                    next_poll = time.monotonic() + _POLL_SECONDS
                    self._poll()
                wait = max(0.0, self._next_paced - time.monotonic()) if self._paced else _POLL_SECONDS
                if not wait and self._actions.empty():
                    self._send_next_paced()
                    continue
                if (action := self._actions.get(timeout=wait if self._polled or self._paced else None)) is None:
                    for stream in self._paced:
                        self._flush(stream)
                    return
                action()
            except queue.Empty:
                continue
            except Exception:
                logger.exception("a response could not be sent")

    def _pace(self, stream: ResponseStream, build: Callable[[], tuple[Any, bool]]) -> None:
        stream.paced = build
        self._paced.append(stream)

    def _send_next_paced(self) -> None:
        started = time.monotonic()
        self._flush(self._paced.popleft())
        earliest = started - _BURST_SECONDS / self._max_share
        self._next_paced = max(self._next_paced, earliest) + (time.monotonic() - started) / self._max_share

    def _flush(self, stream: ResponseStream) -> None:
        build, stream.paced = stream.paced, None
        if build:
            self._send(stream, build)

    def _send_in_order(self, stream: ResponseStream, build: Callable[[], tuple[Any, bool]]) -> None:
        self._flush(stream)
        self._send(stream, build)

    def _poll(self) -> None:
        for stream in list(islice(self._polled, _MAX_POLLED)):
            del self._polled[stream]
            if stream.sender is None:
                continue
            if not self._is_cancelled(stream.sender):
                self._polled[stream] = None
            elif stream.on_cancel:
                stream.on_cancel()

    def _send(self, stream: ResponseStream, build: Callable[[], tuple[Any, bool]]) -> None:
        if (sender := stream.sender) is None:
            return
        try:
            response, final = build()
        except Exception as error:
            logger.exception("a response could not be built")
            response, final = stream.build_error(error), True
            if stream.on_cancel:
                stream.on_cancel()
        stream.started = True
        if not final:
            sender.send(response, flags=0)
            return
        on_end = stream.on_end
        # Break the reference cycles now: Triton cannot unload a model while one of its senders exists.
        stream.sender = stream.on_cancel = stream.on_end = None
        self._polled.pop(stream, None)
        try:
            sender.send(response, flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        finally:
            if on_end:
                on_end()
