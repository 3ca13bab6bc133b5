"""The thread that owns the engine."""

import logging
import queue
import threading
from collections.abc import Callable

from minedraft.engine.engine import Engine
from minedraft.engine.request import Request
from minedraft.errors import WorkerError

logger = logging.getLogger(__name__)


class EngineLoop:
    """Other threads reach the engine only through actions, which run between steps."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.failure: Exception | None = None
        self._actions: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="minedraft-loop", daemon=True)
        self._thread.start()

    def submit(self, request: Request) -> None:
        self.call(lambda: request.send_error(self.failure) if self.failure else self.engine.add(request))

    def abort(self, request: Request, error: Exception) -> None:
        self.call(lambda: None if self.failure else self.engine.abort(request, error))

    def call(self, action: Callable[[], None]) -> None:
        self._actions.put(action)

    def stop(self) -> None:
        self._actions.put(None)
        self._thread.join()

    def _run(self) -> None:
        while True:
            try:
                if self.failure is None and not self.engine.scheduler.idle and self._actions.empty():
                    self.engine.step()
                elif (action := self._actions.get()) is None:
                    self.engine.close(WorkerError("the server is shutting down"))
                    return
                else:
                    action()
            except Exception as error:
                # The block tables can no longer be trusted, but no request may be left hanging.
                logger.exception("the engine has stopped")
                self.failure = WorkerError(f"the engine has stopped after an internal error: {error!r}")
                self.engine.close(self.failure)
