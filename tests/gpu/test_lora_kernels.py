"""LoRA's Triton kernels: in the interpreter, on a GPU if there is one, and compiled for three GPUs."""

import pytest
import torch

from minedraft.runtime.backends.cuda import lora as kernels
from minedraft.runtime.backends.lora import AdapterRows
from support.compiling import assert_kernels_compile
from support.interpreter import use_ordered_dot
from support.lora_kernels import Case, check_bits, check_values

pytestmark = pytest.mark.slow
PUBLISHED = {"inputs": 4096, "widths": (4096, 1024, 1024)}  # Qwen3-8B's queries, keys and values


def test_the_outputs_follow_the_definition(kernel_device, kernel_dtype):
    for sizes in [{}] if kernel_device == "cpu" else [{}, PUBLISHED]:
        check_values(Case(kernels.TritonLora(), kernel_dtype, kernel_device, **sizes))


def test_a_rows_bits_do_not_depend_on_the_batch(kernel_device, monkeypatch):
    use_ordered_dot(monkeypatch)
    dtype, sizes = (torch.float32, {"widths": (70, 24, 7)}) if kernel_device == "cpu" else (torch.bfloat16, PUBLISHED)
    check_bits(Case(kernels.TritonLora(), dtype, kernel_device, **sizes))


def test_the_device_tiles_rows_as_the_host_does(device):
    adapters = torch.randint(4, (90,), generator=torch.Generator().manual_seed(0), dtype=torch.int32)
    rows = AdapterRows(90, 3, torch.device("cpu"))
    rows.set(adapters.tolist(), [1] * 90)
    assert torch.equal(kernels.tile_pairs(adapters.to(device), 3).cpu(), rows.tiles)


def launch_every_kernel():
    case = Case(kernels.TritonLora(), torch.bfloat16, **PUBLISHED)
    for rows in (1, 16, 31):
        case.run(list(range(rows)))


def test_each_kernel_compiles_for_three_gpus_in_one_variant_for_all_passes():
    assert len(assert_kernels_compile(launch_every_kernel, kernels)) == 2 * 3
