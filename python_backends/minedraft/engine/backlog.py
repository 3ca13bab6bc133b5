"""A stream's outputs that wait to be sent.

A response costs the host about half a millisecond, which can be more than a token costs. What gathers
while one waits leaves with it, so the sender is never more than one response behind on any stream.
"""

import threading
from dataclasses import replace

from minedraft.engine.request import Delta, Output, Request


class Backlog:
    """The engine's thread adds, and the sender's takes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._outputs: list[Output] = []

    def add(self, output: Output) -> bool:
        """True if nothing was waiting: the caller must then arrange one `take`."""
        with self._lock:
            self._outputs.append(output)
            return len(self._outputs) == 1

    def take(self, request: Request) -> Output:
        with self._lock:
            outputs, self._outputs = self._outputs, []
        if len(outputs) == 1:
            return outputs[0]
        for output in outputs:
            request.render(output)
        choices = zip(*(output.deltas for output in outputs), strict=True)
        return replace(outputs[-1], deltas=[_join(deltas) for deltas in choices])


def _join(deltas: tuple[Delta, ...]) -> Delta:
    return replace(
        deltas[-1],
        token_ids=[token for delta in deltas for token in delta.token_ids],
        logprobs=[entry for delta in deltas for entry in delta.logprobs],
        text="".join(delta.text or "" for delta in deltas),
    )
