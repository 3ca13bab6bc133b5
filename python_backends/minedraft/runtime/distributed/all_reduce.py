"""Sums a tensor over the ranks in rank order, so that its bits do not depend on its size.

NCCL and Gloo cut a tensor into pieces and start each piece's sum at another rank. Above two ranks, a token's result
would then depend on where it lies in the batch. Each method here computes ((r0 + r1) + r2) + ... in its dtype.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

logger = logging.getLogger(__name__)

# Up to this size, latency matters more than bytes, so every rank reads the whole of every other rank's tensor.
ONE_SHOT_BYTES = 512 << 10
_ALIGNMENT = 16
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # its name before torch 2.13


def gather(local: Tensor) -> Tensor:
    """Stacks every rank's tensor along a new first dimension."""
    gathered = local.new_empty(dist.get_world_size() * local.numel())
    _all_gather(gathered, local.reshape(-1))
    return gathered.view(-1, *local.shape)


def ordered_sum(local: Tensor) -> Tensor:
    """Sums a contiguous tensor with NCCL's or Gloo's collectives. It may overwrite `local`."""
    size = dist.get_world_size()
    if size == 2:  # one addition has only one order
        dist.all_reduce(local)
        return local
    if local.nbytes <= ONE_SHOT_BYTES:
        return _add_in_order(gather(local))
    # Each rank sums one slice. That moves as many bytes as a ring does.
    padding = -local.numel() % size
    flat = functional.pad(local.view(-1), (0, padding)) if padding else local.view(-1)
    slices = torch.empty_like(flat)
    dist.all_to_all_single(slices, flat)
    return gather(_add_in_order(slices.view(size, -1))).view(-1)[: local.numel()].view_as(local)


def _add_in_order(parts: Tensor) -> Tensor:
    return functools.reduce(torch.add, parts.unbind())


class SymmetricMemorySum:
    """torch's one-shot all-reduce: a single kernel that reads the other GPUs' buffers, and adds them in rank order."""

    def __init__(self, buffer: Tensor, group_name: str) -> None:
        self._buffer, self._group_name = buffer, group_name

    @classmethod
    def create(cls, device: torch.device, on_all_ranks: Callable[[bool], bool]) -> "SymmetricMemorySum | None":
        """Every rank must call it. All get None unless it works on all, and gives the bits of `ordered_sum`."""

        def attempt(step: Callable[[], Any]) -> Any:
            try:
                result = step()
            except (ImportError, RuntimeError) as error:
                logger.info("verifier: summing with NCCL, not in symmetric memory: %s", str(error).partition("\n")[0])
                result = None
            return result if on_all_ranks(result is not None) else None

        def allocate() -> Tensor:
            from torch.distributed import _symmetric_memory

            return _symmetric_memory.empty(ONE_SHOT_BYTES, dtype=torch.uint8, device=device)

        def connect() -> SymmetricMemorySum:
            from torch.distributed import _symmetric_memory

            group: Any = dist.group.WORLD
            _symmetric_memory.rendezvous(buffer, group)
            return cls(buffer, group.group_name)

        if (buffer := attempt(allocate)) is None or (one_shot := attempt(connect)) is None:
            return None
        generator = torch.Generator(device).manual_seed(dist.get_rank())
        sample = torch.randn(4096, generator=generator, device=device).bfloat16()
        expected = ordered_sum(sample.clone())
        return attempt(lambda: one_shot if torch.equal(one_shot(sample), expected) else None)  # type: ignore[no-any-return]

    def supports(self, local: Tensor) -> bool:
        """Whether it can sum `local`. The answer is the same on every rank."""
        fits = local.nbytes <= ONE_SHOT_BYTES and local.nbytes % _ALIGNMENT == 0
        return fits and local.dtype in (torch.bfloat16, torch.float32)

    def __call__(self, local: Tensor) -> Tensor:
        shared = self._buffer[: local.nbytes].view(local.dtype).view_as(local)
        total: Tensor = torch.ops.symm_mem.one_shot_all_reduce_copy(shared, local, "sum", self._group_name)
        return total
