"""Takes a generation request from its tensors into the engine, and sends the engine's outputs back."""

import contextlib
import logging
import math
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import msgspec

from minedraft.engine.inputs.admission import Admission, AdmissionSlot
from minedraft.engine.inputs.parameters import SamplingParameters, parse_parameters
from minedraft.engine.inputs.processor import InputProcessor
from minedraft.engine.metrics import definitions as names
from minedraft.engine.outputs.request import Request
from minedraft.errors import (
    CancelledError,
    DeadlineError,
    InvalidRequestError,
    MineDraftError,
    OverloadedError,
    UnavailableError,
)
from minedraft.serving import compat
from minedraft.serving.errors import error_code, error_text
from minedraft.serving.frontend.inputs import RequestInputs
from minedraft.serving.frontend.lanes import Lane, Lanes, Steps, is_small, lane_for_size
from minedraft.serving.frontend.outputs import ResponseBuilder, text_response
from minedraft.serving.frontend.prompts import read_prompt
from minedraft.serving.frontend.queries import answer_query
from minedraft.serving.frontend.sender import ResponseSender, ResponseStream
from minedraft.serving.supervision.engine_client import EngineClient
from minedraft.settings import EngineSettings

logger = logging.getLogger(__name__)

_QUICK_GRAMMAR_SECONDS = 0.03  # of CPU time; a grammar that needs more starts again on the slow lane
# A response with more tokens and logprobs than this is not built on the thread that sends for all streams.
_MAX_STREAMED_ENTRIES = 256  # for each step
_MAX_UNSTREAMED_ENTRIES = 4096


@dataclass(eq=False)
class PendingRequest:
    """What the frontend knows of a request, from its arrival until its final response."""

    stream: ResponseStream
    id: str
    outputs: list[str]  # the names of the requested output tensors
    arrival_time: float = field(default_factory=time.monotonic)
    slot: AdmissionSlot | None = None
    ticket: str = ""  # only requests from `oneshot` have one
    cancelled: bool = False
    abort: Callable[[], None] | None = None  # set once the engine has the request

    def cancel(self) -> None:
        """Cancels the request, even if it has not reached the engine yet."""
        self.cancelled = True
        if abort := self.abort:
            abort()


class RequestHandler:
    """Admits, validates and tokenizes requests, submits them to the engine, and logs them when they end."""

    def __init__(self, settings: EngineSettings, sender: ResponseSender, metrics: names.Metrics) -> None:
        self._settings, self._sender, self._metrics = settings, sender, metrics
        self.admission = Admission(settings)
        self.tickets = compat.TicketRegistry()
        self._lanes = Lanes()

    def warm_up(self, engine_client: EngineClient) -> None:
        """Does the work that would otherwise pause all streams at the first request with a grammar."""
        with contextlib.suppress(Exception):  # a tokenizer that llguidance cannot read fails only those requests
            engine_client.input_processor.grammars.index_vocabulary()

    def receive(self, pending: PendingRequest, inputs: RequestInputs, engine_client: EngineClient) -> None:
        """Starts a request. If this raises, the caller must pass the error to `reject`."""
        # Large parameters are not parsed on this thread. So a full queue refuses such a request whatever its priority.
        early = inputs.sampling_parameters() if is_small(inputs.num_bytes - inputs.prompt_bytes) else {}
        pending.id = str(early.get("id") or pending.id)  # so that a rejection is logged under the request's name
        if error := engine_client.fatal_error:
            raise UnavailableError(str(error))
        pending.slot = self.admission.admit(_read_priority(early))
        if ticket := inputs.commands.get("ticket"):
            self._acknowledge(pending, str(ticket))
        pending.stream.on_cancel = pending.cancel
        self._advance(pending, inputs, self._generate(pending, inputs, engine_client))

    def answer(self, pending: PendingRequest, inputs: RequestInputs, engine_client: EngineClient, model: str) -> None:
        """Answers a command in `QUERIES`. `model` is the name that the model is served under."""

        def steps() -> Steps:
            text = yield from answer_query(inputs, engine_client.input_processor, model)
            self._sender.send(pending.stream, partial(text_response, text), final=True)

        pending.stream.on_cancel = pending.cancel
        self._advance(pending, inputs, steps())

    def reject(self, pending: PendingRequest, error: Exception) -> None:
        """Ends a request that did not reach the engine."""
        if not isinstance(error, MineDraftError):
            logger.error("a request could not be read", exc_info=error)
        pending.stream.on_end = partial(self._on_end, pending, None, error)
        self._sender.send_error(pending.stream, error)

    def stop(self) -> None:
        self._lanes.stop()

    def _acknowledge(self, pending: PendingRequest, ticket: str) -> None:
        """Sends `oneshot` an empty response: until the first one, a BLS call holds one of Triton's few BLS threads."""
        pending.ticket = ticket
        self.tickets.add(ticket, pending.cancel)
        pending.stream.build_error = lambda error: text_response(compat.error_as_text(ticket, error_text(error)))
        self._sender.send(pending.stream, partial(text_response, ""), final=False)

    def _advance(self, pending: PendingRequest, inputs: RequestInputs, steps: Steps) -> None:
        """Runs `steps` until it ends or moves to a lane. No work is done for a request that has ended meanwhile."""
        try:
            if pending.cancelled:
                raise CancelledError("the request was cancelled")
            if time.monotonic() > self._deadline(pending, inputs):
                raise DeadlineError("the request's time was up before it could be read")
            if lane := next(steps, None):
                self._watch_for_cancellation(pending)
                self._lanes.submit(lane, partial(self._advance, pending, inputs, steps), inputs.num_bytes)
        except Exception as error:
            self.reject(pending, error)

    def _generate(self, pending: PendingRequest, inputs: RequestInputs, engine_client: EngineClient) -> Steps:
        """Reads the request, and submits it to the engine."""
        assert pending.slot is not None
        yield from lane_for_size(inputs.num_bytes)
        processor = engine_client.input_processor
        parameters = _read_parameters(pending, inputs, processor)
        streaming = inputs.scalar("stream", False)
        exclude = inputs.scalar("exclude_input_in_output", streaming or "text_input" not in inputs.tensors)
        if streaming and not exclude:
            raise InvalidRequestError("exclude_input_in_output cannot be false when stream is true")
        prompt = yield from read_prompt(inputs, parameters, processor, must_fit=True)
        processor.check(prompt.source, prompt.tokens, parameters)
        # Before the prompt is copied n times.
        self.admission.queue(pending.slot, len(prompt.tokens) * parameters.n, parameters.priority)
        if (constraint := parameters.structured_outputs) and not processor.grammars.try_compile(constraint, 0):
            yield Lane.QUICK
            if not processor.grammars.try_compile(constraint, _QUICK_GRAMMAR_SECONDS):
                yield Lane.SLOW

        echo = "" if exclude else prompt.text or processor.decode(prompt.source, prompt.tokens)
        build = ResponseBuilder(inputs, pending.outputs, processor.model.vocabulary, echo)
        on_output = partial(self._on_output, pending.stream, build)
        request = processor.request(prompt.source, prompt.tokens, parameters, streaming, on_output)
        request.arrival_time, request.deadline = pending.arrival_time, self._deadline(pending, inputs)
        pending.slot.request = request
        pending.stream.on_end = partial(self._on_end, pending, request, None)
        engine_client.loop.submit(request)
        pending.slot.abort = partial(engine_client.loop.abort, request)
        pending.abort = partial(engine_client.loop.abort, request, CancelledError("the request was cancelled"))
        if pending.cancelled:
            pending.abort()
        else:
            self._watch_for_cancellation(pending)

    def _deadline(self, pending: PendingRequest, inputs: RequestInputs) -> float:
        return pending.arrival_time + min(inputs.timeout_us / 1e6 or math.inf, self._settings.request_timeout)

    def _watch_for_cancellation(self, pending: PendingRequest) -> None:
        if self.tickets.needs_polling(pending.ticket):
            self._sender.poll_for_cancellation(pending.stream)

    def _on_output(
        self, stream: ResponseStream, build: ResponseBuilder, request: Request, error: Exception | None
    ) -> None:
        if error:
            self._sender.send_error(stream, error)
        elif _has_large_output(request, build.describes_prompt(request)):
            self._sender.send_large_output(stream, partial(build, request))
        else:
            self._sender.send_output(stream, partial(build, request), urgent=request.done)

    def _on_end(self, pending: PendingRequest, request: Request | None, error: Exception | None) -> None:
        if pending.slot:
            self.admission.release(pending.slot)
        self.tickets.remove(pending.ticket)
        if error := request.error if request else error:
            _count_failure(self._metrics, error, admitted=request is not None)
        _log_request(pending.id, request, error, time.monotonic() - pending.arrival_time)


def _has_large_output(request: Request, with_prompt: bool) -> bool:
    """The answer is the same for all of a stream's responses. An unstreamed request has only one."""
    if with_prompt and len(request.prompt) * (2 + (request.parameters.prompt_logprobs or 0)) > _MAX_STREAMED_ENTRIES:
        return True
    entries_per_token = 1 if request.parameters.logprobs is None else 2 + request.parameters.logprobs
    if request.stream:
        return len(request.choices) * entries_per_token > _MAX_STREAMED_ENTRIES
    return sum(choice.output_length for choice in request.choices) * entries_per_token > _MAX_UNSTREAMED_ENTRIES


def _read_parameters(pending: PendingRequest, inputs: RequestInputs, processor: InputProcessor) -> SamplingParameters:
    raw_parameters = inputs.sampling_parameters()
    pending.id = str(raw_parameters.get("id") or pending.id)
    for name in ("image", "embedding_request"):
        raw_parameters[name] = inputs.tensors.get(name, raw_parameters.get(name))
    parameters = processor.parameters(raw_parameters)
    if parameters.logprobs is None and inputs.scalar("return_cumulative_logprob"):
        return msgspec.structs.replace(parameters, logprobs=0)
    return parameters


def _read_priority(raw_parameters: dict[str, Any]) -> int:
    priority = raw_parameters.get("priority")
    return parse_parameters({"priority": priority}).priority if priority else 0


def _count_failure(metrics: names.Metrics, error: Exception, *, admitted: bool) -> None:
    match error:
        case CancelledError():
            pass
        case DeadlineError():
            metrics.add(names.TIMEOUTS)
        case InvalidRequestError():
            metrics.add(names.REJECTIONS, 1, "invalid")
        case OverloadedError():
            metrics.add(names.REJECTIONS, 1, "queue_full")
        case UnavailableError() if not admitted:
            metrics.add(names.REJECTIONS, 1, "unavailable")
        case _:
            metrics.add(names.ERRORS)


def _log_request(id_: str, request: Request | None, error: Exception | None, seconds: float) -> None:
    """Logs one line for an ended request. An error's text may quote the prompt, so only its code is logged."""
    choices = request.choices if request else []
    logger.info(
        "request %s: %s, %d prompt tokens, %d output tokens, %.3f s",
        re.sub(r"[^\w.:/@=+-]", "_", id_[:100], flags=re.ASCII),
        error_code(error) if error else "/".join(sorted({str(choice.finish_reason) for choice in choices})),
        len(request.prompt) if request else 0,
        sum(choice.output_length for choice in choices),
        seconds,
    )
