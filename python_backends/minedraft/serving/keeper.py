"""Keeps one worker alive: notices its loss even while idle, has it reloaded, and tells the engine."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from minedraft.engine import metrics as names
from minedraft.engine.loop import EngineLoop
from minedraft.engine.recovery import same_model
from minedraft.errors import WorkerError, WorkerLostError
from minedraft.protocol import WorkerInfo
from minedraft.serving.credentials import took_leave
from minedraft.serving.remote import RemoteWorker, call_model

logger = logging.getLogger(__name__)

_MOST_RELOADS = 5  # tries in a row, or within the window
_WINDOW_SECONDS = 600.0
_TICK_SECONDS = 0.25
_CHECK_SECONDS = 2.0  # of silence, before a worker is asked whether it is there
# Triton's words.
_EXITING, _ABSENT, _NO_CONTROL = "Server not ready", "is not ready", "not allowed"


class Keeper:
    def __init__(self, worker: RemoteWorker, loop: EngineLoop, header: bytes) -> None:
        self._worker, self._loop, self._header = worker, loop, header
        self._name = worker.name
        self._first = loop.engine.workers[worker.name].info
        self._tries: deque[float] = deque(maxlen=_MOST_RELOADS)
        self._failed_tries = 0
        self._lost, self._stopping = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"minedraft-keep-{self._name}", daemon=True)
        self._thread.start()

    def notify(self) -> None:
        """The engine has let go of the worker's KV."""
        self._lost.set()

    def stop(self) -> None:
        self._stopping.set()
        self._worker.watchdog.stop()
        self._thread.join(2 * _TICK_SECONDS)

    def _run(self) -> None:
        engine = self._loop.engine
        while not self._stopping.wait(_TICK_SECONDS):
            if self._lost.is_set():
                self._lost.clear()
                if info := self._recover():
                    self._between_steps(partial(self._restore, info))
            elif cause := self._trouble():
                self._between_steps(partial(engine.lose, self._name, cause))

    def _trouble(self) -> WorkerError | None:
        worker = self._worker
        if not worker.watchdog.alive:
            return WorkerLostError(f"the {self._name}'s process has ended")
        try:
            if time.monotonic() - worker.answered > _CHECK_SECONDS and worker.describe().epoch != worker.epoch:
                return WorkerLostError(f"the {self._name} was replaced")
        except WorkerError as error:
            return error
        return None

    def _recover(self) -> WorkerInfo | None:
        """Returns once there is a worker to use, by our reload or an operator's; None if the model is stopping."""
        engine, since, given_up = self._loop.engine, time.monotonic(), False
        logger.warning("recovering from: %s", engine.workers[self._name].loss)
        while not self._stopping.is_set():
            try:
                info = self._worker.describe()
            except WorkerError as error:
                refusal = None if given_up else self._remedy(str(error), time.monotonic() - since)
            else:
                if same_model(self._first, info):
                    return info
                refusal = "it is now another model; reload the orchestrator too"
            if refusal and not given_up:
                given_up = True
                logger.error("the %s stays down: %s", self._name, refusal)
                cause = WorkerLostError(f"the {self._name} is down: {refusal}")
                self._between_steps(partial(engine.give_up, self._name, cause))
            if given_up:
                self._stopping.wait(_CHECK_SECONDS)
        return None

    def _remedy(self, failure: str, waited: float) -> str | None:
        """One try. Returns the reason if there will be no other."""
        if _EXITING in failure:
            return "the server is shutting down"
        # An operator's unload is left to the operator: Triton can crash if two parties reload one model.
        if _ABSENT in failure and (waited < _CHECK_SECONDS or took_leave(self._header, self._worker.epoch)):
            self._stopping.wait(_TICK_SECONDS)
            return "it was unloaded" if waited > self._worker.timeout + _CHECK_SECONDS else None
        return self._reload(failure)

    def _reload(self, failure: str) -> str | None:
        if self._failed_tries == _MOST_RELOADS:
            return f"{_MOST_RELOADS} reloads have failed ({failure})"
        if len(self._tries) == _MOST_RELOADS and time.monotonic() - self._tries[0] < _WINDOW_SECONDS:
            return f"it was reloaded {_MOST_RELOADS} times in {_WINDOW_SECONDS / 60:.0f} minutes"
        if self._stopping.wait(self._failed_tries):
            return None
        self._tries.append(time.monotonic())
        self._failed_tries += 1  # until it is back
        self._worker.watchdog.kill()  # Triton would wait for a frozen process for ever
        try:
            call_model("reloader", self._header + self._name.encode(), ["reply"])
        except WorkerError as error:
            # A reloader that is absent only later is being replaced by `serve`.
            if (_ABSENT in str(error) and self._failed_tries == 1) or _NO_CONTROL in str(error):
                return "this server cannot reload it; that needs --model-control-mode explicit and the reloader model"
            logger.error("%s", error)
        return None

    def _restore(self, info: WorkerInfo) -> None:
        self._worker.epoch, self._failed_tries = info.epoch, 0
        self._loop.engine.restore(self._name, info)
        self._loop.engine.recorder.metrics.add(names.RELOADS, 1, self._name)
        logger.info("the %s is back", self._name)

    def _between_steps(self, action: Callable[[], None]) -> None:
        done = threading.Event()
        self._loop.call(action)
        self._loop.call(done.set)
        while not done.wait(_TICK_SECONDS) and not self._stopping.is_set():
            pass
