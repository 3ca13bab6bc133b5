"""Calls the drafter on a thread of its own, so that no stream has to wait for one that hangs."""

import time
from concurrent.futures import Future, ThreadPoolExecutor, wait

from minedraft.engine.recorder import StepTiming
from minedraft.errors import WorkerError
from minedraft.protocol import Drafter, Forwarded, Proposal
from minedraft.scheduling.step import Call

LEAST_WAIT_SECONDS = 3.0
_REST_SECONDS = 10.0  # after a call that failed


class DrafterCalls:
    def __init__(self, drafter: Drafter) -> None:
        self._drafter = drafter
        self._thread = ThreadPoolExecutor(1, "minedraft-draft")
        self._pending: Future[tuple[Proposal, Forwarded]] | None = None
        self._rests_until = 0.0

    @property
    def available(self) -> bool:
        """Not while an abandoned call may still write to the blocks that it named."""
        return (self._pending is None or self._pending.done()) and time.monotonic() >= self._rests_until

    def start(self, call: Call, timing: StepTiming) -> None:
        self._pending = self._thread.submit(self._draft, call, timing)

    def result(self, patience: float) -> tuple[Proposal, Forwarded]:
        pending = self._pending
        assert pending is not None
        if not wait([pending], max(LEAST_WAIT_SECONDS, patience)).done:
            raise WorkerError("the drafter is late")
        self._pending = None
        if pending.exception():
            self._rests_until = time.monotonic() + _REST_SECONDS
        return pending.result()

    def wake(self) -> None:
        self._rests_until = 0.0

    def close(self) -> None:
        self._thread.shutdown(wait=False)

    def _draft(self, call: Call, timing: StepTiming) -> tuple[Proposal, Forwarded]:
        try:
            proposal, tensor = self._drafter.draft(call.batch, call.tensors)
        finally:
            timing.drafted = time.monotonic()
        timing.drafter_seconds = proposal.seconds
        return proposal, tensor
