"""The gated delta net's Triton kernels: in the interpreter, on a GPU if there is one, and compiled for three GPUs."""

import pytest
import torch

from minedraft.checkpoints.recurrent import RecurrentSpec
from minedraft.runtime.backends.cuda import delta_rule as kernels
from minedraft.runtime.backends.cuda import kv_write
from support import delta_rule
from support.compiling import assert_kernels_compile
from support.delta_rule import Case

pytestmark = pytest.mark.slow
PUBLISHED = RecurrentSpec(16, 48, 128, 128, 4)  # Qwen3.5-27B
SMALL = RecurrentSpec(1, 2, 12, 10, 4)


def test_the_outputs_equal_transformers(kernel_device, kernel_dtype):
    # In the interpreter: more than one program's heads and columns, in sizes that are no power of 2.
    spec, length = (RecurrentSpec(3, 9, 12, 20, 4), 6) if kernel_device == "cpu" else (PUBLISHED, 300)
    case = Case(kernels.TritonDeltaRule(), spec, kernel_dtype, kernel_device, length)
    tolerance = max(2e-4, torch.finfo(kernel_dtype).eps)
    outputs = case.run((case.table(0), 0, 4, 2, 1)) + case.run((case.table(0), 3, length, 0, 0))
    torch.testing.assert_close(torch.cat(outputs).float(), case.expected(), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("check", ["check_chunks_and_drafts", "check_saved_states", "check_a_drafters_rounds"])
def test_the_bits_do_not_depend_on_chunks_drafts_or_saved_states(kernel_device, check):
    spec, dtype = (SMALL, torch.float16) if kernel_device == "cpu" else (PUBLISHED, torch.bfloat16)
    case = Case(kernels.TritonDeltaRule(), spec, dtype, kernel_device, length=18, drafting="drafter" in check)
    getattr(delta_rule, check)(case)


def launch_every_kernel():
    case = Case(kernels.TritonDeltaRule(), PUBLISHED, torch.bfloat16)
    case.run((case.table(0), 0, 1, 0, 0))
    case.run((case.table(0), 1, 17, 5, 0), (case.table(1), 0, 3, 0, 0))
    # The same model's attention layers have gated queries, and rotate a quarter of each head.
    qkv, cache, angles = (
        torch.empty(shape, dtype=torch.bfloat16) for shape in ((6, 56, 256), (9, 4, 16, 256), (6, 64))
    )
    ints, norm = torch.zeros(6, dtype=torch.int32), torch.empty(256)
    kv_write.rotate_and_store(qkv, cache, cache, ints, ints, ints[None], angles, angles, norm, norm, 1e-6, True)


def test_each_kernel_compiles_for_three_gpus_in_one_variant_for_all_passes():
    variants = assert_kernels_compile(launch_every_kernel, kernels)
    assert len(variants) == 3 * 4
