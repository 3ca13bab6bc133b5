"""Compiles Triton kernels as a launch would specialise them, for GPUs that need not be present."""

import json
import os
import re
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction


class StubDriver(NamedTuple):
    """What Triton asks of a driver until it loads a binary."""

    target: GPUTarget
    max_shared_mem: int
    multiprocessor_count: int

    @property
    def utils(self):
        return self

    def get_device_properties(self, _device):
        return self._asdict()

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return self.target.arch  # Triton keeps compiled kernels by device

    def get_current_stream(self, _device):
        return 0


GPUS = {
    "sm_80": StubDriver(GPUTarget("cuda", 80, 32), 163 << 10, 108),
    "sm_90": StubDriver(GPUTarget("cuda", 90, 32), 227 << 10, 132),
    "gfx942": StubDriver(GPUTarget("hip", "gfx942", 64), 64 << 10, 304),
}


def assert_kernels_compile(launch, *modules, gpus=tuple(GPUS)):
    """Asserts that every `*_kernel` of `modules` compiles, fits in shared memory and spills no registers.

    `launch` is a top-level function that calls the launchers on CPU tensors. It runs once for each GPU, in a process
    without the interpreter, where a launch compiles and does nothing else. Returns a dict for each variant.
    """
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    command = [sys.executable, "-m", __name__, launch.__code__.co_filename, launch.__name__, *gpus]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-4000:]
    variants = json.loads(result.stdout.splitlines()[-1])
    kernels = {name for module in modules for name in vars(module) if name.endswith("_kernel")}
    assert {(each["kernel"], each["gpu"]) for each in variants} >= {(name, gpu) for name in kernels for gpu in gpus}
    for each in variants:
        assert not each["spilled_bytes"] and each["shared"] <= GPUS[each["gpu"]].max_shared_mem, each
    return variants


def compile_launches(launch, gpu):
    """Calls `launch` with a stub driver for `gpu`, and returns the distinct compiled kernels."""
    compiled, run = {}, JITFunction.run

    def compile_only(function, *arguments, grid, warmup, **options):
        kernel = run(function, *arguments, grid=grid, warmup=True, **options)
        compiled[kernel.hash] = kernel

    triton.runtime.driver.set_active(GPUS[gpu])
    JITFunction.run = compile_only
    try:
        launch()
    finally:
        JITFunction.run = run
    return list(compiled.values())


def describe(kernel):
    """A compiled kernel's constants, resources and matrix instructions."""
    if "amdgcn" in kernel.asm:
        assembly = kernel.asm["amdgcn"]
        usage, patterns = assembly, (r"\.vgpr_count:\s+(\d+)", r"\.private_segment_fixed_size:\s+(\d+)")
    else:
        assembly, patterns = kernel.asm["ptx"], (r"REG:(\d+)", r"STACK:(\d+)")
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            Path(cubin.name).write_bytes(kernel.asm["cubin"])
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    registers, spilled_bytes = (int(re.search(pattern, usage)[1]) for pattern in patterns)
    names = kernel.src.fn.arg_names
    return {
        "kernel": kernel.name,
        "constants": {names[path[0]]: str(value) for path, value in kernel.src.constants.items()},
        "shared": kernel.metadata.shared,
        "registers": registers,
        "spilled_bytes": spilled_bytes,
        "matrix_instructions": sorted(set(re.findall(r"\b(?:wgmma\.mma_async|mma\.sync|v_mfma)\S*", assembly))),
        # How each matrix product's result is divided between warps, as [along its rows, along its columns].
        "warps": re.findall(r"#ttg\.(?:nvidia_mma|amd_mfma)<.*?warpsPerCTA = (\[.*?\])", kernel.asm["ttgir"]),
    }


if __name__ == "__main__":
    path, function_name, *gpu_names = sys.argv[1:]
    function = runpy.run_path(path)[function_name]
    print(json.dumps([{"gpu": gpu, **describe(each)} for gpu in gpu_names for each in compile_launches(function, gpu)]))
