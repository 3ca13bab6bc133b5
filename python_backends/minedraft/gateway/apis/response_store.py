"""Keeps recent responses in memory, for `previous_response_id` and for reading them back."""

import threading
from collections import OrderedDict
from dataclasses import dataclass

from minedraft.gateway.errors import ApiError

_OVERHEAD_BYTES = 512  # of the Python objects, for each response


@dataclass(frozen=True)
class StoredResponse:
    """The parts are JSON, which is compact and has a known size."""

    response: bytes
    messages: bytes  # the conversation that it answered, without `instructions`
    output_items: list[bytes]  # without their logprobs

    @property
    def num_bytes(self) -> int:
        return _OVERHEAD_BYTES + len(self.response) + len(self.messages) + sum(map(len, self.output_items))


class ResponseStore:
    """Holds at most `max_bytes`, and drops the least recently used responses first. Any thread may call it."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self._num_bytes = max_bytes, 0
        self._responses: OrderedDict[str, StoredResponse] = OrderedDict()
        self._lock = threading.RLock()

    def put(self, id_: str, stored: StoredResponse) -> None:
        """Stores a response under a new id, unless it alone is larger than the store."""
        if stored.num_bytes > self._max_bytes:
            return
        with self._lock:
            self._responses[id_] = stored
            self._num_bytes += stored.num_bytes
            while self._num_bytes > self._max_bytes:
                self.delete(next(iter(self._responses)))

    def get(self, id_: str, param: str | None = None) -> StoredResponse:
        """Raises a 404 if there is no such response. `param` is the field that named it."""
        with self._lock:
            if id_ not in self._responses:
                message = (
                    f"the response '{id_[:100]}' is not stored: this gateway keeps the most recently used "
                    f"{self._max_bytes >> 20} MiB of responses, until it stops"
                )
                code = "previous_response_not_found" if param == "previous_response_id" else None
                raise ApiError(404, message, param=param, code=code)
            self._responses.move_to_end(id_)
            return self._responses[id_]

    def delete(self, id_: str) -> None:
        with self._lock:
            self._num_bytes -= self.get(id_).num_bytes
            del self._responses[id_]


def item_id(prefix: str, response_id: str, index: int) -> str:
    """The id of an output item. It names the response, so that the store needs no index of items."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


def find_item(store: ResponseStore, id_: str, param: str) -> bytes:
    """Returns the output item that `item_id` gave this id, or raises a 404."""
    match id_.split("_", 2):
        case [_, response, index] if index.isdecimal() and len(index) < 10:
            if items := store.get(f"resp_{response}", param).output_items[int(index) : int(index) + 1]:
                return items[0]
    raise ApiError(404, f"the item '{id_[:100]}' is not in the output of a stored response", param=param)
