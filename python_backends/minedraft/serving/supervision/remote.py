"""Calls the internal models through BLS."""

import threading
import time
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
import triton_python_backend_utils as pb_utils

from minedraft.errors import WorkerError, WorkerLostError
from minedraft.protocol import Command, DraftCommand, DraftOutput, VerifyCommand, VerifyOutput, WorkerInfo
from minedraft.serving.errors import RECOVERABLE_PREFIX
from minedraft.serving.supervision.watchdog import Watchdog

_encode = msgspec.msgpack.Encoder().encode
_decode_info = msgspec.msgpack.Decoder(WorkerInfo).decode
_decode_verify_output = msgspec.msgpack.Decoder(VerifyOutput | None).decode
_decode_draft_output = msgspec.msgpack.Decoder(DraftOutput).decode


class RemoteTensor:
    """A worker's drafts or hidden states, left on the device that made them."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor

    def __len__(self) -> int:
        return int(self.tensor.shape()[0])


def call_model(name: str, message: bytes, outputs: list[str], more_inputs: Sequence[Any] = ()) -> Any:
    """Returns the response. Any error that the model does not mark as recoverable raises `WorkerLostError`."""
    inputs = [pb_utils.Tensor("message", np.frombuffer(message, np.uint8)), *more_inputs]
    try:
        response = pb_utils.InferenceRequest(model_name=name, inputs=inputs, requested_output_names=outputs).exec()
    except pb_utils.TritonModelException as error:
        raise WorkerLostError(f"the {name} cannot be reached: {error}") from None
    if response.has_error():
        before, recoverable, after = response.error().message().partition(RECOVERABLE_PREFIX)
        if recoverable:
            raise WorkerError(f"the {name} failed: {after}")
        raise WorkerLostError(f"the {name} is lost: {before}")
    return response


class RemoteWorker:
    """The verifier or the drafter, as the engine calls it.

    `name` is its role and `model` its name in Triton. `timeout` is for `describe`, whose call has no command.
    """

    def __init__(self, name: str, model: str, auth_header: bytes, timeout: float) -> None:
        self.name, self.model, self.timeout = name, model, timeout
        self.watchdog = Watchdog(name)
        self.answered = time.monotonic()  # when its last call returned
        self.epoch = 0  # of the worker whose state the engine relies on
        self._auth_header = auth_header
        self._verify_outputs = ["reply"]
        self._lock = threading.Lock()  # so that a health check is not timed while it queues behind a long call

    def describe(self) -> WorkerInfo:
        info = _decode_info(_reply(self._call(None, (), ["reply"])))
        self.epoch = self.epoch or info.epoch
        self.watchdog.watch(info.pid)
        if info.hidden_state_spec:  # a repository that was exported without a draft head may not declare this output
            self._verify_outputs = ["reply", "features"]
        return info

    def verify(
        self, command: VerifyCommand, drafts: Sequence[RemoteTensor]
    ) -> tuple[VerifyOutput | None, RemoteTensor | None]:
        response = self._call(command, drafts, self._verify_outputs)
        tensor = pb_utils.get_output_tensor_by_name(response, "features")
        return _decode_verify_output(_reply(response)), None if tensor is None else RemoteTensor(tensor)

    def draft(self, command: DraftCommand, forwarded: Sequence[RemoteTensor]) -> tuple[DraftOutput, RemoteTensor]:
        response = self._call(command, forwarded, ["reply", "drafts"])
        drafts = RemoteTensor(pb_utils.get_output_tensor_by_name(response, "drafts"))
        return _decode_draft_output(_reply(response)), drafts

    def _call(self, command: Command | None, forwarded: Sequence[RemoteTensor], outputs: list[str]) -> Any:
        if command is not None:
            command.epoch = self.epoch
        # New tensors for each call: Triton keeps per-call state on them, and both workers may get the same drafts.
        # Capsules, since the values are ready: given a GPU tensor, Triton waits for a stream while it holds the GIL.
        tensors = [
            pb_utils.Tensor.from_dlpack(
                "features" if each.tensor.name() == "features" else f"drafts_{index}", each.tensor.to_dlpack()
            )
            for index, each in enumerate(forwarded)
        ]
        with self._lock, self.watchdog.timing(command.timeout if command else self.timeout):
            response = call_model(self.model, self._auth_header + _encode(command), outputs, tensors)
        self.answered = time.monotonic()
        return response


def _reply(response: Any) -> Any:
    return pb_utils.get_output_tensor_by_name(response, "reply").as_numpy()
