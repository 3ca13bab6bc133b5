"""Checks at start-up that Triton can build and launch a kernel on this machine."""

import torch
import triton
import triton.language as tl

from minedraft.runtime.backends.cpu.build import KernelsUnavailableError

_REMEDY = (
    "Triton builds a small Python extension to launch each kernel, so it needs a C compiler (gcc, clang, or the one "
    "in CC), Python.h (the python3-dev package) and a writable TRITON_CACHE_DIR. Provide them, and restart."
)


@triton.jit
def launch_test_kernel(out):
    tl.store(out, 1)


def check_toolchain(device: torch.device) -> None:
    """Launches a trivial kernel, and raises `KernelsUnavailableError` if that fails."""
    out = torch.zeros(1, dtype=torch.int32, device=device)
    try:
        launch_test_kernel[(1,)](out)
    except Exception as error:  # the type depends on the tool that failed and on Triton's version
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise KernelsUnavailableError(f"Triton cannot launch a kernel: {reason}", _REMEDY) from error
