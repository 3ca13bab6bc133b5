"""The bound on the queue. It is asked on arrival, since the loop may be in the middle of a long pass."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from minedraft.engine.request import Request
from minedraft.errors import OverloadedError, UnavailableError
from minedraft.settings import EngineSettings


@dataclass(eq=False)
class Place:
    """Held from a request's arrival until its last response is sent."""

    request: Request | None = None
    tokens: int = 0


class Admission:
    def __init__(self, settings: EngineSettings) -> None:
        self._most_requests = settings.max_num_seqs + settings.max_queued_requests
        self._most_tokens = settings.max_queued_tokens
        self._lock = threading.Lock()
        self._places: set[Place] = set()
        self._queued: set[Place] = set()  # perhaps still waiting for their first pass
        self._queued_tokens = 0
        self._when_empty: list[Callable[[], None]] = []
        self.refusal: UnavailableError | None = None

    def enter(self) -> Place:
        with self._lock:
            if self.refusal:
                raise UnavailableError(str(self.refusal))
            if len(self._places) >= self._most_requests:
                raise OverloadedError(f"the queue is full: {len(self._places)} requests are open; try again later")
            self._places.add(place := Place())
            return place

    def queue(self, place: Place, tokens: int) -> None:
        """Once the prompt's size is known. An empty queue takes any request, or that one could never run."""
        with self._lock:
            if self._queued_tokens + tokens > self._most_tokens:
                for begun in [each for each in self._queued if each.request and each.request.scheduled_time]:
                    self._unqueue(begun)
                if self._queued and self._queued_tokens + tokens > self._most_tokens:
                    raise OverloadedError(
                        f"the queue is full: {self._queued_tokens} tokens are waiting; try again later"
                    )
            place.tokens = tokens
            self._queued.add(place)
            self._queued_tokens += tokens

    def leave(self, place: Place) -> None:
        with self._lock:
            self._places.discard(place)
            self._unqueue(place)
            self._tell_if_empty()

    def close(self, when_empty: Callable[[], None]) -> None:
        with self._lock:
            self.refusal = UnavailableError("the server is shutting down")
            self._when_empty.append(when_empty)
            self._tell_if_empty()

    def _unqueue(self, place: Place) -> None:
        if place in self._queued:
            self._queued.remove(place)
            self._queued_tokens -= place.tokens

    def _tell_if_empty(self) -> None:
        while self._when_empty and not self._places:
            self._when_empty.pop()()
