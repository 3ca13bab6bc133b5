"""Detects the loss of a worker, even an idle one, and has it reloaded."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from minedraft.engine.health import is_same_model
from minedraft.engine.loop import EngineLoop
from minedraft.engine.metrics import definitions as names
from minedraft.errors import WorkerError, WorkerLostError
from minedraft.protocol import WorkerInfo
from minedraft.serving import compat
from minedraft.serving.auth import was_unloaded
from minedraft.serving.supervision.remote import RemoteWorker, call_model

logger = logging.getLogger(__name__)

_MAX_RELOADS = 5  # failed reloads in a row, or reloads within the window
_RELOAD_WINDOW_SECONDS = 600.0
_TICK_SECONDS = 0.25
_PING_SECONDS = 2.0  # a worker that has not answered a call for this long is pinged


class WorkerSupervisor:
    """Supervises one worker from its own thread. It changes the engine only between steps, through the loop."""

    def __init__(self, worker: RemoteWorker, loop: EngineLoop, header: bytes, reloader: str) -> None:
        self._worker, self._loop, self._header, self._reloader = worker, loop, header, reloader
        self._name = worker.name
        self._initial_info = loop.engine.workers[worker.name].info
        self._reload_times: deque[float] = deque(maxlen=_MAX_RELOADS)
        self._failed_reloads = 0
        self._lost, self._stopping = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"minedraft-supervisor-{self._name}", daemon=True)
        self._thread.start()

    def notify(self) -> None:
        """Starts recovery. The engine calls it once it has dropped the lost worker's KV cache."""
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
            elif cause := self._detect_loss():
                self._between_steps(partial(engine.lose, self._name, cause))

    def _detect_loss(self) -> WorkerError | None:
        worker = self._worker
        if not worker.watchdog.alive:
            return WorkerLostError(f"the {self._name}'s process has ended")
        try:
            if time.monotonic() - worker.answered > _PING_SECONDS and worker.describe().epoch != worker.epoch:
                return WorkerLostError(f"the {self._name} was replaced")
        except WorkerError as error:
            return error
        return None

    def _recover(self) -> WorkerInfo | None:
        """Waits until the worker is usable again, and returns its description, or None if the orchestrator stops.

        After giving up on reloads it keeps checking, because an operator may load the worker.
        """
        engine, since, given_up = self._loop.engine, time.monotonic(), False
        logger.warning("recovering from: %s", engine.workers[self._name].loss)
        if engine.workers[self._name].request_at_fault:
            self._reload_times.clear()  # the worker is sound, and one request must not use up everyone's reloads
        while not self._stopping.is_set():
            try:
                info = self._worker.describe()
            except WorkerError as error:
                give_up_reason = None if given_up else self._attempt_recovery(str(error), time.monotonic() - since)
            else:
                if is_same_model(self._initial_info, info):
                    return info
                give_up_reason = "it is now another model; reload the orchestrator too"
            if give_up_reason and not given_up:
                given_up = True
                logger.error("the %s stays down: %s", self._name, give_up_reason)
                cause = WorkerLostError(f"the {self._name} is down: {give_up_reason}")
                self._between_steps(partial(engine.give_up, self._name, cause))
            if given_up:
                self._stopping.wait(_PING_SECONDS)
        return None

    def _attempt_recovery(self, failure: str, waited: float) -> str | None:
        """Makes one attempt at recovery. Returns the reason to give up, or None to try again."""
        if compat.is_server_exiting(failure):
            return "the server is shutting down"
        # If an operator unloaded the worker, wait for them to load it: two loads of one model can crash Triton.
        if compat.is_model_unloaded(failure) and (
            waited < _PING_SECONDS or was_unloaded(self._header, self._worker.epoch)
        ):
            self._stopping.wait(_TICK_SECONDS)
            return "it was unloaded" if waited > self._worker.timeout + _PING_SECONDS else None
        return self._reload(failure)

    def _reload(self, failure: str) -> str | None:
        if self._failed_reloads == _MAX_RELOADS:
            return f"{_MAX_RELOADS} reloads have failed ({failure})"
        if (
            len(self._reload_times) == _MAX_RELOADS
            and time.monotonic() - self._reload_times[0] < _RELOAD_WINDOW_SECONDS
        ):
            return f"it was reloaded {_MAX_RELOADS} times in {_RELOAD_WINDOW_SECONDS / 60:.0f} minutes"
        if self._stopping.wait(self._failed_reloads):  # backs off by a second for each failure
            return None
        self._reload_times.append(time.monotonic())
        self._failed_reloads += 1  # `_restore` resets it
        self._worker.watchdog.kill()  # Triton would wait forever to unload a frozen process
        try:
            call_model(self._reloader, self._header + self._worker.model.encode(), ["reply"])
        except WorkerError as error:
            # If the reloader is missing only on a later attempt, it has crashed and `serve` is replacing it.
            no_reloader = compat.is_model_unloaded(str(error)) and self._failed_reloads == 1
            if no_reloader or compat.is_model_control_disabled(str(error)):
                return "this server cannot reload it; that needs --model-control-mode explicit and the reloader model"
            logger.error("%s", error)
        return None

    def _restore(self, info: WorkerInfo) -> None:
        self._worker.epoch, self._failed_reloads = info.epoch, 0
        self._loop.engine.restore(self._name, info)
        self._loop.engine.recorder.metrics.add(names.RELOADS, 1, self._name)
        logger.info("the %s is back", self._name)

    def _between_steps(self, action: Callable[[], None]) -> None:
        """Runs `action` on the engine loop's thread, and waits for it."""
        done = threading.Event()
        self._loop.call(action)
        self._loop.call(done.set)
        while not done.wait(_TICK_SECONDS) and not self._stopping.is_set():
            pass
