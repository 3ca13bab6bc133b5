"""One step at a time: schedule, call both workers at once, commit, report. It outlives either worker."""

import logging
import time

from minedraft.engine import metrics as names
from minedraft.engine.drafter_calls import DrafterCalls
from minedraft.engine.pairing import check_pair
from minedraft.engine.recorder import Recorder, StepTiming
from minedraft.engine.recovery import LossListener, Standing, patience
from minedraft.engine.request import Request
from minedraft.engine.roster import Roster
from minedraft.errors import UnavailableError, WorkerError, WorkerLostError
from minedraft.protocol import Batch, Drafter, Proposal, Row, Verdict, Verifier, WorkerInfo
from minedraft.scheduling.planner import Planner
from minedraft.scheduling.scheduler import Scheduler
from minedraft.scheduling.sequence import Progress
from minedraft.scheduling.step import Call, Mode, Plan, Step
from minedraft.settings import EngineSettings

logger = logging.getLogger(__name__)

_MOST_CRASHES = 3  # of the verifier in one request's passes, before that request is blamed


class Engine:
    """For one thread. Workers may be in this process or behind BLS."""

    def __init__(
        self,
        settings: EngineSettings,
        verifier: Verifier,
        drafter: Drafter | None,
        metrics: names.Metrics | None = None,
    ) -> None:
        self._verifier = verifier
        self._drafter = DrafterCalls(drafter) if drafter else None
        self.verifier_info = verifier.describe()
        self.drafter_info = drafter.describe() if drafter else None
        check_pair(settings.mode, self.verifier_info, self.drafter_info)
        infos = {"verifier": self.verifier_info, "drafter": self.drafter_info}
        self.workers = {name: Standing(info) for name, info in infos.items() if info}
        self.on_loss: LossListener = self.give_up
        self.scheduler = Scheduler(settings, self.verifier_info, self.drafter_info)
        self.planner = Planner(settings, self.scheduler, self.verifier_info, self.drafter_info)
        self.recorder = Recorder(metrics or names.Metrics(), keep_timeline=settings.bench_controls)
        self.recorder.state(self.scheduler)
        self.step_allowance = settings.worker_timeout  # seconds
        self.roster = Roster(self.scheduler, self.recorder)

    @property
    def has_work(self) -> bool:
        return not self.scheduler.idle and self.workers["verifier"].loss is None

    @property
    def without_drafter(self) -> bool:
        """It has one, and cannot use it now."""
        return self._drafter is not None and (self.workers["drafter"].loss is not None or not self._drafter.available)

    def add(self, request: Request) -> None:
        if self.workers["verifier"].hopeless:
            request.send_error(UnavailableError(str(self.workers["verifier"].loss)))
            return
        self.roster.add(request)
        self._fit(request)

    def abort(self, request: Request, error: Exception) -> None:
        self.roster.abort(request, error)
        self.recorder.state(self.scheduler)

    def tick(self, now: float) -> None:
        """Several times a second, busy or not."""
        self.roster.expire(now)
        self.recorder.state(self.scheduler)

    def close(self, error: Exception) -> None:
        for request in self.roster.requests():
            request.send_error(error)
        if self._drafter:
            self._drafter.close()

    def lose(self, name: str, cause: Exception) -> None:
        """Between steps. Without its verifier the engine waits, with every sequence ready to be recomputed."""
        standing = self.workers[name]
        if standing.loss is None:
            standing.loss = cause
            self._reset(name, standing.info)
            self.on_loss(name, cause)

    def restore(self, name: str, info: WorkerInfo) -> None:
        self.workers[name] = Standing(info)
        self._reset(name, info)
        if name == "drafter" and self._drafter:
            self._drafter.wake()
        for request in self.roster.requests():
            self._fit(request)

    def give_up(self, name: str, cause: Exception) -> None:
        self.workers[name].loss, self.workers[name].hopeless = cause, True
        if name == "verifier":
            self.roster.abort_all(UnavailableError(str(cause)))

    def try_verifier(self) -> None:
        """While idle: one token through the verifier, which no metric counts. Raises if that fails."""
        pool, progress = self.scheduler.pool, Progress()
        pool.grow(progress, 1)
        batch = Batch([Row(0, [0], progress.blocks.copy(), 1)], timeout=self.planner.settings.worker_timeout)
        try:
            self._verifier.verify(batch, [])
        finally:
            pool.release(progress)

    def step(self) -> None:
        started = time.monotonic()
        self.scheduler.admit()
        plan = Plan(Mode.PLAIN, drafter_off=True) if self.without_drafter else self.planner.plan()
        step = self.scheduler.schedule(plan)
        self.recorder.state(self.scheduler)
        draft_patience = self._set_timeouts(step)
        launched = time.monotonic()
        timing = StepTiming(step.mode.value, started, launched, launched, launched, running=len(self.scheduler.running))
        timing.verified_batch = self.scheduler.batches.skip_batch

        losses: dict[str, Exception] = {}
        verdict = proposal = None
        if step.draft and self._drafter:
            self._drafter.start(step.draft, timing)
        if step.verify:
            verdict = self._verify(step.verify, timing, losses)
        if step.draft:
            # Drafts made ahead stand on a verdict.
            unfounded = step.mode is Mode.AHEAD and step.verify is not None and verdict is None
            proposal = self._take_drafts(step.draft, draft_patience, unfounded, losses)
        for name, cause in losses.items():
            self.lose(name, cause)

        self.planner.observe(step, verdict, timing.verified - launched, proposal, timing.drafted - launched)
        timing.ended = time.monotonic()
        self.recorder.step(plan, step, timing)
        if self.scheduler.idle:
            self.recorder.state(self.scheduler)
            self.scheduler.audit()

    def _reset(self, name: str, info: WorkerInfo) -> None:
        (self.scheduler.reset_verifier if name == "verifier" else self.scheduler.reset_drafter)(info)
        self.recorder.state(self.scheduler)

    def _fit(self, request: Request) -> None:
        """A reloaded verifier may have found room only for a shorter context."""
        context = self.workers["verifier"].info.max_model_len
        for choice in request.choices:
            choice.sequence.max_length = min(choice.sequence.max_length, context)
            if not choice.finish_reason and len(choice.sequence.tokens) >= context:
                self.abort(request, UnavailableError(f"the reloaded verifier has a context of only {context} tokens"))

    def _set_timeouts(self, step: Step) -> float:
        """Returns how long the drafter is worth waiting for."""
        least = self.planner.settings.worker_timeout
        verifying = patience(self.planner.verifier.profile, step.verify.batch, False) if step.verify else 0.0
        drafting = patience(self.planner.drafter.profile, step.draft.batch, True) if step.draft else 0.0
        for call, seconds in ((step.verify, verifying), (step.draft, drafting)):
            if call:
                call.batch.timeout = max(least, seconds)
        self.step_allowance = max(least, verifying) + drafting
        return drafting

    def _take_drafts(
        self, call: Call, seconds: float, unfounded: bool, losses: dict[str, Exception]
    ) -> Proposal | None:
        assert self._drafter is not None
        try:
            proposal, tensor = self._drafter.result(seconds)
        except WorkerError as error:
            logger.warning("going on without drafts: %s", error)
            self.recorder.metrics.add(names.FAILURES, 1, "drafter")
            if isinstance(error, WorkerLostError):
                losses["drafter"] = error
        else:
            if not unfounded:
                self.scheduler.drafted(call, proposal, tensor)
                self.recorder.proposal(call, proposal)
                return proposal
        self.scheduler.drafter_failed(call)
        return None

    def _verify(self, call: Call, timing: StepTiming, losses: dict[str, Exception]) -> Verdict | None:
        try:
            verdict, features = self._verifier.verify(call.batch, call.tensors)
        except WorkerError as error:
            timing.verified = time.monotonic()
            logger.error("a pass over %d sequences failed: %s", len(call.sequences), error)
            self.recorder.metrics.add(names.FAILURES, 1, "verifier")
            self.scheduler.verifier_failed(call)
            if isinstance(error, WorkerLostError):
                losses["verifier"] = error
                self._blame(call)
            elif culprit := self.scheduler.suspects.accuse(call.sequences):
                self.abort(self.roster.request_of(culprit), error)
            return None
        timing.verified = time.monotonic()
        timing.verifier_seconds = verdict.seconds
        self.roster.commit(call, verdict, features, timing)
        return verdict

    def _blame(self, call: Call) -> None:
        for request in set(map(self.roster.request_of, call.sequences)):
            request.crashes += 1
            if request.crashes >= _MOST_CRASHES:
                self.abort(request, UnavailableError(f"the verifier was lost {_MOST_CRASHES} times in its passes"))
