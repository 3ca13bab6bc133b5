"""The `orchestrator` model: runs the engine, and serves it as a decoupled Triton model."""

import contextlib
import gc
import hmac
import os
import secrets
import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec

from minedraft.engine.control import apply_control
from minedraft.engine.inputs import limits
from minedraft.engine.metrics import definitions as names
from minedraft.errors import InvalidRequestError, MineDraftError, UnavailableError, WorkerError
from minedraft.imports import block_torch_import
from minedraft.serving.auth import new_header
from minedraft.serving.frontend.inputs import RequestInputs
from minedraft.serving.frontend.metrics import MetricsPublisher
from minedraft.serving.frontend.outputs import text_response
from minedraft.serving.frontend.sender import ResponseSender, ResponseStream
from minedraft.serving.startup import parameters_of, starting
from minedraft.settings import OWNER_KEY_VARIABLE, EngineSettings, from_parameters

if TYPE_CHECKING:
    from minedraft.serving.supervision.engine_client import EngineClient

_CONNECT_RETRY_SECONDS = 0.1


class OrchestratorModel:
    """Generates text, and takes these commands as request parameters:

    minedraft_ping      connect to the workers, then respond
    minedraft_health    respond with an error unless the engine can generate
    minedraft_details   add the cached tokens and the stop reasons to the `token_ids` output, for `minedraft_client`
    minedraft_drain     admit no more requests, and respond once all have ended; the value must be the owner's key
    minedraft_abort     together with minedraft_drain: end the open requests now
    minedraft_control   change the engine's mode for a benchmark; see engine/control.py
    minedraft_ticket    generate, but acknowledge the request at once; `oneshot` sends it, and compat.py says why
    minedraft_cancel    cancel the request with this ticket

    frontend/queries.py lists the commands that ask about the tokenizer.
    """

    def initialize(self, args: Mapping[str, str]) -> None:
        with starting():
            self._settings = from_parameters(EngineSettings, parameters_of(args))
            block_torch_import()
            from minedraft.serving.frontend.handler import RequestHandler  # imports transformers
        self._served_name = self._settings.served_model_name or args["model_name"]
        self._metrics, self._sender, self._header = names.Metrics(), ResponseSender(), new_header()
        self._handler = RequestHandler(self._settings, self._sender, self._metrics)
        self._engine_client: EngineClient | None = None
        self._connect_lock, self._stopping = threading.Lock(), threading.Event()
        # vLLM's dashboards filter on the first two labels, and those of Triton's vLLM backend on the others.
        self._publisher = MetricsPublisher(
            {
                "model_name": self._served_name,
                "engine": "0",
                "model": args["model_name"],
                "version": args["model_version"],
            }
        )
        threading.Thread(target=self._connect_when_loaded, name="minedraft-connect", daemon=True).start()

    def execute(self, requests: list[Any]) -> None:
        from minedraft.serving.frontend.handler import PendingRequest
        from minedraft.serving.frontend.queries import QUERIES

        for request in requests:
            stream, outputs = ResponseStream(request.get_response_sender()), list(request.requested_output_names())
            pending = PendingRequest(stream, secrets.token_hex(8), outputs)
            try:
                with contextlib.suppress(UnicodeDecodeError):
                    pending.id = request.request_id() or pending.id
                engine_client = self._connect()
                max_prompt_bytes = self._settings.max_prompt_bytes or limits.prompt_bytes(
                    engine_client.input_processor.model.max_model_len
                )
                inputs = RequestInputs(request, max_prompt_bytes)
                if QUERIES & inputs.commands.keys():
                    self._handler.answer(pending, inputs, engine_client, self._served_name)
                elif not self._run_command(inputs, stream, engine_client):
                    self._handler.receive(pending, inputs, engine_client)
            except Exception as error:  # an exception from `execute` would fail every request in `requests`
                self._handler.reject(pending, error)

    def is_ready(self) -> bool:
        """Triton calls this for its readiness checks from release 26.03 on, and before each BLS call from `oneshot`.

        So it fails only when a request would be refused anyway. While the verifier is reloaded, requests wait.
        """
        return not (self._handler.admission.refusal or (self._engine_client and self._engine_client.fatal_error))

    def finalize(self) -> None:
        self._stopping.set()
        self._handler.stop()
        with self._connect_lock:
            if self._engine_client:
                self._engine_client.stop()
        self._sender.stop()
        self._publisher.stop()

    def _health_error(self) -> Exception | None:
        return self._handler.admission.refusal or (self._engine_client.health_error if self._engine_client else None)

    def _connect_when_loaded(self) -> None:
        """Connects once the workers have loaded, so that the health metrics are published before any request.

        It stops at any error but a worker's. The next request then meets that error again and reports it.
        """
        with contextlib.suppress(MineDraftError):
            while not self._stopping.wait(_CONNECT_RETRY_SECONDS) and self._engine_client is None:
                with contextlib.suppress(WorkerError):
                    self._connect()

    def _connect(self) -> "EngineClient":
        """Returns the engine client, which the first successful call creates."""
        from minedraft.serving.supervision.engine_client import EngineClient

        with self._connect_lock:
            if self._engine_client is None:
                self._engine_client = EngineClient(self._settings, self._metrics, self._header)
                self._handler.warm_up(self._engine_client)
                target = self._engine_client.engine.verifier_info
                cache_config = {
                    "block_size": str(target.block_size),
                    "num_gpu_blocks": str(target.num_blocks),
                    "enable_prefix_caching": str(self._settings.enable_prefix_caching),
                }
                self._publisher.start(self._metrics, cache_config, partial(self._record_health, self._engine_client))
                gc.freeze()  # exempts the modules that were just imported from collection
            return self._engine_client

    def _record_health(self, engine_client: "EngineClient") -> None:
        self._metrics.set(names.READY, self._health_error() is None)
        self._metrics.set(names.BROKEN, engine_client.fatal_error is not None)
        self._metrics.set(names.WITHOUT_DRAFTER, engine_client.engine.without_drafter)
        self._metrics.add(names.HEARTBEATS)

    def _run_command(self, inputs: RequestInputs, stream: ResponseStream, engine_client: "EngineClient") -> bool:
        """Runs the request's command. Returns False if it has none, and so asks for generation."""
        commands, respond = inputs.commands, partial(self._respond, stream)
        if "control" in commands:
            changes = limits.parse_json(str(commands["control"]), "minedraft_control")
            engine_client.loop.call(partial(_control, engine_client, changes, respond))
        elif "drain" in commands:
            key = os.environ.get(OWNER_KEY_VARIABLE)
            if not (key and hmac.compare_digest(str(commands["drain"]).encode(), key.encode())):
                raise InvalidRequestError("minedraft_drain is only for the process that started this server")
            self._handler.admission.close(partial(respond, None))
            if "abort" in commands:
                abort_all = engine_client.engine.output_processor.abort_all
                engine_client.loop.call(partial(abort_all, UnavailableError("the server is shutting down")))
        elif "health" in commands:
            if error := self._health_error():
                respond(error)
            else:
                engine_client.check_health(respond)
        elif "cancel" in commands:
            self._handler.tickets.cancel(str(commands["cancel"]))
            respond(None)
        elif "ping" in commands:
            respond(None)
        else:
            return False
        return True

    def _respond(self, stream: ResponseStream, result: Exception | str | None) -> None:
        if isinstance(result, Exception):
            self._sender.send_error(stream, result)
        else:
            self._sender.send(stream, partial(text_response, result or ""), final=True)


def _control(engine_client: "EngineClient", changes: Any, respond: Callable[[Exception | str], None]) -> None:
    try:
        respond(msgspec.json.encode(apply_control(engine_client.engine, changes)).decode())
    except InvalidRequestError as error:
        respond(error)
