"""Bounds the number of open requests and of queued prompt tokens.

The check runs on the thread that receives a request, because the engine's loop may be in a long forward pass.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from minedraft.engine.outputs.request import Request
from minedraft.errors import OverloadedError, UnavailableError
from minedraft.settings import EngineSettings


@dataclass(eq=False)
class AdmissionSlot:
    """One open request, counted from its arrival until its last response is sent."""

    request: Request | None = None
    tokens: int = 0
    abort: Callable[[Exception], None] | None = None  # set once the engine has the request


class Admission:
    """Admits or rejects requests. Any thread may call it.

    When the queue is full, a request takes the place of waiting requests of a worse priority, which then fail.
    """

    def __init__(self, settings: EngineSettings) -> None:
        self._max_requests = settings.max_num_seqs + settings.max_queued_requests
        self._max_queued_tokens = settings.max_queued_tokens
        self._by_priority = settings.scheduling_policy == "priority"
        self._lock = threading.Lock()
        self._slots: set[AdmissionSlot] = set()
        self._queued: set[AdmissionSlot] = set()  # scheduled requests are removed lazily, in `queue`
        self._queued_tokens = 0
        self._when_empty: list[Callable[[], None]] = []
        self.refusal: UnavailableError | None = None  # if set, every new request gets this error

    def admit(self, priority: int = 0) -> AdmissionSlot:
        """Takes a slot for a new request. Raises if too many are open, or if `refusal` is set."""
        with self._lock:
            if self.refusal:
                raise UnavailableError(str(self.refusal))
            if len(self._slots) >= self._max_requests:
                if not (worse := self._waiting_behind(priority)):
                    raise OverloadedError(f"the queue is full: {len(self._slots)} requests are open; try again later")
                self._displace(worse[0])
            self._slots.add(slot := AdmissionSlot())
            return slot

    def queue(self, slot: AdmissionSlot, tokens: int, priority: int = 0) -> None:
        """Counts a tokenized prompt as queued, or raises if that would exceed `max_queued_tokens`.

        An empty queue takes a prompt of any size, since a prompt above the limit could otherwise never run.
        """
        with self._lock:
            if self._queued_tokens + tokens > self._max_queued_tokens:
                for started in [each for each in self._queued if each.request and each.request.scheduled_time]:
                    self._dequeue(started)
                worse, room = self._waiting_behind(priority), max(0, self._max_queued_tokens - tokens)
                if self._queued_tokens - sum(each.tokens for each in worse) > room:
                    raise OverloadedError(
                        f"the queue is full: {self._queued_tokens} tokens are waiting; try again later"
                    )
                for each in worse:
                    if self._queued_tokens > room:
                        self._displace(each)
            slot.tokens = tokens
            self._queued.add(slot)
            self._queued_tokens += tokens

    def release(self, slot: AdmissionSlot) -> None:
        """Releases the slot of a request that has ended."""
        with self._lock:
            self._slots.discard(slot)
            self._dequeue(slot)
            self._notify_if_empty()

    def close(self, when_empty: Callable[[], None]) -> None:
        """Rejects all later requests, and calls `when_empty` once no request is open."""
        with self._lock:
            self.refusal = UnavailableError("the server is shutting down")
            self._when_empty.append(when_empty)
            self._notify_if_empty()

    def _waiting_behind(self, priority: int) -> list[AdmissionSlot]:
        """Returns the requests of a worse priority that have not started, the last in line first."""
        places = {
            slot: (request.parameters.priority, request.arrival_time)
            for slot in (self._queued if self._by_priority else ())
            if slot.abort and (request := slot.request) and request.parameters.priority > priority
            if not (request.scheduled_time or request.done)
        }
        return sorted(places, key=places.__getitem__, reverse=True)

    def _displace(self, slot: AdmissionSlot) -> None:
        assert slot.abort is not None
        self._slots.discard(slot)
        self._dequeue(slot)
        slot.abort(OverloadedError("the queue is full, and a request with a better priority took this one's place"))

    def _dequeue(self, slot: AdmissionSlot) -> None:
        if slot in self._queued:
            self._queued.remove(slot)
            self._queued_tokens -= slot.tokens

    def _notify_if_empty(self) -> None:
        while self._when_empty and not self._slots:
            self._when_empty.pop()()
