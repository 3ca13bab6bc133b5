"""The engine on its remote workers, with their keepers; and whether it can serve."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path

from minedraft.checkpoints.vocabulary import check_same_vocabulary, load_tokenizer
from minedraft.engine.engine import Engine
from minedraft.engine.intake import Intake
from minedraft.engine.loop import EngineLoop
from minedraft.engine.metrics import Metrics
from minedraft.errors import UnavailableError, WorkerError
from minedraft.serving.keeper import Keeper
from minedraft.serving.remote import RemoteWorker
from minedraft.settings import EngineSettings

_TRUST_SECONDS = 1.0  # probes need no key, so a flood of them must not keep the verifier busy


class Deployed:
    """Triton refuses BLS until every model has loaded, so this cannot be made in `initialize`."""

    def __init__(self, settings: EngineSettings, metrics: Metrics, header: bytes) -> None:
        roles = ("verifier", "drafter") if settings.use_drafter else ("verifier",)
        self._workers = workers = {name: RemoteWorker(name, header, settings.worker_timeout) for name in roles}
        with contextlib.ExitStack() as unless_it_starts:
            for worker in workers.values():
                unless_it_starts.callback(worker.watchdog.stop)
            self.engine = engine = Engine(settings, workers["verifier"], workers.get("drafter"), metrics)
            target, draft = engine.verifier_info, engine.drafter_info
            self.intake = Intake(target, settings.enable_prefix_caching)
            if draft and draft.method == "draft_model":
                theirs = load_tokenizer(draft.name, Path(draft.folder))
                check_same_vocabulary(target.name, self.intake.tokenizer, draft.name, theirs)
            unless_it_starts.pop_all()
        self.loop = EngineLoop(engine)
        self._trusted_until = 0.0
        self._keepers: dict[str, Keeper] = {}
        engine.on_loss = lambda name, _: self._keepers[name].notify()
        self._keepers.update({name: Keeper(worker, self.loop, header) for name, worker in workers.items()})

    @property
    def broken(self) -> Exception | None:
        """Why it cannot serve, if waiting will not help."""
        verifier = self.engine.workers["verifier"]
        if self.loop.stuck:
            return UnavailableError("the engine's loop is stuck")
        return self.loop.failure or (verifier.loss if verifier.hopeless else None)

    @property
    def trouble(self) -> Exception | None:
        """Why it cannot serve now. A busy engine is well, and so is one without its drafter."""
        if broken := self.broken:
            return broken
        if self.engine.workers["verifier"].loss or not self._workers["verifier"].watchdog.alive:
            return UnavailableError("the verifier is being reloaded")
        return None

    def check(self, answer: Callable[[Exception | None], None]) -> None:
        """An idle verifier computes a token. A busy one is under its watchdog, and no probe waits for its pass."""

        def between_steps() -> None:
            try:
                if not self.trouble and self.engine.scheduler.idle and time.monotonic() > self._trusted_until:
                    self.engine.try_verifier()
                    self._trusted_until = time.monotonic() + _TRUST_SECONDS
            except WorkerError as error:
                answer(error)
            else:
                answer(self.trouble)

        if (trouble := self.trouble) or not self.engine.scheduler.idle:
            answer(trouble)
        else:
            self.loop.call(between_steps)

    def stop(self) -> None:
        self.loop.stop()
        for keeper in self._keepers.values():
            keeper.stop()
