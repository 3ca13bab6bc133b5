"""The workers as the orchestrator sees them: BLS calls."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
import numpy as np
import triton_python_backend_utils as pb_utils

from minedraft.errors import WorkerError
from minedraft.protocol import Batch, Proposal, Verdict, WorkerInfo

Reply = TypeVar("Reply")


@dataclass(frozen=True)
class RemoteDrafts:
    """The drafter's output, left on whichever device made it."""

    tensor: Any

    def __len__(self) -> int:
        return int(self.tensor.shape()[0])


class RemoteWorker:
    def __init__(self, name: str) -> None:
        self._name = name
        self._epoch = 0

    def describe(self) -> WorkerInfo:
        info = _reply(self._call(None, (), ["reply"]), WorkerInfo)
        self._epoch = info.epoch
        return info

    def verify(self, batch: Batch, drafts: Sequence[RemoteDrafts]) -> Verdict:
        return _reply(self._call(batch, drafts, ["reply"]), Verdict)

    def draft(self, batch: Batch, drafts: Sequence[RemoteDrafts]) -> tuple[Proposal, RemoteDrafts]:
        response = self._call(batch, drafts, ["reply", "drafts"])
        return _reply(response, Proposal), RemoteDrafts(pb_utils.get_output_tensor_by_name(response, "drafts"))

    def _call(self, batch: Batch | None, drafts: Sequence[RemoteDrafts], outputs: list[str]) -> Any:
        if batch is not None:
            batch.epoch = self._epoch
        # New tensors for each call: Triton keeps per-call state on them, and two threads may forward the same drafts.
        inputs = [pb_utils.Tensor("message", np.frombuffer(msgspec.msgpack.encode(batch), np.uint8))]
        inputs += (pb_utils.Tensor.from_dlpack(f"drafts_{index}", each.tensor) for index, each in enumerate(drafts))
        try:
            response = pb_utils.InferenceRequest(
                model_name=self._name, inputs=inputs, requested_output_names=outputs
            ).exec()
        except pb_utils.TritonModelException as error:
            raise WorkerError(f"the {self._name} cannot be reached: {error}") from None
        if response.has_error():
            raise WorkerError(f"the {self._name} failed: {response.error().message()}")
        return response


def _reply(response: Any, kind: type[Reply]) -> Reply:
    return msgspec.msgpack.decode(pb_utils.get_output_tensor_by_name(response, "reply").as_numpy(), type=kind)
