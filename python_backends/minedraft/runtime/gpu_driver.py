"""What this machine's GPU driver can do. Nothing here creates a context on a GPU."""

import ctypes
import os
import platform
import re
from pathlib import Path

from minedraft.errors import StartupError

_MPS_ENABLED = 133  # CU_DEVICE_ATTRIBUTE_MPS_ENABLED, from CUDA 12.3
_AMD_DEVICES = ("/dev/kfd", "/dev/dxg")  # on Linux, and on WSL 2
_FIRST_DRIVER = {12: 525, 13: 580}  # by CUDA's major version


def is_rocm() -> bool:
    """Whether torch's `cuda` devices are AMD's."""
    import torch

    return torch.version.hip is not None


def has_driver() -> bool:
    """Whether this process can reach NVIDIA's or AMD's driver. Without one, torch finds no GPU."""
    return bool(_load("libcuda.so.1")) or any(map(os.path.exists, _AMD_DEVICES))


def driver_library() -> Path | None:
    """The file that torch loads as NVIDIA's driver, or None without one."""
    if _load("libcuda.so.1") is None:
        return None
    found = re.search(rb" (/.*/libcuda\.so[.\d]*)$", Path("/proc/self/maps").read_bytes(), re.MULTILINE)
    return Path(os.fsdecode(found[1])) if found else None


def check_driver_version(torch_cuda: str | None) -> None:
    """Raises if NVIDIA's driver is too old for a torch that was built for CUDA `torch_cuda`."""
    driver, version = _load("libcuda.so.1"), ctypes.c_int()
    if not torch_cuda or driver is None or driver.cuDriverGetVersion(ctypes.byref(version)):
        return
    needed = int(torch_cuda.partition(".")[0])
    if version.value // 1000 < needed:
        driver_name = f"driver {_FIRST_DRIVER[needed]} or later" if needed in _FIRST_DRIVER else "a newer driver"
        raise StartupError(
            f"This torch is built for CUDA {torch_cuda}, and NVIDIA's driver supports only CUDA "
            f"{version.value // 1000}.{version.value % 1000 // 10}. Install {driver_name}, or a torch for that CUDA."
        )


def why_no_gpu_tensors(library: str = "libcuda.so") -> str | None:
    """Why Triton cannot pass GPU tensors between its processes here, or None if it can.

    Its Python backend opens the driver only as `libcuda.so`, and crashes on the first GPU tensor if that fails.
    """
    if is_rocm():
        return "Triton does not take ROCm tensors"
    if "microsoft" in platform.release().lower():
        return "CUDA IPC does not work on WSL 2"
    return None if _load(library) else f"{library} cannot be loaded"


def runs_processes_concurrently(gpu: int) -> bool:
    """Whether kernels of two processes can overlap on this GPU. On NVIDIA's they take turns, unless MPS runs."""
    if is_rocm():
        return True
    driver, device, enabled = _load("libcuda.so.1"), ctypes.c_int(), ctypes.c_int()
    if driver is None or driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), gpu):
        return False
    return not driver.cuDeviceGetAttribute(ctypes.byref(enabled), _MPS_ENABLED, device) and bool(enabled.value)


def _load(name: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(name)
    except OSError:
        return None
