"""One step at a time: schedule, call both workers at once, commit, report."""

import logging
import time
from concurrent.futures import Future, ThreadPoolExecutor

from minedraft.engine import metrics as names
from minedraft.engine.pairing import check_pair
from minedraft.engine.recorder import Recorder, StepTiming
from minedraft.engine.request import Choice, Request
from minedraft.errors import WorkerError
from minedraft.protocol import Drafter, Forwarded, Proposal, Verdict, Verifier
from minedraft.scheduling.planner import Planner
from minedraft.scheduling.scheduler import Scheduler
from minedraft.scheduling.sequence import Sequence
from minedraft.scheduling.step import Call, Mode, Plan
from minedraft.settings import EngineSettings

logger = logging.getLogger(__name__)

_DRAFTER_REST_SECONDS = 10.0  # after a failure; a call to a dead worker takes a second to fail

Drafted = tuple[Proposal, Forwarded] | Exception


class Engine:
    """For one thread. Workers may be in this process or behind BLS."""

    def __init__(self, settings: EngineSettings, verifier: Verifier, drafter: Drafter | None) -> None:
        self._verifier, self._drafter = verifier, drafter
        self.verifier_info = verifier.describe()
        self.drafter_info = drafter.describe() if drafter else None
        check_pair(settings.mode, self.verifier_info, self.drafter_info)
        self.scheduler = Scheduler(settings, self.verifier_info, self.drafter_info)
        self.planner = Planner(settings, self.scheduler, self.verifier_info, self.drafter_info)
        self.recorder = Recorder(keep_timeline=settings.bench_controls)
        self.recorder.state(self.scheduler)
        self._choices: dict[Sequence, Choice] = {}
        self._draft_thread = ThreadPoolExecutor(1, "minedraft-draft")
        self._drafter_rests_until = 0.0

    def add(self, request: Request) -> None:
        for choice in request.choices:
            self._choices[choice.sequence] = choice
            self.scheduler.add(choice.sequence)

    def abort(self, request: Request, error: Exception) -> None:
        if request.done:
            return
        for choice in request.choices:
            if choice.finish_reason is None:
                self._finish(choice, "abort")
        request.send_error(error)
        self.recorder.state(self.scheduler)

    def close(self, error: Exception) -> None:
        for request in {choice.request for choice in self._choices.values() if not choice.request.done}:
            request.send_error(error)
        self._draft_thread.shutdown(wait=False)

    def step(self) -> None:
        started = time.monotonic()
        self.scheduler.admit()
        plan = self.planner.plan() if started >= self._drafter_rests_until else Plan(Mode.PLAIN, drafter_off=True)
        step = self.scheduler.schedule(plan)
        self.recorder.state(self.scheduler)
        launched = time.monotonic()
        timing = StepTiming(step.mode.value, started, launched, launched, launched, running=len(self.scheduler.running))
        timing.verified_batch = self.scheduler.batches.skip_batch

        pending: Future[Drafted] | None = None
        verdict = proposal = None
        if step.draft and step.verify:
            pending = self._draft_thread.submit(self._draft, step.draft, timing)
        if step.verify:
            verdict = self._verify(step.verify, timing)
        if step.draft:
            proposal = self._take_drafts(step.draft, pending.result() if pending else self._draft(step.draft, timing))

        self.planner.observe(step, verdict, timing.verified - launched, proposal, timing.drafted - launched)
        timing.ended = time.monotonic()
        self.recorder.step(plan, step, timing)
        if self.scheduler.idle:
            self.recorder.state(self.scheduler)
            self.scheduler.audit()

    def _draft(self, call: Call, timing: StepTiming) -> Drafted:
        assert self._drafter is not None
        try:
            proposal, tensor = self._drafter.draft(call.batch, call.tensors)
        except WorkerError as error:
            return error
        finally:
            timing.drafted = time.monotonic()
        timing.drafter_seconds = proposal.seconds
        return proposal, tensor

    def _take_drafts(self, call: Call, result: Drafted) -> Proposal | None:
        if isinstance(result, Exception):
            logger.warning("going on without drafts for %.0f s: %s", _DRAFTER_REST_SECONDS, result)
            self.recorder.metrics.add(names.FAILURES, 1, "drafter")
            self._drafter_rests_until = time.monotonic() + _DRAFTER_REST_SECONDS
            self.scheduler.drafter_failed(call)
            return None
        self.scheduler.drafted(call, *result)
        self.recorder.proposal(call, result[0])
        return result[0]

    def _verify(self, call: Call, timing: StepTiming) -> Verdict | None:
        choices = [self._choices[sequence] for sequence in call.sequences]
        try:
            verdict, features = self._verifier.verify(call.batch, call.tensors)
        except WorkerError as error:
            logger.error("failing %d sequences: %s", len(choices), error)
            self.recorder.metrics.add(names.FAILURES, 1, "verifier")
            self.scheduler.verifier_failed(call)
            for choice in choices:
                self.abort(choice.request, error)
            return None
        finally:
            timing.verified = time.monotonic()
        timing.verifier_seconds = verdict.seconds
        self._commit(call, choices, verdict, features, timing)
        return verdict

    def _commit(
        self, call: Call, choices: list[Choice], verdict: Verdict, features: Forwarded | None, timing: StepTiming
    ) -> None:
        advanced: dict[Request, None] = {}
        for index, (choice, row, tokens) in enumerate(zip(choices, call.batch.rows, verdict.tokens, strict=True)):
            request = choice.request
            request.scheduled_time = request.scheduled_time or timing.launched
            if not tokens:
                continue
            advanced[request] = None
            request.draft_tokens += row.num_drafts
            request.accepted_tokens += len(tokens) - 1
            logprobs, before = verdict.logprobs.get(index), choice.output_length
            for depth, token in enumerate(tokens):
                if choice.commit(token, logprobs[depth] if logprobs else None):
                    break
            self.recorder.tokens(choice, choice.output_length - before, timing.verified)
        self.recorder.verdict(call, verdict)
        for choice in choices:
            if choice.finish_reason:
                self._finish(choice, choice.finish_reason)
        self.scheduler.verified(call, verdict.feature_counts, features)
        for request in advanced:
            request.send_progress()
            if request.done:
                self.recorder.finished(request, timing.verified)

    def _finish(self, choice: Choice, reason: str) -> None:
        self.scheduler.finish(choice.sequence)
        del self._choices[choice.sequence]
        self.recorder.metrics.add(names.FINISHED, 1, reason)
