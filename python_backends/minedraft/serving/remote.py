"""The internal models as the orchestrator sees them: BLS calls."""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
import numpy as np
import triton_python_backend_utils as pb_utils

from minedraft.errors import WorkerError, WorkerLostError
from minedraft.protocol import Batch, Proposal, Verdict, WorkerInfo
from minedraft.serving.failures import SURVIVED
from minedraft.serving.watchdog import Watchdog

Reply = TypeVar("Reply")


@dataclass(frozen=True)
class RemoteTensor:
    """A worker's drafts or features, left on whichever device made them."""

    tensor: Any

    def __len__(self) -> int:
        return int(self.tensor.shape()[0])


def call_model(name: str, message: bytes, outputs: list[str], more_inputs: Sequence[Any] = ()) -> Any:
    """Any failure but one that the model itself reports as survived means that it is lost."""
    inputs = [pb_utils.Tensor("message", np.frombuffer(message, np.uint8)), *more_inputs]
    try:
        response = pb_utils.InferenceRequest(model_name=name, inputs=inputs, requested_output_names=outputs).exec()
    except pb_utils.TritonModelException as error:
        raise WorkerLostError(f"the {name} cannot be reached: {error}") from None
    if response.has_error():
        before, survived, after = response.error().message().partition(SURVIVED)
        raise (
            WorkerError(f"the {name} failed: {after}") if survived else WorkerLostError(f"the {name} is lost: {before}")
        )
    return response


class RemoteWorker:
    """`header` is the orchestrator's credentials, and `timeout` is for calls that bring none."""

    def __init__(self, name: str, header: bytes, timeout: float) -> None:
        self.name = name
        self.watchdog = Watchdog(name)
        self.answered = time.monotonic()
        self.epoch = 0  # of the KV that the engine counts on
        self._header, self.timeout = header, timeout
        self._one_call = threading.Lock()  # or a check would be timed while it queues behind a long pass

    def describe(self) -> WorkerInfo:
        info = _reply(self._call(None, (), ["reply"]), WorkerInfo)
        self.epoch = self.epoch or info.epoch
        self.watchdog.watch(info.pid)
        return info

    def verify(self, batch: Batch, drafts: Sequence[RemoteTensor]) -> tuple[Verdict, RemoteTensor | None]:
        # A repository exported without a head may not declare the features.
        wanted = any(row.keep_features for row in batch.rows)
        response = self._call(batch, drafts, ["reply", "features"] if wanted else ["reply"])
        return _reply(response, Verdict), _output(response, "features") if wanted else None

    def draft(self, batch: Batch, forwarded: Sequence[RemoteTensor]) -> tuple[Proposal, RemoteTensor]:
        response = self._call(batch, forwarded, ["reply", "drafts"])
        return _reply(response, Proposal), _output(response, "drafts")

    def _call(self, batch: Batch | None, forwarded: Sequence[RemoteTensor], outputs: list[str]) -> Any:
        if batch is not None:
            batch.epoch = self.epoch
        # New tensors for each call: Triton keeps per-call state on them, and two threads may forward the same drafts.
        tensors = [
            pb_utils.Tensor.from_dlpack(
                "features" if each.tensor.name() == "features" else f"drafts_{index}", each.tensor
            )
            for index, each in enumerate(forwarded)
        ]
        with self._one_call, self.watchdog.timing(batch.timeout if batch else self.timeout):
            response = call_model(self.name, self._header + msgspec.msgpack.encode(batch), outputs, tensors)
        self.answered = time.monotonic()
        return response


def _output(response: Any, name: str) -> RemoteTensor:
    return RemoteTensor(pb_utils.get_output_tensor_by_name(response, name))


def _reply(response: Any, kind: type[Reply]) -> Reply:
    return msgspec.msgpack.decode(pb_utils.get_output_tensor_by_name(response, "reply").as_numpy(), type=kind)
