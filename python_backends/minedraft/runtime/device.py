"""Selects a worker's device and backend."""

import logging
import os
from dataclasses import dataclass

import torch

from minedraft import machine
from minedraft.checkpoints import sizing
from minedraft.errors import StartupError
from minedraft.runtime.backends.base import Backend
from minedraft.runtime.backends.cpu.abi import has_slabs
from minedraft.runtime.backends.cpu.backend import best_cpu_backend
from minedraft.runtime.backends.cpu.build import KernelsUnavailableError
from minedraft.runtime.backends.reference import torch_backend
from minedraft.runtime.distributed.group import TensorParallelGroup
from minedraft.settings import WorkerSettings

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DeviceContext:
    """Where and how one worker runs."""

    settings: WorkerSettings  # with a drafter's dtype and quantization resolved to what the backend supports
    drafting: bool
    device: torch.device
    backend: Backend
    graphs: bool  # whether to capture CUDA graphs
    threads: int = 1
    ranks: TensorParallelGroup | None = None

    @property
    def role(self) -> str:
        return "drafter" if self.drafting else "verifier"

    @property
    def packed_bits(self) -> int | None:
        """The size of a bfloat16 weight of a linear layer once the native CPU kernels repack it. None without them."""
        library = self.backend.cpu_library
        return None if library is None else 12 if has_slabs(library.functions) else 16


def init_device(settings: WorkerSettings, *, drafting: bool, ranks: TensorParallelGroup | None = None) -> DeviceContext:
    """Makes the worker's device current, and chooses its backend and thread count."""
    placement = machine.Device.parse(settings.device)
    if placement.kind == "cpu":
        threads = machine.thread_count(placement.indices or machine.allowed_cores())
        threads = max(1, threads // settings.tensor_parallel_size)
        device = torch.device("cpu")
    else:
        machine.check_ranks(placement, settings.tensor_parallel_size)
        # Not selected by CUDA_VISIBLE_DEVICES: Triton passes device indices between processes, so all must agree.
        device = torch.device("cuda", placement.indices[ranks.rank if ranks else 0])
        if (device.index or 0) >= torch.cuda.device_count():
            raise StartupError(f"There is no GPU {device}: torch finds {torch.cuda.device_count()}.")
        torch.cuda.set_device(device)
        threads = 1
    return _make_context(settings, drafting, device, _select_backend(settings, device, threads), threads, ranks)


def plan_device(settings: WorkerSettings, *, drafting: bool) -> DeviceContext:
    """What `init_device` would choose, for decisions that need no weights. It neither needs nor touches the device."""
    device = torch.device(machine.Device.parse(settings.device).kind)
    backend = _select_backend(settings, device, 1) if device.type == "cpu" else torch_backend("GPU kernels")
    return _make_context(settings, drafting, device, backend)


def _make_context(
    settings: WorkerSettings,
    drafting: bool,
    device: torch.device,
    backend: Backend,
    threads: int = 1,
    ranks: TensorParallelGroup | None = None,
) -> DeviceContext:
    if drafting:
        settings = sizing.drafter_precision(settings, native=backend.packs_weights)
    else:
        _check_target_precision(settings, backend)
    graphs = backend.supports_graphs and not settings.enforce_eager
    return DeviceContext(settings, drafting, device, backend, graphs, threads, ranks)


def _check_target_precision(settings: WorkerSettings, backend: Backend) -> None:
    if settings.dtype in ("int8", "int4"):
        raise StartupError(
            f"{settings.dtype} would change the target's output, so as a dtype only the drafter may use it. "
            f"To quantise the target, pass --quantization {settings.dtype}."
        )
    if settings.vocab_size:
        raise StartupError("vocab_size would change the target's output; only the drafter may use it.")
    if settings.quantization and not backend.packs_weights:
        raise StartupError(
            f"--quantization needs the native CPU kernels, and the verifier runs on {backend.description}."
        )


def _select_backend(settings: WorkerSettings, device: torch.device, threads: int) -> Backend:
    """Returns the device's kernels, or plain torch if they are unavailable or MINEDRAFT_KERNELS=torch."""
    if os.environ.get("MINEDRAFT_KERNELS") == "torch":
        return torch_backend("plain torch, which is slower (MINEDRAFT_KERNELS=torch)")
    try:
        return best_cpu_backend(threads) if device.type == "cpu" else _gpu_backend(settings, device)
    except KernelsUnavailableError as error:
        logger.warning(
            "WARNING: running on plain torch, which is much slower than the kernels, because %s. %s "
            "To use plain torch without this warning, set MINEDRAFT_KERNELS=torch.",
            *(error, error.remedy),
        )
        return torch_backend(f"plain torch, which is slower ({error})")


def _gpu_backend(settings: WorkerSettings, device: torch.device) -> Backend:
    try:
        from minedraft.runtime.backends.cuda.backend import triton_backend
        from minedraft.runtime.backends.cuda.toolchain import check_toolchain
    except ImportError as error:
        remedy = "Install the version of `triton` that this build of torch requires, and restart."
        raise KernelsUnavailableError(f"the `triton` package cannot be imported: {error}", remedy) from error
    check_toolchain(device)
    return triton_backend(batch_invariant=settings.batch_invariant, attention_backend=settings.attention_backend)
