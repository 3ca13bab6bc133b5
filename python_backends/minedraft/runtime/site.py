"""Where a worker runs: its device, its kernels and its dtypes."""

import os
from dataclasses import dataclass

import msgspec
import torch

from minedraft import machine
from minedraft.errors import StartupError
from minedraft.runtime.kernels import Kernels
from minedraft.runtime.native.build import KernelsUnavailableError
from minedraft.runtime.native.kernels import best_kernels
from minedraft.runtime.ranks import Ranks
from minedraft.settings import WorkerSettings


@dataclass(frozen=True)
class Site:
    settings: WorkerSettings  # with a dtype that the kernels have
    drafting: bool
    device: torch.device
    kernels: Kernels
    graphs: bool
    threads: int = 1
    ranks: Ranks | None = None

    @property
    def role(self) -> str:
        return "drafter" if self.drafting else "verifier"


def find_site(settings: WorkerSettings, *, drafting: bool, ranks: Ranks | None = None) -> Site:
    placement = machine.Device.parse(settings.device)
    if placement.kind == "cpu":
        threads = machine.thread_count(placement.indices or machine.allowed_cores())
        threads = max(1, threads // settings.tensor_parallel_size)
        device, kernels = torch.device("cpu"), _cpu_kernels(threads)
    else:
        machine.check_ranks(placement, settings.tensor_parallel_size)
        # By torch and not by CUDA_VISIBLE_DEVICES: Triton passes device numbers between processes as they are.
        device = torch.device("cuda", placement.indices[ranks.rank if ranks else 0])
        if (device.index or 0) >= torch.cuda.device_count():
            raise StartupError(f"There is no GPU {device}: torch finds {torch.cuda.device_count()}.")
        torch.cuda.set_device(device)
        kernels, threads = _gpu_kernels(), 1
    if settings.dtype == "int8" and not drafting:
        raise StartupError("int8 would change the target's output; only the drafter may use it.")
    if drafting and settings.dtype in ("auto", "int8"):
        # Only the native kernels have int8, and a drafter's precision cannot change the output.
        settings = msgspec.structs.replace(settings, dtype="int8" if kernels.packs_weights else "auto")
    return Site(settings, drafting, device, kernels, kernels.static and not settings.enforce_eager, threads, ranks)


def _cpu_kernels(threads: int) -> Kernels:
    try:
        return best_kernels(threads)
    except KernelsUnavailableError as reason:
        return _fallback(str(reason))


def _gpu_kernels() -> Kernels:
    if os.environ.get("MINEDRAFT_KERNELS") == "torch":
        return _fallback("MINEDRAFT_KERNELS=torch")
    try:
        from minedraft.runtime.gpu.kernels import GpuKernels
    except ImportError as error:
        return _fallback(f"the `triton` package cannot be imported: {error}")
    return GpuKernels()


def _fallback(reason: str) -> Kernels:
    kernels = Kernels()
    kernels.description += f", which is slower ({reason})"
    return kernels
