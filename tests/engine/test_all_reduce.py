"""The sum over tensor-parallel ranks has one order, whatever the number of ranks and of rows."""

import functools
import subprocess
import sys

import pytest
import torch

from minedraft.runtime.distributed.all_reduce import ONE_SHOT_BYTES
from minedraft.runtime.distributed.group import TensorParallelGroup

pytestmark = pytest.mark.slow

WIDTH = 136
ROWS = (0, 1, 5, 64, ONE_SHOT_BYTES // WIDTH + 2)  # the last is summed in slices, which three ranks must pad


def check_rank(rank, size, folder, kind):
    device = torch.device("cuda", rank) if kind == "cuda" else torch.device("cpu")
    if kind == "cuda":
        torch.cuda.set_device(device)
    torch.set_num_threads(1)
    group = TensorParallelGroup(rank, size, folder)
    group.connect(device)
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        parts = torch.randn(size, ROWS[-1], WIDTH, generator=torch.Generator().manual_seed(0)).to(device, dtype)
        expected = functools.reduce(torch.add, parts)
        assert size == 2 or not torch.equal(expected, functools.reduce(torch.add, parts.flip(0)))
        for rows in ROWS:
            assert torch.equal(group.all_reduce(parts[rank, :rows].clone()), expected[:rows]), (dtype, rows)
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize(
    ("kind", "size"),
    [("cpu", 3), *(pytest.param("cuda", size, marks=pytest.mark.gpu(count=size)) for size in (2, 4, 8))],
)
def test_a_rows_sum_has_the_same_bits_in_any_batch(tmp_path, kind, size):
    ranks = [subprocess.Popen([sys.executable, __file__, str(rank), str(size), tmp_path, kind]) for rank in range(size)]
    try:
        assert [rank.wait(300) for rank in ranks] == [0] * size
    finally:
        for rank in ranks:
            rank.kill()


if __name__ == "__main__":
    check_rank(int(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:])
