"""Each test here runs on a GPU where there is one, and without one as far as that is possible."""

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
