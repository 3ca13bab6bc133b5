"""Each test here runs on the CPU as far as it can, and again on a GPU if there is one."""

import pytest
import torch

pytest.importorskip("triton")


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def kernel_device(device):
    """On the CPU the kernels run in Triton's interpreter, which a process cannot mix with compiled ones."""
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("the kernels are compiled in this process")
    return device


@pytest.fixture(params=[torch.float32, torch.float16, torch.bfloat16], ids=str)
def kernel_dtype(request, kernel_device):
    if kernel_device == "cpu" and request.param == torch.bfloat16:
        pytest.skip("the interpreter cannot multiply or round bfloat16")
    return request.param
