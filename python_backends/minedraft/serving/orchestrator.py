"""The `orchestrator` model: Triton's requests in, the engine's outputs back."""

import contextlib
import gc
import hmac
import json
import os
import secrets
import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec

from minedraft.engine import limits
from minedraft.engine import metrics as names
from minedraft.engine.chat import describe_template
from minedraft.engine.control import apply_control
from minedraft.engine.parameters import parse_parameters
from minedraft.errors import InvalidRequestError, MineDraftError, UnavailableError, WorkerError
from minedraft.serving.credentials import new_header
from minedraft.serving.inputs import Inputs
from minedraft.serving.outbox import Channel, Outbox
from minedraft.serving.outputs import text_response
from minedraft.serving.publisher import Publisher
from minedraft.serving.startup import parameters_of, starting, without_torch
from minedraft.settings import OWNER_KEY_VARIABLE, EngineSettings, from_parameters

if TYPE_CHECKING:
    from minedraft.serving.deployed import Deployed

_CONNECT_SECONDS = 0.1


class OrchestratorModel:
    """Besides generating, it takes these request parameters from our own callers:

    minedraft_ping      connect to the workers, and answer
    minedraft_health    answer with an error unless it can generate
    minedraft_describe  answer with what `minedraft_client.ServerInfo` holds
    minedraft_ticket    acknowledge this request at once, let `minedraft_cancel` name it, and see `ticketed_failure`
    minedraft_drain     with the key of `serve`: admit no more, and answer once all requests have ended
    minedraft_abort     with that: end them now
    minedraft_control   see engine/control.py
    """

    def initialize(self, args: Mapping[str, str]) -> None:
        with starting():
            self._settings = from_parameters(EngineSettings, parameters_of(args))
            without_torch()
            from minedraft.serving.reception import Reception  # imports transformers
        self._served_name = self._settings.served_model_name or args["model_name"]
        self._metrics, self._outbox, self._header = names.Metrics(), Outbox(), new_header()
        self._reception = Reception(self._settings, self._outbox, self._metrics)
        self._deployed: Deployed | None = None
        self._connecting, self._stopping = threading.Lock(), threading.Event()
        # vLLM's dashboards filter on the first two; those for Triton's vLLM backend on the others.
        self._publisher = Publisher(
            {
                "model_name": self._served_name,
                "engine": "0",
                "model": args["model_name"],
                "version": args["model_version"],
            }
        )
        threading.Thread(target=self._connect_soon, name="minedraft-connect", daemon=True).start()

    def execute(self, requests: list[Any]) -> None:
        from minedraft.serving.reception import Visit

        for request in requests:
            channel, outputs = Channel(request.get_response_sender()), list(request.requested_output_names())
            visit = Visit(channel, secrets.token_hex(8), outputs)
            try:
                with contextlib.suppress(UnicodeDecodeError):
                    visit.id = request.request_id() or visit.id
                deployed = self._connect()
                most_bytes = self._settings.max_prompt_bytes or limits.prompt_bytes(deployed.intake.model.max_model_len)
                inputs = Inputs(request, most_bytes)
                if not self._answered_itself(inputs, channel, deployed):
                    self._reception.receive(visit, inputs, deployed)
            except Exception as error:  # anything that escaped would fail the other requests of this call
                self._reception.refuse(visit, error)

    def is_ready(self) -> bool:
        """Only newer servers ask."""
        return self._trouble() is None

    def finalize(self) -> None:
        self._stopping.set()
        self._reception.stop()
        with self._connecting:
            if self._deployed:
                self._deployed.stop()
        self._outbox.stop()
        self._publisher.stop()

    def _trouble(self) -> Exception | None:
        return self._reception.admission.refusal or (self._deployed.trouble if self._deployed else None)

    def _connect_soon(self) -> None:
        """So that health is known before any request. An error that lasts is left for a request to report."""
        with contextlib.suppress(MineDraftError):
            while not self._stopping.wait(_CONNECT_SECONDS) and self._deployed is None:
                with contextlib.suppress(WorkerError):
                    self._connect()

    def _connect(self) -> "Deployed":
        from minedraft.serving.deployed import Deployed

        with self._connecting:
            if self._deployed is None:
                self._deployed = Deployed(self._settings, self._metrics, self._header)
                target = self._deployed.engine.verifier_info
                cache_config = {
                    "block_size": str(target.block_size),
                    "num_gpu_blocks": str(target.num_blocks),
                    "enable_prefix_caching": str(self._settings.enable_prefix_caching),
                }
                self._publisher.start(self._metrics, cache_config, partial(self._record_health, self._deployed))
                gc.freeze()  # what connecting has imported
            return self._deployed

    def _record_health(self, deployed: "Deployed") -> None:
        self._metrics.set(names.READY, self._trouble() is None)
        self._metrics.set(names.BROKEN, deployed.broken is not None)
        self._metrics.set(names.WITHOUT_DRAFTER, deployed.engine.without_drafter)
        self._metrics.add(names.HEARTBEATS)

    def _answered_itself(self, inputs: Inputs, channel: Channel, deployed: "Deployed") -> bool:
        own, answer = inputs.own, partial(self._answer, channel)
        if "control" in own:
            changes = limits.parse_json(str(own["control"]), "minedraft_control")
            deployed.loop.call(partial(_control, deployed, changes, answer))
        elif "drain" in own:
            key = os.environ.get(OWNER_KEY_VARIABLE)
            if not (key and hmac.compare_digest(str(own["drain"]).encode(), key.encode())):
                raise InvalidRequestError("minedraft_drain is only for the process that started this server")
            self._reception.admission.close(partial(answer, None))
            if "abort" in own:
                deployed.loop.call(
                    partial(deployed.engine.roster.abort_all, UnavailableError("the server is shutting down"))
                )
        elif "health" in own:
            if trouble := self._trouble():
                answer(trouble)
            else:
                deployed.check(answer)
        elif "describe" in own:
            options = parse_parameters(inputs.sampling_parameters()).chat_template_kwargs
            about = {"model": self._served_name, "max_model_len": deployed.intake.model.max_model_len}
            answer(json.dumps(about | describe_template(deployed.intake.tokenizer, options)))
        elif "ping" in own or "cancel" in own:
            self._reception.cancel(str(own.get("cancel")))
            answer(None)
        else:
            return False
        return True

    def _answer(self, channel: Channel, result: Exception | str | None) -> None:
        if isinstance(result, Exception):
            self._outbox.fail(channel, result)
        else:
            self._outbox.post(channel, partial(text_response, result or ""), final=True)


def _control(deployed: "Deployed", changes: Any, answer: Callable[[Exception | str], None]) -> None:
    try:
        answer(msgspec.json.encode(apply_control(deployed.engine, changes)).decode())
    except InvalidRequestError as error:
        answer(error)
