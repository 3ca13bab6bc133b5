"""The `orchestrator` model: Triton's requests in, the engine's outputs back."""

import gc
import logging
import weakref
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from minedraft.engine.control import apply_control
from minedraft.engine.engine import Engine
from minedraft.engine.loop import EngineLoop
from minedraft.engine.parameters import SamplingParameters, parse_json, parse_parameters
from minedraft.engine.request import Output, Request
from minedraft.errors import CancelledError, InvalidRequestError, MineDraftError
from minedraft.serving.inputs import Inputs
from minedraft.serving.outbox import Channel, Outbox
from minedraft.serving.outputs import ResponseBuilder, text_response
from minedraft.serving.publisher import Publisher
from minedraft.serving.remote import RemoteWorker
from minedraft.serving.startup import parameters_of, starting
from minedraft.settings import EngineSettings, from_parameters

if TYPE_CHECKING:
    from minedraft.engine.intake import Intake

logger = logging.getLogger(__name__)

_PROMPT_FIELDS = ("text_input", "messages", "input_ids")


class OrchestratorModel:
    """Besides generating, it takes these request parameters from our own callers:

    minedraft_ping     connect to the workers, and answer
    minedraft_ticket   acknowledge this request at once, and let `minedraft_cancel` name it
    minedraft_control  see engine/control.py
    """

    def initialize(self, args: Mapping[str, str]) -> None:
        with starting():
            self._settings = from_parameters(EngineSettings, parameters_of(args))
            import minedraft.engine.intake  # noqa: F401  (slow, so not at the first request)
        served_name = self._settings.served_model_name or args["model_name"]
        # vLLM's dashboards filter on the first two; those for Triton's vLLM backend on the others.
        self._publisher = Publisher(
            {"model_name": served_name, "engine": "0", "model": args["model_name"], "version": args["model_version"]}
        )
        self._outbox = Outbox()
        self._tickets: weakref.WeakValueDictionary[str, Request] = weakref.WeakValueDictionary()
        self._connection: tuple[EngineLoop, Intake] | None = None

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            channel = Channel(request.get_response_sender())
            try:
                self._accept(request, channel)
            except Exception as error:  # anything that escaped would fail the other requests of this call
                if not isinstance(error, MineDraftError):
                    logger.exception("a request could not be read")
                self._outbox.fail(channel, error)

    def is_ready(self) -> bool:
        return self._connection is None or self._connection[0].failure is None

    def finalize(self) -> None:
        if self._connection:
            self._connection[0].stop()
        self._outbox.stop()
        self._publisher.stop()

    def _connect(self) -> tuple[EngineLoop, "Intake"]:
        """At the first request, since Triton refuses BLS until every model has loaded."""
        if self._connection is None:
            from minedraft.checkpoints.vocabulary import check_same_vocabulary, load_tokenizer
            from minedraft.engine.intake import Intake

            settings = self._settings
            engine = Engine(
                settings, RemoteWorker("verifier"), RemoteWorker("drafter") if settings.use_drafter else None
            )
            target, draft = engine.verifier_info, engine.drafter_info
            intake = Intake(target, settings.enable_prefix_caching)
            if draft and draft.method == "draft_model":
                check_same_vocabulary(
                    target.name, intake.tokenizer, draft.name, load_tokenizer(draft.name, Path(draft.folder))
                )
            cache_config = {
                "block_size": target.block_size,
                "num_gpu_blocks": target.num_blocks,
                "enable_prefix_caching": settings.enable_prefix_caching,
            }
            self._publisher.start(engine.recorder.metrics, {name: str(value) for name, value in cache_config.items()})
            self._connection = EngineLoop(engine), intake
            gc.freeze()  # what connecting has imported
        return self._connection

    def _accept(self, triton_request: Any, channel: Channel) -> None:
        inputs = Inputs(triton_request)
        loop, intake = self._connect()
        if "control" in inputs.own:
            loop.call(
                partial(
                    self._control, loop.engine, parse_json(str(inputs.own["control"]), "minedraft_control"), channel
                )
            )
            return
        if "ping" in inputs.own or "cancel" in inputs.own:
            if cancelled := self._tickets.get(str(inputs.own.get("cancel"))):
                _cancel(loop, cancelled)
            self._outbox.post(channel, partial(text_response, ""), final=True)
            return

        parameters = _read_parameters(inputs)
        stream = inputs.one("stream", False)
        field, text, prompt = _read_prompt(inputs, intake, parameters)
        exclude = inputs.one("exclude_input_in_output", stream or field != "text_input")
        if stream and not exclude:
            raise InvalidRequestError("exclude_input_in_output cannot be false when stream is true")

        def deliver(request: Request, output: Output) -> None:
            self._outbox.post(channel, partial(build, request, output), final=output.final)

        request = intake.request(field, prompt, parameters, stream, deliver)
        vocabulary = intake.model.vocabulary
        echo = "" if exclude else vocabulary.decode(prompt) if text is None else text
        build = ResponseBuilder(inputs, triton_request.requested_output_names(), vocabulary, echo)
        if ticket := inputs.own.get("ticket"):
            self._tickets[str(ticket)] = request
            # Until its first response, a BLS call holds one of its caller's few server threads.
            self._outbox.post(channel, partial(text_response, ""), final=False)
        else:
            channel.on_cancel = partial(_cancel, loop, request)
        loop.submit(request)
        if channel.on_cancel:
            self._outbox.watch(channel)

    def _control(self, engine: Engine, changes: Any, channel: Channel) -> None:
        try:
            report = msgspec.json.encode(apply_control(engine, changes)).decode()
        except InvalidRequestError as error:
            self._outbox.fail(channel, error)
        else:
            self._outbox.post(channel, partial(text_response, report), final=True)


def _cancel(loop: EngineLoop, request: Request) -> None:
    loop.abort(request, CancelledError("the request was cancelled"))


def _read_parameters(inputs: Inputs) -> SamplingParameters:
    given = inputs.sampling_parameters()
    for name in ("image", "embedding_request"):
        given[name] = inputs.lists.get(name, given.get(name))
    parameters = parse_parameters(given)
    if parameters.logprobs is None and inputs.one("return_cumulative_logprob"):
        return msgspec.structs.replace(parameters, logprobs=0)
    return parameters


def _read_prompt(inputs: Inputs, intake: "Intake", parameters: SamplingParameters) -> tuple[str, str | None, list[int]]:
    """The field that holds the prompt, its text if it has any, and its tokens."""
    fields = [name for name in _PROMPT_FIELDS if name in inputs.lists]
    if len(fields) != 1:
        raise InvalidRequestError("send exactly one of text_input, messages and input_ids")
    field = fields[0]
    if field == "input_ids":
        return field, None, inputs.lists[field]
    text = inputs.one(field)
    if field == "messages":  # a template writes its own special tokens
        from minedraft.engine.intake import render_chat

        text = render_chat(intake.tokenizer, parse_json(text, field), parameters.chat_template_kwargs)
    return field, text, intake.encode(text, add_special_tokens=field == "text_input" and parameters.add_special_tokens)
