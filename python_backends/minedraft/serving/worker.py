"""The `drafter` and `verifier` models."""

import logging
import secrets
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
import triton_python_backend_utils as pb_utils

from minedraft import machine
from minedraft.errors import WorkerError
from minedraft.protocol import MAX_DRAFT_TENSORS, Batch
from minedraft.serving.startup import parameters_of, starting
from minedraft.settings import WorkerSettings, from_parameters

logger = logging.getLogger(__name__)

_decode = msgspec.msgpack.Decoder(Batch | None).decode


class _WorkerModel:
    """`message` is a `Batch` in MessagePack, or nil to ask for the worker's description."""

    drafting: bool
    _worker: Any

    def initialize(self, args: Mapping[str, str]) -> None:
        with starting():
            settings = from_parameters(WorkerSettings, parameters_of(args))
            if args["model_instance_kind"] == "GPU":
                settings = msgspec.structs.replace(settings, device=f"cuda:{args['model_instance_device_id']}")
            device = machine.Device.parse(settings.device)
            if device.kind == "cpu" and device.indices:
                machine.check_cores(device)
                machine.keep_to_cores(device.indices)

            import torch.utils.dlpack

            from minedraft.runtime.fused import FusedForward
            from minedraft.runtime.loading import load_model
            from minedraft.workers.drafter import DrafterWorker
            from minedraft.workers.verifier import VerifierWorker

            torch.set_num_threads(machine.thread_count(machine.allowed_cores()))
            if device.kind == "cuda":
                torch.cuda.set_device(device.indices[0])
            model = load_model(settings, drafting=self.drafting)
            if isinstance(model.forward, FusedForward):
                torch.set_num_threads(1)  # what is left for torch costs less than waking a thread
            self._worker = DrafterWorker(model) if self.drafting else VerifierWorker(model)
            self._epoch = secrets.randbits(63)
            self._from_dlpack = torch.utils.dlpack.from_dlpack

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._respond(request) for request in requests]

    def _respond(self, request: Any) -> Any:
        try:
            batch = _decode(pb_utils.get_input_tensor_by_name(request, "message").as_numpy())
            forwarded = (pb_utils.get_input_tensor_by_name(request, f"drafts_{i}") for i in range(MAX_DRAFT_TENSORS))
            drafts = [self._from_dlpack(tensor.to_dlpack()) for tensor in forwarded if tensor is not None]
            outputs = []
            if batch is None:
                reply = msgspec.structs.replace(self._worker.describe(), epoch=self._epoch)
            elif batch.epoch != self._epoch:
                raise WorkerError("it was reloaded and has lost its KV; reload the orchestrator too")
            elif self.drafting:
                reply, made = self._worker.draft(batch, drafts)
                # The tensor itself and not a capsule, so that Triton waits for its stream.
                outputs.append(pb_utils.Tensor.from_dlpack("drafts", made))
            else:
                reply = self._worker.verify(batch, drafts)
            outputs.append(pb_utils.Tensor("reply", np.frombuffer(msgspec.msgpack.encode(reply), np.uint8)))
            return pb_utils.InferenceResponse(outputs)
        except Exception as error:
            logger.exception("a call failed")
            return pb_utils.InferenceResponse(error=pb_utils.TritonError(f"{type(error).__name__}: {error}"))


class DrafterModel(_WorkerModel):
    drafting = True


class VerifierModel(_WorkerModel):
    drafting = False
