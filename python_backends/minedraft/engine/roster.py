"""The open requests: their tokens are committed here, and here they end."""

import logging

from minedraft.engine import metrics as names
from minedraft.engine.recorder import Recorder, StepTiming
from minedraft.engine.request import Choice, Request
from minedraft.errors import DeadlineError, InvalidRequestError
from minedraft.protocol import Forwarded, Verdict
from minedraft.scheduling.scheduler import Scheduler
from minedraft.scheduling.sequence import Sequence
from minedraft.scheduling.step import Call

logger = logging.getLogger(__name__)


class Roster:
    def __init__(self, scheduler: Scheduler, recorder: Recorder) -> None:
        self._scheduler, self._recorder = scheduler, recorder
        self._choices: dict[Sequence, Choice] = {}

    def requests(self) -> list[Request]:
        return list({choice.request: None for choice in self._choices.values() if not choice.request.done})

    def request_of(self, sequence: Sequence) -> Request:
        return self._choices[sequence].request

    def add(self, request: Request) -> None:
        for choice in request.choices:
            self._choices[choice.sequence] = choice
            self._scheduler.add(choice.sequence)

    def abort(self, request: Request, error: Exception) -> None:
        if request.done:
            return
        for choice in request.choices:
            if choice.sequence in self._choices:
                self._finish(choice, "abort")
        request.send_error(error)

    def abort_all(self, error: Exception) -> None:
        for request in self.requests():
            self.abort(request, error)

    def expire(self, now: float) -> None:
        for request in self.requests():
            if now >= request.deadline:
                self.abort(
                    request, DeadlineError(f"the request was not finished in {now - request.arrival_time:.1f} s")
                )

    def commit(self, call: Call, verdict: Verdict, features: Forwarded | None, timing: StepTiming) -> None:
        choices = [self._choices[sequence] for sequence in call.sequences]
        advanced: dict[Request, None] = {}
        for index, (choice, row, tokens) in enumerate(zip(choices, call.batch.rows, verdict.tokens, strict=True)):
            request = choice.request
            request.scheduled_time = request.scheduled_time or timing.launched
            if index in verdict.dead_ends:
                self.abort(request, InvalidRequestError(f"structured_outputs cannot go on: {verdict.dead_ends[index]}"))
            if not tokens or request.done:
                continue
            advanced[request] = None
            request.draft_tokens += row.num_drafts
            request.accepted_tokens += len(tokens) - 1
            logprobs, before = verdict.logprobs.get(index), choice.output_length
            try:
                for depth, token in enumerate(tokens):
                    if choice.commit(token, logprobs[depth] if logprobs else None):
                        break
            except Exception as error:  # the tokenizer's, on this request's text
                logger.exception("a token could not be committed")
                self.abort(request, error)
            else:
                self._recorder.tokens(choice, choice.output_length - before, timing.verified)
        self._recorder.verdict(call, verdict)
        for choice in choices:
            if choice.finish_reason and not choice.request.done:
                self._finish(choice, choice.finish_reason)
        self._scheduler.verified(call, verdict.feature_counts, features)
        for request in advanced:
            if not request.done:
                request.send_progress()
                if request.done:
                    self._recorder.finished(request, timing.verified)

    def _finish(self, choice: Choice, reason: str) -> None:
        self._scheduler.finish(choice.sequence)
        del self._choices[choice.sequence]
        self._recorder.metrics.add(names.FINISHED, 1, reason)
