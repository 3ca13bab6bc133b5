"""The `oneshot` model: a non-decoupled front for `orchestrator`, for clients that cannot call a decoupled model."""

import contextlib
import json
import secrets
import threading
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from minedraft.errors import InvalidRequestError
from minedraft.serving import compat
from minedraft.serving.errors import forwarded_error
from minedraft.serving.frontend.inputs import RequestInputs
from minedraft.serving.frontend.outputs import string_array
from minedraft.serving.frontend.sender import ResponseSender, ResponseStream
from minedraft.serving.startup import parameters_of, starting
from minedraft.settings import DEFAULT_TRITON_MODEL_NAME


class OneshotModel:
    """Forwards each request to the orchestrator through BLS, and returns its one response.

    `execute` returns at once and a thread waits for each response, so one instance serves any number of requests.
    """

    def initialize(self, args: Mapping[str, str]) -> None:
        self._orchestrator = parameters_of(args).get("triton_model_name", DEFAULT_TRITON_MODEL_NAME)
        with starting():
            self._holder = compat.BlsResponseHolder()
            self._sender = ResponseSender(self._holder.is_cancelled)

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            stream = ResponseStream(request.get_response_sender())
            try:
                inputs = RequestInputs(request)
                arrays, outputs = _copy_inputs(request, inputs), list(request.requested_output_names())
                options = {"timeout": inputs.timeout_us, "request_id": request.request_id()}
                threading.Thread(target=self._forward, args=(stream, arrays, outputs, options), daemon=True).start()
            except Exception as error:
                self._sender.send_error(stream, error)

    def finalize(self) -> None:
        self._sender.stop()

    def _forward(
        self, stream: ResponseStream, arrays: dict[str, Any], outputs: list[str], options: dict[str, Any]
    ) -> None:
        ticket = secrets.token_hex(16)
        try:
            results: dict[str, Any] = {}
            wanted = sorted({*outputs, "text_output"})
            with self._call_orchestrator(arrays, wanted, "minedraft_ticket", ticket, **options) as responses:
                for index, response in enumerate(responses):
                    if message := _error_message(response, ticket):
                        self._finish(stream, partial(forwarded_error, message))
                        return
                    if index == 0:  # the orchestrator's acknowledgement, after which the request can be cancelled
                        stream.on_cancel = compat.bls_canceller(responses, partial(self._cancel_by_ticket, ticket))
                        self._sender.poll_for_cancellation(stream)
                    else:
                        results |= {tensor.name(): tensor.as_numpy().copy() for tensor in response.output_tensors()}
            tensors = [pb_utils.Tensor(name, array) for name, array in results.items() if name in outputs]
            self._finish(stream, partial(pb_utils.InferenceResponse, tensors))
        except Exception as error:
            self._finish(stream, partial(stream.build_error, error))

    def _finish(self, stream: ResponseStream, build: Callable[[], Any]) -> None:
        """Sends the final response of a request that called the orchestrator."""

        def release_and_build() -> Any:
            self._holder.release_if_many(stream.sender)
            return build()

        self._sender.send(stream, release_and_build, final=True)

    def _cancel_by_ticket(self, ticket: str) -> None:
        with self._call_orchestrator(
            {"stream": np.array([False])}, ["text_output"], "minedraft_cancel", ticket
        ) as responses:
            list(responses)

    @contextlib.contextmanager
    def _call_orchestrator(
        self, arrays: dict[str, Any], outputs: list[str], parameter: str, ticket: str, **options: Any
    ) -> Iterator[Any]:
        responses = pb_utils.InferenceRequest(
            model_name=self._orchestrator,
            inputs=[pb_utils.Tensor(name, array) for name, array in arrays.items()],
            requested_output_names=outputs,
            parameters={parameter: ticket},
            **options,
        ).exec(decoupled=True)
        try:
            yield responses
        finally:
            self._holder.hold(responses)


def _error_message(response: Any, ticket: str) -> str | None:
    if response.has_error():
        return str(response.error().message())
    tensor = pb_utils.get_output_tensor_by_name(response, "text_output")
    text = "" if tensor is None else tensor.as_numpy().flat[0].decode()
    return compat.error_from_text(ticket, text)


def _copy_inputs(request: Any, inputs: RequestInputs) -> dict[str, Any]:
    if inputs.scalar("stream"):
        raise InvalidRequestError("stream cannot be true for oneshot; call orchestrator to stream")
    arrays = {tensor.name(): tensor.as_numpy().copy() for tensor in request.inputs()}
    # The request's parameters go in a tensor, because BLS refuses a parameter that is a float.
    parameters = inputs.parameter_object()
    if arrays.pop("max_tokens", None) is not None:
        parameters["max_tokens"] = inputs.scalar("max_tokens")
    return arrays | {"sampling_parameters": string_array([json.dumps(parameters)])}
