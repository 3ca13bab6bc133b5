"""The `oneshot` model: `orchestrator` for clients that cannot call a decoupled model."""

import contextlib
import json
import secrets
import threading
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from minedraft.errors import InvalidRequestError
from minedraft.serving.failures import forwarded_error
from minedraft.serving.inputs import Inputs
from minedraft.serving.outbox import Channel, Outbox
from minedraft.serving.outputs import strings
from minedraft.serving.startup import starting


class OneshotModel:
    """`execute` returns at once and a thread waits for each answer, so one instance serves any number."""

    def initialize(self, args: Mapping[str, str]) -> None:
        with starting():
            self._outbox = Outbox()

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            channel = Channel(request.get_response_sender())
            try:
                inputs = Inputs(request)
                arrays, outputs = _copy_inputs(request, inputs), list(request.requested_output_names())
                passed_on = {"timeout": inputs.timeout, "request_id": request.request_id()}
                threading.Thread(target=self._relay, args=(channel, arrays, outputs, passed_on), daemon=True).start()
            except Exception as error:
                self._outbox.fail(channel, error)

    def finalize(self) -> None:
        self._outbox.stop()

    def _relay(self, channel: Channel, arrays: dict[str, Any], outputs: list[str], passed_on: dict[str, Any]) -> None:
        ticket = secrets.token_hex(16)
        try:
            answer: dict[str, Any] = {}
            wanted = sorted({*outputs, "text_output"})
            with self._call(arrays, wanted, "minedraft_ticket", ticket, **passed_on) as responses:
                for index, response in enumerate(responses):
                    if failure := _failure(response, ticket):
                        self._outbox.post(channel, partial(forwarded_error, failure), final=True)
                        return
                    if index == 0:  # the acknowledgement: from here on the request can be cancelled
                        channel.on_cancel = partial(self._cancel, ticket)
                        self._outbox.watch(channel)
                    else:
                        answer |= {tensor.name(): tensor.as_numpy().copy() for tensor in response.output_tensors()}
            tensors = [pb_utils.Tensor(name, array) for name, array in answer.items() if name in outputs]
            self._outbox.post(channel, partial(pb_utils.InferenceResponse, tensors), final=True)
        except Exception as error:
            self._outbox.fail(channel, error)

    def _cancel(self, ticket: str) -> None:
        # Servers before 25.04 cannot cancel a BLS call.
        with self._call({"stream": np.array([False])}, ["text_output"], "minedraft_cancel", ticket) as responses:
            list(responses)

    @contextlib.contextmanager
    def _call(
        self, arrays: dict[str, Any], outputs: list[str], parameter: str, ticket: str, **options: Any
    ) -> Iterator[Any]:
        responses = pb_utils.InferenceRequest(
            model_name="orchestrator",
            inputs=[pb_utils.Tensor(name, array) for name, array in arrays.items()],
            requested_output_names=outputs,
            parameters={parameter: ticket},
            **options,
        ).exec(decoupled=True)
        try:
            yield responses
        finally:
            # The stub's housekeeping thread drops its reference to finished responses without the GIL.
            # If that is the last one, 2.51 frees their arrays there and corrupts the heap.
            self._outbox.hold(responses)


def _failure(response: Any, ticket: str) -> str | None:
    if response.has_error():
        return str(response.error().message())
    tensor = pb_utils.get_output_tensor_by_name(response, "text_output")
    text = "" if tensor is None else tensor.as_numpy().flat[0].decode()
    return text.removeprefix(ticket) if text.startswith(ticket) else None


def _copy_inputs(request: Any, inputs: Inputs) -> dict[str, Any]:
    if inputs.one("stream"):
        raise InvalidRequestError("stream cannot be true for oneshot; call orchestrator to stream")
    arrays = {tensor.name(): tensor.as_numpy().copy() for tensor in request.inputs()}
    # In one tensor, since BLS cannot pass on a parameter that is a float.
    given = inputs.parameter_object()
    if arrays.pop("max_tokens", None) is not None:
        given["max_tokens"] = inputs.one("max_tokens")
    return arrays | {"sampling_parameters": strings([json.dumps(given)])}
