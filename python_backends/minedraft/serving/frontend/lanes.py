"""The threads that prepare requests, so that a slow one delays neither arrivals nor requests that are quick."""

import enum
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from minedraft.errors import OverloadedError

MAX_WAITING_BYTES = 128 << 20

_MAX_INLINE_BYTES = 32 << 10
_MAX_QUICK_BYTES = 256 << 10


class Lane(enum.Enum):
    QUICK = "quick"  # for work of at most about a tenth of a second
    SLOW = "slow"


# A request's preparation, as a generator that yields the lane on which it must go on.
Steps = Iterator[Lane]


def is_small(num_bytes: int) -> bool:
    """Whether a request of this size is parsed and tokenized on the thread that receives it."""
    return num_bytes <= _MAX_INLINE_BYTES


def lane_for_size(num_bytes: int) -> Steps:
    if not is_small(num_bytes):
        yield Lane.QUICK if num_bytes <= _MAX_QUICK_BYTES else Lane.SLOW


class Lanes:
    """One thread for each lane, and a bound on the size of the requests that wait for it."""

    def __init__(self) -> None:
        self._threads = {lane: ThreadPoolExecutor(1, f"minedraft-{lane.value}-lane") for lane in Lane}
        self._waiting_bytes = dict.fromkeys(Lane, 0)
        self._lock = threading.Lock()

    def submit(self, lane: Lane, work: Callable[[], None], num_bytes: int) -> None:
        """Queues the work, or raises if too much is waiting. An empty lane takes a request of any size."""

        def run() -> None:
            with self._lock:
                self._waiting_bytes[lane] -= num_bytes
            work()

        with self._lock:
            if (waiting := self._waiting_bytes[lane]) and waiting + num_bytes > MAX_WAITING_BYTES:
                raise OverloadedError(f"the queue is full: {waiting} bytes are waiting to be read; try again later")
            self._waiting_bytes[lane] += num_bytes
        self._threads[lane].submit(run)

    def stop(self) -> None:
        for thread in self._threads.values():
            thread.shutdown()
