"""The `drafter` and `verifier` models."""

import contextlib
import gc
import logging
import os
import secrets
import threading
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import numpy as np
import triton_python_backend_utils as pb_utils

from minedraft import machine
from minedraft.errors import WorkerLostError
from minedraft.protocol import MAX_DRAFT_TENSORS, DraftCommand, VerifyCommand
from minedraft.serving import compat
from minedraft.serving.auth import CallerAuth
from minedraft.serving.errors import RECOVERABLE_PREFIX, refusal_response
from minedraft.serving.startup import parameters_of, starting
from minedraft.settings import WorkerSettings, from_parameters

logger = logging.getLogger(__name__)

_encode = msgspec.msgpack.Encoder().encode
_FORWARDED = (*(f"drafts_{index}" for index in range(MAX_DRAFT_TENSORS)), "features")


class _WorkerModel:
    """`message` holds the caller's credentials, then a command in MessagePack, or nil to ask for `WorkerInfo`."""

    _output_name: str  # of the tensor that it makes for the other worker
    _decode: Callable[[memoryview], Any]
    _unindexed: WorkerSettings | None = None  # the target, until its tokens are indexed for grammars

    def _load(self, settings: WorkerSettings) -> Any:
        raise NotImplementedError

    def _run(self, command: Any, forwarded: list[Any]) -> tuple[Any, Any]:
        raise NotImplementedError

    def initialize(self, args: Mapping[str, str]) -> None:
        self._epoch, self._auth = secrets.randbits(63), CallerAuth()
        self._fatal_error: str | None = None  # once set, every call fails with it
        with starting():
            settings = from_parameters(WorkerSettings, parameters_of(args))
            if args["model_instance_kind"] == "GPU":
                settings = msgspec.structs.replace(settings, device=f"cuda:{args['model_instance_device_id']}")
            device = machine.Device.parse(settings.device)
            if device.kind == "cpu" and device.indices:
                machine.check_cores(device)
                machine.pin_to_cores(device.indices)

            import torch.utils.dlpack

            from minedraft.runtime.gpu_driver import why_no_gpu_tensors

            if device.kind == "cuda" and settings.transport == "device" and (reason := why_no_gpu_tensors()):
                logger.warning("sending tensors through host memory, because %s", reason)
                settings = msgspec.structs.replace(settings, transport="host")
            torch.set_num_threads(machine.thread_count(machine.allowed_cores()))
            self._worker = self._load(settings)
            torch.set_num_threads(self._worker.describe().torch_threads)
            self._dlpack: Any = torch.utils.dlpack

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._respond(request) for request in requests]

    def finalize(self) -> None:
        self._auth.record_unload(self._epoch)

    def _start_indexing(self) -> None:
        """The orchestrator builds its own index once it has `WorkerInfo`, so the two are built at the same time."""
        target, self._unindexed = self._unindexed, None
        if target:
            threading.Thread(target=_prepare_grammars, args=(target,), name="minedraft-index", daemon=True).start()

    def _respond(self, request: Any) -> Any:
        inputs = {tensor.name(): tensor for tensor in request.inputs()}
        message = self._auth.authenticate(inputs["message"].as_numpy().data)
        if message is None:
            return refusal_response()
        try:
            command = self._decode(message)
            if self._fatal_error or (command and command.epoch != self._epoch):
                return _error(self._fatal_error or "it was reloaded, and its KV is gone")
            reply: Any
            if command is None:
                info = self._worker.describe()
                reply, tensor = msgspec.structs.replace(info, epoch=self._epoch, pid=os.getpid()), None
                self._start_indexing()
            else:
                # These are views of buffers that Triton takes back when the call returns.
                forwarded = [
                    self._dlpack.from_dlpack(inputs[name].to_dlpack()) for name in _FORWARDED if name in inputs
                ]
                reply, tensor = self._run(command, forwarded)
            outputs = [pb_utils.Tensor("reply", np.frombuffer(_encode(reply), np.uint8))]
            if tensor is not None:
                # The worker has waited for its values. Given a tensor and not a capsule, Triton would wait again.
                outputs.append(pb_utils.Tensor.from_dlpack(self._output_name, self._dlpack.to_dlpack(tensor)))
            return pb_utils.InferenceResponse(outputs)
        except Exception as error:
            logger.exception("a call failed")
            text = f"{type(error).__name__}: {error}"
            if isinstance(error, WorkerLostError) or not _device_works():
                self._fatal_error = text
            return _error(self._fatal_error or RECOVERABLE_PREFIX + text)


def _prepare_grammars(target: WorkerSettings) -> None:
    """Indexes the target's tokens now, or the first request with a grammar would stop every stream for a second."""
    from minedraft.checkpoints.workers import read_model
    from minedraft.sampling.grammar_cache import token_index

    with contextlib.suppress(Exception):  # a tokenizer that llguidance cannot read fails only such requests
        checkpoint = read_model(target, weights=False)
        token_index(str(checkpoint.folder), checkpoint.architecture.vocab_size)


def _device_works() -> bool:
    """Returns False after a CUDA error that makes every later call fail."""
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
    _output_name = "drafts"
    _decode = msgspec.msgpack.Decoder(DraftCommand | None).decode

    def initialize(self, args: Mapping[str, str]) -> None:
        try:
            super().initialize(args)
        except Exception as error:
            if not compat.being_reloaded(args["model_name"]):
                raise
            self._fatal_error = f"it could not be loaded: {error}"

    def _load(self, settings: WorkerSettings) -> Any:
        from minedraft.drafters.loader import load_drafter
        from minedraft.workers.drafter import DrafterWorker

        gc.freeze()  # so that the collection that ends a load skips the imported modules
        self._unindexed = None if settings.method == "ngram" else settings.partner
        return DrafterWorker(load_drafter(settings), to_host=settings.transport == "host")

    def _run(self, command: Any, forwarded: list[Any]) -> tuple[Any, Any]:
        return self._worker.draft(command, forwarded)  # type: ignore[no-any-return]


class VerifierModel(_WorkerModel):
    _output_name = "features"
    _decode = msgspec.msgpack.Decoder(VerifyCommand | None).decode

    def _load(self, settings: WorkerSettings) -> Any:
        from minedraft.runtime.loader import load_model
        from minedraft.workers.verifier import VerifierWorker

        gc.freeze()  # so that the collection that ends a load skips the imported modules
        self._unindexed = settings
        return VerifierWorker(load_model(settings), to_host=settings.transport == "host")

    def _run(self, command: Any, forwarded: list[Any]) -> tuple[Any, Any]:
        return self._worker.verify(command, forwarded)  # type: ignore[no-any-return]

    def finalize(self) -> None:
        super().finalize()
        self._worker.close()
