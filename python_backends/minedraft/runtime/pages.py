"""A layer's pages of keys and values."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from minedraft.checkpoints.architecture import KvShape
from minedraft.runtime.memory import Arena

_LONGEST_VECTOR = 16


@dataclass(frozen=True)
class Pages:
    keys: Tensor  # [blocks, kv_heads, head_dim, block_size]
    values: Tensor  # [blocks, kv_heads, block_size, head_dim]
    window: int  # 0: none
    borrowed: bool = False  # another layer writes them


def allocate_pool(
    layers: Sequence[KvShape],
    blocks: int,
    block_size: int,
    dtype: torch.dtype,
    device: torch.device,
    *,
    keys_by_slot: bool,
) -> list[Pages]:
    """Spare blocks follow the others: padding writes to the first, and the CPU kernel reads whole vectors.

    The CPU kernel wants one vector of keys to span several slots. With `keys_by_slot`, keys lie in memory as values do.
    """
    arena = Arena()

    def zeros(*shape: int) -> Tensor:
        return arena.zeros(shape, dtype) if device.type == "cpu" else torch.zeros(shape, dtype=dtype, device=device)

    pool: list[Pages] = []
    for kv_heads, head_dim, window, source in layers:
        if source is not None:
            pool.append(replace(pool[source], borrowed=True))
            continue
        count = blocks + 1 + -(-_LONGEST_VECTOR // (kv_heads * block_size * head_dim))
        shape = (count, kv_heads, block_size, head_dim)
        keys = zeros(*shape).transpose(2, 3) if keys_by_slot else zeros(count, kv_heads, head_dim, block_size)
        pool.append(Pages(keys, zeros(*shape), window))
    return pool
