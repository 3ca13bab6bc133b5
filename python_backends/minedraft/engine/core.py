"""The engine's step, and its recovery when a worker fails."""

import logging
import time
from collections.abc import Callable

from minedraft.engine.drafter_client import DrafterClient
from minedraft.engine.health import LossListener, WorkerHealth, call_timeout, check_worker_pair
from minedraft.engine.metrics import definitions as names
from minedraft.engine.metrics.recorder import MetricsRecorder, StepTiming
from minedraft.engine.outputs.processor import OutputProcessor
from minedraft.engine.outputs.request import Request
from minedraft.engine.pass_timer import PassTimer
from minedraft.errors import UnavailableError, WorkerError, WorkerLostError
from minedraft.protocol import Drafter, Verifier, VerifyCommand, VerifyOutput, WorkerInfo
from minedraft.scheduling.planner.costs import Work
from minedraft.scheduling.planner.planner import Planner
from minedraft.scheduling.scheduler import Scheduler
from minedraft.scheduling.sequence import Sequence
from minedraft.scheduling.step import NO_DRAFTER, DraftCall, Plan, VerifyCall
from minedraft.scheduling.suspects import MAX_FAILURES
from minedraft.settings import EngineSettings

logger = logging.getLogger(__name__)


class Engine:
    """Runs requests on a verifier and a drafter, which may be in this process or behind BLS. Not thread-safe."""

    def __init__(
        self,
        settings: EngineSettings,
        verifier: Verifier,
        drafter: Drafter | None,
        metrics: names.Metrics | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.verifier_info = verifier.describe()
        self.drafter_info = drafter.describe() if drafter else None
        check_worker_pair(settings.mode, self.verifier_info, self.drafter_info)
        self._verifier, self._clock = verifier, clock
        self._drafter = DrafterClient(drafter) if drafter else None
        infos = {"verifier": self.verifier_info, "drafter": self.drafter_info}
        self.workers = {name: WorkerHealth(info) for name, info in infos.items() if info}
        self.on_loss: LossListener = self.give_up
        self.scheduler = Scheduler(settings, self.verifier_info, self.drafter_info)
        self.planner = Planner(settings, self.scheduler, self.verifier_info, self.drafter_info)
        self.timer = PassTimer(self.planner)
        self.recorder = MetricsRecorder(metrics or names.Metrics(), keep_timeline=settings.bench_controls)
        self.recorder.record_state(self.scheduler)
        self.output_processor = OutputProcessor(self.scheduler, self.recorder)
        self.step_allowance = settings.worker_timeout  # the seconds that the current step may take

    @property
    def has_work(self) -> bool:
        return not self.scheduler.idle and self.workers["verifier"].loss is None

    @property
    def without_drafter(self) -> bool:
        """Whether there is a drafter that cannot be used now."""
        return self._drafter is not None and (self.workers["drafter"].loss is not None or not self._drafter.available)

    def add(self, request: Request) -> None:
        if self.workers["verifier"].failed:
            request.fail(UnavailableError(str(self.workers["verifier"].loss)))
            return
        self.output_processor.add(request)
        self._limit_to_context(request)

    def abort(self, request: Request, error: Exception) -> None:
        self.output_processor.abort(request, error)
        self.recorder.record_state(self.scheduler)

    def tick(self, now: float) -> None:
        """Enforces deadlines and refreshes the gauges. Call it several times a second, busy or not."""
        self.output_processor.expire(now)
        self.recorder.record_state(self.scheduler)

    def close(self, error: Exception) -> None:
        self.output_processor.fail_all(error)
        if self._drafter:
            self._drafter.close()

    def step(self) -> None:
        """Queues the verifier's next pass, commits the output of the pass before it, and drafts.

        The new pass runs during all of that and after it, unless the next drafts depend on its output.
        """
        scheduler = self.scheduler
        timing = StepTiming(started=self._clock())
        scheduler.admit()
        self.recorder.record_state_if_changed(scheduler)
        plan = NO_DRAFTER if self.without_drafter else self.planner.plan()
        timing.mode, timing.running = scheduler.mode_of(plan).value, len(scheduler.running)
        collected = self._verify(plan, timing)
        draft = self._start_draft(plan, timing)
        # The next pass does not depend on the rest, so it runs while the drafter works.
        if collected:
            self._report_output(*collected, timing)
        self.planner.review()
        if draft:
            self._finish_draft(*draft, timing)
        timing.ended = self._clock()
        self.recorder.record_step(plan, timing)
        if scheduler.idle:
            self.recorder.record_state(scheduler)
            if scheduler.cache.usage or (scheduler.drafter and scheduler.drafter.cache.usage):
                raise RuntimeError("a KV block is leaked")

    def lose(self, name: str, cause: Exception) -> None:
        """Records that a worker's state is gone. Without its verifier the engine waits for `restore`."""
        health = self.workers[name]
        if health.loss is None:
            health.loss = cause
            if name == "verifier" and (culprit := self._find_culprit(name, self.scheduler.discard_in_flight())):
                reason = f"the verifier was lost {MAX_FAILURES} times in its passes"
                self.abort(self.output_processor.request_of(culprit), UnavailableError(reason))
            self._reset(name, health.info)
            self.on_loss(name, cause)

    def restore(self, name: str, info: WorkerInfo) -> None:
        """Resumes with a reloaded worker, which is sent each request again."""
        self.workers[name] = WorkerHealth(info)
        self._reset(name, info)
        if name == "drafter" and self._drafter:
            self._drafter.cancel_backoff()
        for request in self.output_processor.requests():
            self._limit_to_context(request)

    def give_up(self, name: str, cause: Exception) -> None:
        """Records that a lost worker will not be reloaded."""
        self.workers[name].loss, self.workers[name].failed = cause, True
        if name == "verifier":
            self.output_processor.abort_all(UnavailableError(str(cause)))

    def probe_verifier(self) -> None:
        """Runs one token through the idle verifier, and raises if that fails. No metric counts it."""
        command = VerifyCommand(self.scheduler.probe_batch(), timeout=self.planner.settings.worker_timeout)
        try:
            self._verifier.verify(command, [])
        except WorkerError:
            self.scheduler.verifier_failed()
            raise

    def _verify(self, plan: Plan, timing: StepTiming) -> tuple[VerifyCall, VerifyOutput] | None:
        """Makes the step's one call to the verifier, and commits the tokens of the pass that it returns, if any."""
        scheduler, timer = self.scheduler, self.timer
        was_in_flight = bool(scheduler.in_flight)
        delay = timer.take_delay(self._clock())
        call = None if delay else scheduler.schedule_verify(plan)
        if not scheduler.in_flight:
            return None
        command = VerifyCommand(collect=was_in_flight, max_wait=delay or None)
        if call:
            command.submit, command.collect, timing.submitted = call.batch, was_in_flight or call.synchronous, True
            timer.submitted(Work.of_verifier(call.batch.rows))
        self.step_allowance = command.timeout = max(self.planner.settings.worker_timeout, timer.timeout())
        timing.verify_called = self._clock()
        try:
            output, hidden_states = self._verifier.verify(command, call.tensors if call else ())
        except WorkerError as error:
            self._on_verifier_error(error)
            return None
        finally:
            timing.verify_returned = self._clock()
        if call:
            timer.began(timing.verify_returned)
        if output is None:
            return None
        if not was_in_flight:
            self.planner.observe_round_trip(timing.verify_returned - timing.verify_called - output.seconds)
        oldest = scheduler.in_flight[0]
        self.output_processor.commit(oldest, output, hidden_states, timing.verify_returned)
        if output.next_discarded:
            scheduler.discard_in_flight()
            timer.discarded()
            timing.submitted = False
        return oldest, output

    def _report_output(self, call: VerifyCall, output: VerifyOutput, timing: StepTiming) -> None:
        """Tells the metrics, the receivers and the planner about a pass whose tokens are committed."""
        self.recorder.record_pass(call, output, timing)
        self.output_processor.publish(timing.verify_returned)
        self.timer.collected(output)
        self.planner.observe_output(call, output)

    def _start_draft(self, plan: Plan, timing: StepTiming) -> tuple[DraftCall, Work] | None:
        if self._drafter is None or (call := self.scheduler.schedule_draft(plan)) is None:
            return None
        rows, costs = call.command.rows, self.planner.drafter.profile
        work = Work.of(rows, [row.max_new_drafts for row in rows], costs.block)
        timeout = call_timeout(costs, costs.seconds(work))
        call.command.timeout = max(self.planner.settings.worker_timeout, timeout)
        self.step_allowance += timeout
        timing.draft_started = self._clock()
        self._drafter.start(call, timeout)
        return call, work

    def _finish_draft(self, call: DraftCall, work: Work, timing: StepTiming) -> None:
        assert self._drafter is not None
        timing.draft_awaited = self._clock()
        try:
            output, tensor = self._drafter.result()
        except WorkerError as error:
            logger.warning("going on without drafts: %s", error)
            self.recorder.metrics.add(names.FAILURES, 1, "drafter")
            self.scheduler.drafter_failed(call)
            self._find_culprit("drafter", call.sequences)  # which goes on without drafts
            if isinstance(error, WorkerLostError):
                self.lose("drafter", error)
            return
        finally:
            timing.draft_ended = self._clock()
        self.scheduler.update_from_draft(call, output, tensor)
        if call.command.early_stop.enabled and not self.planner.drafter.profile.block:
            work = Work.of(call.command.rows, list(map(len, output.confidences)))
        self.timer.drafted(work, timing.draft_started, timing.draft_ended)
        self.recorder.record_draft(call, output, timing)

    def _on_verifier_error(self, error: WorkerError) -> None:
        """Either pass in flight may be the cause, so both are undone."""
        logger.error("a forward pass failed: %s", error)
        self.recorder.metrics.add(names.FAILURES, 1, "verifier")
        if isinstance(error, WorkerLostError):
            self.lose("verifier", error)
            return
        self.timer.clear()
        # A sequence that has finished since may be the cause too, so it counts.
        sequences = list({each: None for call in self.scheduler.in_flight for each in call.sequences})
        self.scheduler.verifier_failed()
        if sequences and (culprit := self.scheduler.bisector.split(sequences)) and not culprit.finished:
            self.abort(self.output_processor.request_of(culprit), error)

    def _find_culprit(self, name: str, sequences: list[Sequence]) -> Sequence | None:
        """Records a worker's failed call. Returns a sequence of the request that causes this, once it is known."""
        requests = dict.fromkeys(self.output_processor.request_of(each) for each in sequences if not each.finished)
        culprit = self.scheduler.suspects[name].record_failure(
            [[choice.sequence for choice in request.choices if not choice.sequence.finished] for request in requests]
        )
        if culprit:
            logger.error("one request has made the %s fail %d times, and is kept from it", name, MAX_FAILURES)
            self.workers[name].request_at_fault = True
        return culprit

    def _reset(self, name: str, info: WorkerInfo) -> None:
        if name == "verifier":
            self.scheduler.reset_verifier(info)
            self.timer.clear()
        else:
            self.scheduler.reset_drafter(info)
        self.recorder.record_state(self.scheduler)

    def _limit_to_context(self, request: Request) -> None:
        """A reloaded verifier may have found memory only for a shorter context."""
        context = self.workers["verifier"].info.max_model_len
        for choice in request.choices:
            choice.sequence.max_length = min(choice.sequence.max_length, request.max_length(context))
            if not choice.finish_reason and len(choice.sequence.tokens) >= choice.sequence.max_length:
                self.abort(request, UnavailableError(f"the reloaded verifier has a context of only {context} tokens"))
