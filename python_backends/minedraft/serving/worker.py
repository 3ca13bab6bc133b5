"""The `drafter` and `verifier` models."""

import logging
import os
import secrets
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
import triton_python_backend_utils as pb_utils

from minedraft import machine
from minedraft.errors import WorkerLostError
from minedraft.protocol import MAX_DRAFT_TENSORS, Batch
from minedraft.serving.credentials import Doorkeeper
from minedraft.serving.failures import SURVIVED, refusal_response
from minedraft.serving.reloading import being_reloaded
from minedraft.serving.startup import parameters_of, starting
from minedraft.settings import WorkerSettings, from_parameters

logger = logging.getLogger(__name__)

_decode = msgspec.msgpack.Decoder(Batch | None).decode
_FORWARDED = (*(f"drafts_{index}" for index in range(MAX_DRAFT_TENSORS)), "features")


class _WorkerModel:
    """`message` is the caller's credentials, then in MessagePack a `Batch`, or nil to ask for a description."""

    _output: str  # the tensor that it makes for the other worker

    def _load(self, settings: WorkerSettings) -> Any:
        raise NotImplementedError

    def _run(self, batch: Batch, forwarded: list[Any]) -> tuple[Any, Any]:
        raise NotImplementedError

    def initialize(self, args: Mapping[str, str]) -> None:
        self._epoch, self._door = secrets.randbits(63), Doorkeeper()
        self._failure: str | None = None  # after which it is of no more use
        with starting():
            settings = from_parameters(WorkerSettings, parameters_of(args))
            if args["model_instance_kind"] == "GPU":
                settings = msgspec.structs.replace(settings, device=f"cuda:{args['model_instance_device_id']}")
            device = machine.Device.parse(settings.device)
            if device.kind == "cpu" and device.indices:
                machine.check_cores(device)
                machine.keep_to_cores(device.indices)

            import torch.utils.dlpack

            torch.set_num_threads(machine.thread_count(machine.allowed_cores()))
            self._worker = self._load(settings)
            torch.set_num_threads(self._worker.describe().torch_threads)
            self._to_host = settings.transport == "host"
            self._from_dlpack = torch.utils.dlpack.from_dlpack

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._respond(request) for request in requests]

    def finalize(self) -> None:
        self._door.take_leave(self._epoch)

    def _respond(self, request: Any) -> Any:
        message = self._door.opened(pb_utils.get_input_tensor_by_name(request, "message").as_numpy().data)
        if message is None:
            return refusal_response()
        try:
            batch = _decode(message)
            if self._failure or (batch and batch.epoch != self._epoch):
                return _error(self._failure or "it was reloaded, and its KV is gone")
            # Views of buffers that Triton takes back with the request, so a worker waits for its device.
            tensors = (pb_utils.get_input_tensor_by_name(request, name) for name in _FORWARDED)
            forwarded = [self._from_dlpack(tensor.to_dlpack()) for tensor in tensors if tensor is not None]
            made = None
            if batch is None:
                reply = msgspec.structs.replace(self._worker.describe(), epoch=self._epoch, pid=os.getpid())
            else:
                reply, made = self._run(batch, forwarded)
            outputs = [pb_utils.Tensor("reply", np.frombuffer(msgspec.msgpack.encode(reply), np.uint8))]
            if made is not None:
                # The tensor itself and not a capsule, so that Triton waits for its stream. It does that on the
                # current device, which is this worker's.
                outputs.append(pb_utils.Tensor.from_dlpack(self._output, made.cpu() if self._to_host else made))
            return pb_utils.InferenceResponse(outputs)
        except Exception as error:
            logger.exception("a call failed")
            text = f"{type(error).__name__}: {error}"
            if isinstance(error, WorkerLostError) or not self._device_works():
                self._failure = text
            return _error(self._failure or SURVIVED + text)

    def _device_works(self) -> bool:
        """After some CUDA errors, every later call fails."""
        import torch

        try:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
        except RuntimeError:
            return False
        return True


def _error(text: str) -> Any:
    return pb_utils.InferenceResponse(error=pb_utils.TritonError(text))


class DrafterModel(_WorkerModel):
    _output = "drafts"

    def initialize(self, args: Mapping[str, str]) -> None:
        try:
            super().initialize(args)
        except Exception as error:
            # A load that fails would leave the server unready, and through BLS it can crash 2.51.
            if not being_reloaded():
                raise
            self._failure = f"it could not be loaded: {error}"

    def _load(self, settings: WorkerSettings) -> Any:
        from minedraft.drafters.loading import load_drafter
        from minedraft.workers.drafter import DrafterWorker

        return DrafterWorker(load_drafter(settings))

    def _run(self, batch: Batch, forwarded: list[Any]) -> tuple[Any, Any]:
        return self._worker.draft(batch, forwarded)  # type: ignore[no-any-return]


class VerifierModel(_WorkerModel):
    _output = "features"

    def _load(self, settings: WorkerSettings) -> Any:
        from minedraft.runtime.loading import load_model
        from minedraft.workers.verifier import VerifierWorker

        return VerifierWorker(load_model(settings))

    def _run(self, batch: Batch, forwarded: list[Any]) -> tuple[Any, Any]:
        return self._worker.verify(batch, forwarded)  # type: ignore[no-any-return]

    def finalize(self) -> None:
        super().finalize()
        self._worker.close()
