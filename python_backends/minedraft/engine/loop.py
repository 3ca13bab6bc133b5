"""The thread that runs the engine."""

import logging
import queue
import threading
import time
from collections.abc import Callable

from minedraft.engine.core import Engine
from minedraft.engine.outputs.request import Request
from minedraft.errors import UnavailableError

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.1
_MAX_ACTIONS = 256  # between two steps, so that a flood of arrivals cannot stop the running streams
_STUCK_SECONDS = 30.0


class EngineLoop:
    """Steps the engine while it has work. Other threads reach it only through actions, which run between steps."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.failure: Exception | None = None
        self._ticked = time.monotonic()
        self._actions: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="minedraft-loop", daemon=True)
        self._thread.start()

    @property
    def stuck(self) -> bool:
        """Whether the current step has taken far longer than it was allowed."""
        return time.monotonic() - self._ticked > self.engine.step_allowance + _STUCK_SECONDS

    def submit(self, request: Request) -> None:
        self.call(lambda: request.fail(self.failure) if self.failure else self.engine.add(request))

    def abort(self, request: Request, error: Exception) -> None:
        self.call(lambda: None if self.failure else self.engine.abort(request, error))

    def call(self, action: Callable[[], object]) -> None:
        self._actions.put(action)

    def stop(self) -> None:
        self._actions.put(None)
        self._thread.join()

    def _run(self) -> None:
        while True:
            try:
                if not self._run_actions():
                    self.engine.close(UnavailableError("the server is shutting down"))
                    return
                if (now := time.monotonic()) - self._ticked >= _TICK_SECONDS:
                    self._ticked = now
                    if self.failure is None:
                        self.engine.tick(now)
                if self._has_work():
                    self.engine.step()
            except Exception as error:
                # The block tables can no longer be trusted, but no request may be left hanging.
                logger.exception("the engine has stopped")
                self.failure = UnavailableError(f"the engine has stopped after an internal error: {error!r}")
                self.engine.close(self.failure)

    def _has_work(self) -> bool:
        return self.failure is None and self.engine.has_work

    def _run_actions(self) -> bool:
        """Runs the queued actions. While idle, waits a moment for one. Returns False once it is told to stop."""
        for count in range(_MAX_ACTIONS):
            if self._actions.empty() and (count or self._has_work()):
                break
            try:
                action = self._actions.get(timeout=_TICK_SECONDS)
            except queue.Empty:
                break
            if action is None:
                return False
            action()
        return True
