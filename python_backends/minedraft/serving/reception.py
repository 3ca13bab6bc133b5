"""A request to generate, from its tensors to the engine, and back to its last response."""

import logging
import math
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import msgspec

from minedraft.engine import limits
from minedraft.engine.admission import Admission, Place
from minedraft.engine.backlog import Backlog
from minedraft.engine.chat import render_chat
from minedraft.engine.metrics import Metrics
from minedraft.engine.parameters import SamplingParameters, parse_parameters
from minedraft.engine.request import Output, Request
from minedraft.errors import CancelledError, DeadlineError, InvalidRequestError, MineDraftError, UnavailableError
from minedraft.serving.accounting import count_failure, log_request
from minedraft.serving.deployed import Deployed
from minedraft.serving.inputs import PROMPT_FIELDS, Inputs
from minedraft.serving.outbox import Channel, Outbox
from minedraft.serving.outputs import ResponseBuilder, text_response, ticketed_failure
from minedraft.settings import EngineSettings

logger = logging.getLogger(__name__)

_QUICK_BYTES = 32 << 10


@dataclass(eq=False)
class Visit:
    channel: Channel
    id: str
    outputs: list[str]
    arrived: float = field(default_factory=time.monotonic)
    place: Place | None = None
    ticket: str = ""
    cancelled: bool = False  # by its ticket, perhaps before the engine has it


class Reception:
    def __init__(self, settings: EngineSettings, outbox: Outbox, metrics: Metrics) -> None:
        self._settings, self._outbox, self._metrics = settings, outbox, metrics
        self.admission = Admission(settings)
        self._tickets: dict[str, Visit] = {}
        # Long prompts and grammars take a while, and must not hold up other arrivals or a probe.
        self._slow_lane = ThreadPoolExecutor(1, "minedraft-intake")

    def receive(self, visit: Visit, inputs: Inputs, deployed: Deployed) -> None:
        given = inputs.sampling_parameters()
        visit.id = str(given.get("id") or visit.id)
        if broken := deployed.broken:
            raise UnavailableError(str(broken))
        visit.place = self.admission.enter()
        parameters = _read_parameters(inputs, given)
        if ticket := inputs.own.get("ticket"):
            visit.ticket = str(ticket)
            self._tickets[visit.ticket] = visit
            visit.channel.failure = partial(ticketed_failure, visit.ticket)
            # Until its first response, a BLS call holds one of its caller's few server threads.
            self._outbox.post(visit.channel, partial(text_response, ""), final=False)
        enqueue = partial(self._enqueue, visit, inputs, parameters, deployed)
        if parameters.structured_outputs or inputs.size > _QUICK_BYTES:
            self._slow_lane.submit(enqueue)
        else:
            enqueue()

    def refuse(self, visit: Visit, error: Exception) -> None:
        if not isinstance(error, MineDraftError):
            logger.error("a request could not be read", exc_info=error)
        visit.channel.on_end = partial(self._ended, visit, None, error)
        self._outbox.fail(visit.channel, error)

    def cancel(self, ticket: str) -> None:
        if visit := self._tickets.get(ticket):
            visit.cancelled = True
            if on_cancel := visit.channel.on_cancel:
                on_cancel()

    def stop(self) -> None:
        self._slow_lane.shutdown()

    def _enqueue(self, visit: Visit, inputs: Inputs, parameters: SamplingParameters, deployed: Deployed) -> None:
        deadline = visit.arrived + min(inputs.timeout / 1e6 or math.inf, self._settings.request_timeout)
        try:
            if time.monotonic() > deadline:
                raise DeadlineError("the request's time was up before it could be read")
            request = self._request(visit, inputs, parameters, deployed)
        except Exception as error:
            self.refuse(visit, error)
            return
        request.arrival_time, request.deadline = visit.arrived, deadline
        channel = visit.channel
        channel.on_cancel = partial(_cancel, deployed, request)
        channel.on_end = partial(self._ended, visit, request, None)
        deployed.loop.submit(request)
        if visit.cancelled:
            _cancel(deployed, request)
        elif not visit.ticket:
            self._outbox.watch(channel)

    def _request(self, visit: Visit, inputs: Inputs, parameters: SamplingParameters, deployed: Deployed) -> Request:
        assert visit.place is not None
        stream = inputs.one("stream", False)
        source, text, prompt = self._read_prompt(inputs, parameters, deployed)
        exclude = inputs.one("exclude_input_in_output", stream or source != "text_input")
        if stream and not exclude:
            raise InvalidRequestError("exclude_input_in_output cannot be false when stream is true")

        backlog = Backlog()

        def deliver(request: Request, output: Output) -> None:
            if output.error:
                self._outbox.fail(visit.channel, output.error)
            elif output.final:
                self._outbox.post(visit.channel, partial(build, request, output), final=True)
            elif backlog.add(output):
                self._outbox.post(visit.channel, lambda: build(request, backlog.take(request)), final=False)

        deployed.intake.check(source, prompt, parameters)
        self.admission.queue(visit.place, len(prompt) * parameters.n)  # before each choice gets its copy
        request = visit.place.request = deployed.intake.request(source, prompt, parameters, stream, deliver)
        vocabulary = deployed.intake.model.vocabulary
        echo = "" if exclude else vocabulary.decode(prompt) if text is None else text
        build = ResponseBuilder(inputs, visit.outputs, vocabulary, echo)
        return request

    def _read_prompt(
        self, inputs: Inputs, parameters: SamplingParameters, deployed: Deployed
    ) -> tuple[str, str | None, list[int]]:
        """The field that holds the prompt, its text if it has any, and its tokens."""
        sources = [name for name in PROMPT_FIELDS if name in inputs.lists]
        if len(sources) != 1:
            raise InvalidRequestError("send exactly one of text_input, messages and input_ids")
        source, intake = sources[0], deployed.intake
        if source == "input_ids":
            return source, None, inputs.lists[source]
        text = inputs.one(source)
        if source == "messages":  # a template writes its own special tokens
            text = render_chat(intake.tokenizer, limits.parse_json(text, source), parameters.chat_template_kwargs)
            limits.check(source, len(text.encode()), inputs.most_prompt_bytes, "bytes once its template is applied")
        special = source == "text_input" and parameters.add_special_tokens
        return source, text, intake.encode(text, add_special_tokens=special)

    def _ended(self, visit: Visit, request: Request | None, error: Exception | None) -> None:
        if visit.place:
            self.admission.leave(visit.place)
        self._tickets.pop(visit.ticket, None)
        if error := request.error if request else error:
            count_failure(self._metrics, error, admitted=request is not None)
        log_request(visit.id, request, error, time.monotonic() - visit.arrived)


def _cancel(deployed: Deployed, request: Request) -> None:
    deployed.loop.abort(request, CancelledError("the request was cancelled"))


def _read_parameters(inputs: Inputs, given: dict[str, Any]) -> SamplingParameters:
    for name in ("image", "embedding_request"):
        given[name] = inputs.lists.get(name, given.get(name))
    parameters = parse_parameters(given)
    if parameters.logprobs is None and inputs.one("return_cumulative_logprob"):
        return msgspec.structs.replace(parameters, logprobs=0)
    return parameters
