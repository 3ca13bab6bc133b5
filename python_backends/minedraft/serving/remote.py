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
class RemoteTensor:
    """A worker's drafts or features, left on whichever device made them."""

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
            batch.epoch = self._epoch
        # New tensors for each call: Triton keeps per-call state on them, and two threads may forward the same drafts.
        inputs = [pb_utils.Tensor("message", np.frombuffer(msgspec.msgpack.encode(batch), np.uint8))]
        for index, each in enumerate(forwarded):
            name = "features" if each.tensor.name() == "features" else f"drafts_{index}"
            inputs.append(pb_utils.Tensor.from_dlpack(name, each.tensor))
        try:
            response = pb_utils.InferenceRequest(
                model_name=self._name, inputs=inputs, requested_output_names=outputs
            ).exec()
        except pb_utils.TritonModelException as error:
            raise WorkerError(f"the {self._name} cannot be reached: {error}") from None
        if response.has_error():
            raise WorkerError(f"the {self._name} failed: {response.error().message()}")
        return response


def _output(response: Any, name: str) -> RemoteTensor:
    return RemoteTensor(pb_utils.get_output_tensor_by_name(response, name))


def _reply(response: Any, kind: type[Reply]) -> Reply:
    return msgspec.msgpack.decode(pb_utils.get_output_tensor_by_name(response, "reply").as_numpy(), type=kind)
