"""The properties of the current GPU that the kernels are tuned by."""

import functools
from typing import Any, NamedTuple

import triton


class Gpu(NamedTuple):
    capability: int  # NVIDIA's compute capability, such as 90; 0 on AMD
    shared_memory: int  # bytes for one program
    multiprocessors: int

    @property
    def is_amd(self) -> bool:
        return self.capability == 0

    @property
    def dot_options(self) -> dict[str, int]:
        """Launch options for a kernel with `tl.dot`. On AMD, Triton would choose the instruction by the tile's size."""
        return {"matrix_instr_nonkdim": 16} if self.is_amd else {}


_H100 = Gpu(90, 227 << 10, 132)


def current_gpu() -> Gpu:
    """The GPU that a launch goes to. Triton's interpreter has none, and gets an H100's tuning."""
    if triton.knobs.runtime.interpret:
        return _H100
    driver = triton.runtime.driver.active
    return _describe(driver, driver.get_current_device())


@functools.cache
def _describe(driver: Any, device: int) -> Gpu:
    target, properties = driver.get_current_target(), driver.utils.get_device_properties(device)
    capability = target.arch if target.backend == "cuda" else 0
    return Gpu(capability, properties["max_shared_mem"], properties["multiprocessor_count"])
