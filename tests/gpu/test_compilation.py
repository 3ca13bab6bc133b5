"""The kernels of the model's forward compile for three GPUs, in the variants that real models launch."""

import os
import re
import subprocess
import sys

import pytest
import torch

from minedraft.runtime.backends.cuda import attention, kv_write, linear, linear_tma, rowwise, toolchain
from support.compiling import GPUS, assert_kernels_compile

pytestmark = pytest.mark.slow


def empty(*shape):
    """Nothing touches its memory, so it costs nothing however large it is."""
    return torch.empty(shape, dtype=torch.bfloat16)


def attend(tokens, group, head_dim, softcap=0.0, bounded=False):
    cache, ints = empty(70_000 * 128 // head_dim, 8, 16, head_dim), torch.zeros(tokens, dtype=torch.int32)
    tables = torch.zeros(1, 2560, dtype=torch.int32)
    queries = empty(tokens, 8 * group * head_dim)
    attention.attend(queries, cache, cache, ints, ints if bounded else None, ints[:2], tables, 0, 0.1, softcap)
    return cache, cache, ints, ints, tables


def launch_forward():
    """Qwen3-8B's shapes and a narrow weight in decode and prefill, Gemma's widest heads, and DeepSeek's latent."""
    for tokens in (1, 32, 64, 256, 4096):
        for outputs, inputs in ((4096, 12288), (24576, 4096), (512, 4096)):
            linear.linear(empty(tokens, inputs), empty(outputs, inputs), None, linear.new_arrivals("cpu"))
    attend(6, group=8, head_dim=512, softcap=30.0, bounded=True)
    attend(4096, group=4, head_dim=128)
    destination = attend(6, group=4, head_dim=128)
    kv_write.store(empty(6, 1024), empty(6, 1024), *destination)
    kv_write.store_latent(empty(6, 576), 512, empty(70_000, 1, 16, 576).transpose(2, 3), *destination[2:])
    kv_write.rotate_and_store(
        empty(6, 48, 128), *destination, empty(6, 128), empty(6, 128), empty(128), empty(128), 1e-6, False
    )
    rowwise.add_rms_norm(empty(6, 4096), empty(6, 4096), empty(4096), 1e-6)
    rowwise.rms_norm(empty(6, 32, 128), None, 1e-6, 0.0)
    rowwise.silu_and_mul(empty(6, 24576))
    toolchain.check_toolchain(torch.device("cpu"))


@pytest.mark.parametrize("gpu", GPUS)
def test_every_kernel_compiles_for_a_gpu_and_each_tile_sums_in_the_same_order(gpu):
    modules = attention, kv_write, linear, rowwise, toolchain, *[linear_tma] * (gpu == "sm_90")
    variants = assert_kernels_compile(launch_forward, *modules, gpus=[gpu])
    products = [each for each in variants if each["kernel"] in ("linear_kernel", "linear_tma_kernel")]
    attentions = [
        each for each in variants if each["kernel"] == "attend_kernel" and each["constants"]["HEAD_DIM"] == "128"
    ]
    constants = [each["constants"] for each in products if each["kernel"] == "linear_kernel"]
    assert len({(each["TILE_OUTPUTS"], each["TILE_TOKENS"]) for each in constants}) >= 3
    for group in (products, attentions):
        # The n of wgmma's shape is only how many columns it computes at once.
        names = {re.sub(r"m64n\d+k", "m64k", name) for each in group for name in each["matrix_instructions"]}
        assert len(names) == 1, names
    if len(attentions) > 1:  # prefill has a tile of its own, so no row may be divided between warps
        assert all(warps.endswith(", 1]") for each in attentions for warps in each["warps"])
    if gpu == "sm_90":  # the TMA kernel's tile is in its arguments' types, and each takes another amount of memory
        assert len({each["shared"] for each in products if each["kernel"] == "linear_tma_kernel"}) >= 3
        # Two programs of decode attention share a multiprocessor.
        assert min(each["shared"] for each in attentions) <= 113 << 10


def test_a_launch_that_fails_at_start_up_is_explained():
    """Compiled kernels with no GPU in sight fail in their first launch, as they do with no compiler."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = (
        "from minedraft.runtime.backends.cuda.toolchain import KernelsUnavailableError, check_toolchain\n"
        "try: check_toolchain('cpu')\n"
        "except KernelsUnavailableError as error: print(error, error.remedy)"
    )
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.startswith("Triton cannot launch a kernel: ") and "Python.h" in output
