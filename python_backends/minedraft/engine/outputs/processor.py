"""Commits the verifier's tokens to the open requests, and ends them."""

import logging

from minedraft.engine.metrics import definitions as names
from minedraft.engine.metrics.recorder import MetricsRecorder
from minedraft.engine.outputs.request import Choice, Request
from minedraft.errors import DeadlineError, InvalidRequestError, WorkerError
from minedraft.protocol import Forwarded, VerifyOutput
from minedraft.scheduling.scheduler import Scheduler
from minedraft.scheduling.sequence import Sequence
from minedraft.scheduling.step import VerifyCall

logger = logging.getLogger(__name__)


class OutputProcessor:
    def __init__(self, scheduler: Scheduler, recorder: MetricsRecorder) -> None:
        self._scheduler, self._recorder = scheduler, recorder
        self._choices: dict[Sequence, Choice] = {}  # the unfinished ones
        # From `commit`, for `publish`:
        self._token_counts: list[tuple[float | None, int]] = []  # see `MetricsRecorder.record_tokens`
        self._first_tokens: list[Request] = []
        self._ended: list[Choice] = []
        self._to_notify: dict[Request, None] = {}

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
        request.fail(error)

    def abort_all(self, error: Exception) -> None:
        for request in self.requests():
            self.abort(request, error)

    def fail_all(self, error: Exception) -> None:
        """Ends every request without touching the scheduler, which may be in an invalid state."""
        for request in self._to_notify:
            if not request.error:
                request.on_output(request, None)
        self._to_notify = {}
        for request in self.requests():
            request.fail(error)

    def expire(self, now: float) -> None:
        """Aborts the requests whose deadline has passed."""
        for request in self.requests():
            if now >= request.deadline:
                seconds = now - request.arrival_time
                self.abort(request, DeadlineError(f"the request was not finished in {seconds:.1f} s"))

    def commit(self, call: VerifyCall, output: VerifyOutput, hidden_states: Forwarded | None, now: float) -> None:
        """Commits the output of the oldest pass in flight, and retires that pass. `publish` must follow."""
        for index, reason in output.grammar_errors.items():
            if choice := self._choices.get(call.sequences[index]):
                field = "structured_outputs" if choice.sequence.sampling.grammar else "bad_words"
                self.abort(choice.request, InvalidRequestError(f"{field} cannot go on: {reason}"))
        for index in output.non_finite:
            if choice := self._choices.get(call.sequences[index]):
                number = len(choice.sequence.tokens) - len(choice.request.prompt) + 1
                reason = f"the model's logits for token {number} are not finite, or every token is masked"
                logger.warning("a request failed: %s", reason)
                self.abort(choice.request, WorkerError(reason))
        self._add_prompt_logprobs(call, output)
        choices, counts, ended, logprobs = self._choices, self._token_counts, self._ended, output.logprobs
        for index, (sequence, tokens) in enumerate(zip(call.sequences, output.tokens, strict=True)):
            if sequence.finished:  # it stopped or was aborted while this pass was in flight
                continue
            choice = choices[sequence]
            request = choice.request
            if request.first_token_time is None:
                request.scheduled_time = request.scheduled_time or output.started
                if tokens:
                    request.first_token_time = now
                    self._first_tokens.append(request)
            if not tokens:
                continue
            try:
                with request.lock:
                    if call.num_drafts:
                        request.draft_tokens += call.batch.rows[index].num_drafts
                        request.accepted_tokens += len(tokens) - 1
                    counts.append((choice.last_token_time, choice.commit(tokens, logprobs.get(index))))
                    choice.last_token_time = now
                    if choice.finish_reason:
                        ended.append(choice)
                        request.done = all(each.finish_reason for each in request.choices)
                    if request.done or (request.stream and not (request.output_pending or request.scoring)):
                        request.output_pending = True
                        self._to_notify[request] = None
            except Exception as error:  # from the tokenizer, on this request's text
                logger.exception("a token could not be committed")
                self.abort(request, error)
        for index, forced in output.forced.items():
            sequence = call.sequences[index]
            sequence.forced, sequence.last_forced = forced, len(sequence.tokens) if forced else sequence.last_forced
        # Before `finish`, so that the last blocks of a finished sequence enter the prefix cache.
        self._scheduler.grammar_queue.update(output.compiling)
        self._scheduler.update_from_output(hidden_states, output.sibling_rows)
        for choice in ended:
            self._scheduler.finish(choice.sequence)

    def publish(self, now: float) -> None:
        """Records the metrics of the last `commit`, and notifies the receivers."""
        self._recorder.record_tokens(self._token_counts, self._first_tokens, now)
        for request in {choice.request: None for choice in self._ended if choice.request.done}:
            if not request.error:
                self._recorder.record_finished(request, now)
        for choice in self._ended:
            if choice.finish_reason and not choice.request.error:
                self._finish(choice, choice.finish_reason)
        for request in self._to_notify:
            if not request.error:
                request.on_output(request, None)
        self._token_counts, self._first_tokens, self._ended, self._to_notify = [], [], [], {}

    def _add_prompt_logprobs(self, call: VerifyCall, output: VerifyOutput) -> None:
        for index, packed in output.prompt_logprobs.items():
            if (choice := self._choices.get(call.sequences[index])) and choice.request.prompt_logprobs:
                try:
                    choice.request.prompt_logprobs.add(packed, call.batch.rows[index].num_scored)
                except WorkerError as error:
                    logger.warning("a request failed: %s", error)
                    self.abort(choice.request, error)

    def _finish(self, choice: Choice, reason: str) -> None:
        self._scheduler.finish(choice.sequence)
        del self._choices[choice.sequence]
        self._recorder.metrics.add(names.FINISHED, 1, reason)
