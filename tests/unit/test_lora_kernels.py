"""The LoRA operation in torch and on the native kernels."""

import pytest
import torch

from minedraft.runtime.backends.cpu.build import supported_instruction_sets
from minedraft.runtime.backends.cpu.library import Library
from minedraft.runtime.backends.cpu.lora import CpuLora
from minedraft.runtime.backends.lora import TorchLora
from support.lora_kernels import Case, check_bits, check_values

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)


@DTYPES
def test_the_reference_follows_the_definition(dtype):
    check_values(Case(TorchLora(), dtype))


@DTYPES
@pytest.mark.parametrize("check", [check_values, check_bits])
@pytest.mark.parametrize("which", ["fastest", pytest.param("avx2", marks=pytest.mark.slow)])
def test_the_native_kernels(which, dtype, check):
    if not (supported := supported_instruction_sets()):
        pytest.skip("this CPU has no native kernels")
    check(Case(CpuLora(Library(supported[0] if which == "fastest" else which, 2)), dtype))
