"""Runs the engine on its remote workers, and reports whether it can serve."""

import contextlib
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from minedraft.checkpoints.vocabulary import check_same_vocabulary
from minedraft.engine.core import Engine
from minedraft.engine.inputs.processor import InputProcessor
from minedraft.engine.loop import EngineLoop
from minedraft.engine.metrics.definitions import Metrics
from minedraft.errors import UnavailableError, WorkerError
from minedraft.serving.supervision.remote import RemoteWorker
from minedraft.serving.supervision.supervisor import WorkerSupervisor
from minedraft.settings import EngineSettings, triton_model

# How long a passed health check is reused. Probes need no API key, so a flood must not keep the verifier busy.
_HEALTH_CACHE_SECONDS = 1.0


class EngineClient:
    """Owns the engine, its loop, the input processor, and a supervisor for each worker.

    It cannot be created in `initialize`, because Triton refuses BLS calls until every model has loaded.
    """

    def __init__(self, settings: EngineSettings, metrics: Metrics, header: bytes) -> None:
        roles = ("verifier", "drafter") if settings.use_drafter else ("verifier",)
        model = partial(triton_model, settings.triton_model_name)
        self._workers = workers = {
            name: RemoteWorker(name, model(name), header, settings.worker_timeout) for name in roles
        }
        with contextlib.ExitStack() as on_failure:
            for worker in workers.values():
                on_failure.callback(worker.watchdog.stop)
            self.engine = engine = Engine(settings, workers["verifier"], workers.get("drafter"), metrics)
            target, draft = engine.verifier_info, engine.drafter_info
            self.input_processor = InputProcessor(target, settings.enable_prefix_caching, settings)
            if draft and draft.method == "draft_model":
                served = self.input_processor.tokenizer, self.input_processor.tokenizer_folder
                check_same_vocabulary(target.name, *served, draft.name, Path(draft.folder))
            on_failure.pop_all()
        self.loop = EngineLoop(engine)
        self._healthy_until = 0.0
        self._supervisors: dict[str, WorkerSupervisor] = {}
        engine.on_loss = lambda name, _: self._supervisors[name].notify()
        self._supervisors.update(
            {name: WorkerSupervisor(worker, self.loop, header, model("reloader")) for name, worker in workers.items()}
        )

    @property
    def fatal_error(self) -> Exception | None:
        """Why the engine can never serve again, or None."""
        verifier = self.engine.workers["verifier"]
        if self.loop.stuck:
            return UnavailableError("the engine's loop is stuck")
        return self.loop.failure or (verifier.loss if verifier.failed else None)

    @property
    def health_error(self) -> Exception | None:
        """Why the engine cannot serve now, or None. It can serve while it is busy, and without its drafter."""
        if error := self.fatal_error:
            return error
        if self.engine.workers["verifier"].loss or not self._workers["verifier"].watchdog.alive:
            return UnavailableError("the verifier is being reloaded")
        return None

    def check_health(self, on_result: Callable[[Exception | None], None]) -> None:
        """Calls `on_result` with an error, or with None if the engine is healthy.

        An idle verifier is made to compute a token. A busy one is already timed by its watchdog, so the check does
        not wait for its pass.
        """

        def between_steps() -> None:
            try:
                if not self.health_error and self.engine.scheduler.idle and time.monotonic() > self._healthy_until:
                    self.engine.probe_verifier()
                    self._healthy_until = time.monotonic() + _HEALTH_CACHE_SECONDS
            except WorkerError as error:
                on_result(error)
            else:
                on_result(self.health_error)

        if (error := self.health_error) or not self.engine.scheduler.idle:
            on_result(error)
        else:
            self.loop.call(between_steps)

    def stop(self) -> None:
        self.loop.stop()
        for supervisor in self._supervisors.values():
            supervisor.stop()
