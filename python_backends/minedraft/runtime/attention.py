"""A layer's pages of keys and values, and causal attention over them: in torch and natively."""

from dataclasses import dataclass

import torch
from torch import Tensor

from minedraft.checkpoints.architecture import Architecture
from minedraft.runtime.layout import Layout
from minedraft.runtime.memory import Arena
from minedraft.runtime.native import abi
from minedraft.runtime.native.kernels import Kernels

_LONGEST_VECTOR = 16


@dataclass(frozen=True)
class Pages:
    keys: Tensor  # [blocks, kv_heads, head_dim, block_size]: one vector spans several positions
    values: Tensor  # [blocks, kv_heads, block_size, head_dim]
    window: int  # 0: none

    @classmethod
    def allocate(
        cls, shape: tuple[int, int, int, int], window: int, dtype: torch.dtype, device: torch.device, arena: Arena
    ) -> "Pages":
        """`shape` is that of the values. Spare blocks follow them, as the kernel reads whole vectors."""
        blocks, kv_heads, block_size, head_dim = shape
        blocks += -(-_LONGEST_VECTOR // (kv_heads * block_size * head_dim))
        keys, values = (
            arena.zeros(size, dtype) if device.type == "cpu" else torch.zeros(size, dtype=dtype, device=device)
            for size in ((blocks, kv_heads, head_dim, block_size), (blocks, kv_heads, block_size, head_dim))
        )
        return cls(keys, values, window)

    def native(self, heads: int, scale: float, softcap: float = 0.0) -> abi.Attention:
        _, kv_heads, head_dim, block_size = self.keys.shape
        sizes = (heads, kv_heads, head_dim, block_size, abi.KINDS[self.keys.dtype], self.window)
        return abi.Attention(self.keys.data_ptr(), self.values.data_ptr(), *sizes, scale, softcap)


def allocate_pool(
    architecture: Architecture, blocks: int, block_size: int, dtype: torch.dtype, device: torch.device
) -> list[Pages]:
    shape, arena = (blocks, architecture.kv_heads, block_size, architecture.head_dim), Arena()
    return [Pages.allocate(shape, window, dtype, device, arena) for window in architecture.windows]


def attend(
    kernels: Kernels | None, pages: Pages, layout: Layout, qkv: Tensor, scale: float, softcap: float = 0.0
) -> Tensor:
    """Stores the keys and values of qkv[tokens, heads + 2 * kv_heads, head_dim]; returns [tokens, heads, head_dim]."""
    heads = qkv.shape[1] - 2 * pages.keys.shape[1]
    if kernels is None:
        return _attend_in_torch(pages, layout, qkv, heads, scale, softcap)
    floats = qkv.float().contiguous()
    out = floats.new_empty(len(qkv), heads, qkv.shape[2])
    attention = pages.native(heads, scale, softcap)
    kernels.library.md_attention(kernels.team, attention, layout.native, floats.data_ptr(), out.data_ptr())
    return out.to(qkv.dtype)


def _attend_in_torch(pages: Pages, layout: Layout, qkv: Tensor, heads: int, scale: float, softcap: float) -> Tensor:
    _, kv_heads, head_dim, block_size = pages.keys.shape
    queries, keys, values = qkv.split([heads, kv_heads, kv_heads], dim=1)
    tables, positions, owners = (
        torch.from_numpy(array).to(qkv.device, torch.long) for array in (layout.tables, layout.positions, layout.owners)
    )
    blocks, slots = tables[owners, positions // block_size], positions % block_size
    pages.keys[blocks, :, :, slots] = keys.to(pages.keys.dtype)
    pages.values[blocks, :, slots] = values.to(pages.values.dtype)

    outputs = []
    lengths = [span.end - span.start for span in layout.spans]
    for span, table, query, position in zip(
        layout.spans, tables, queries.split(lengths), positions.split(lengths), strict=True
    ):
        table = table[: -(-span.end // block_size)]
        key = pages.keys[table].permute(1, 2, 0, 3).flatten(2)[:, :, : span.end].float()  # [kv_heads, dim, context]
        value = pages.values[table].transpose(0, 1).flatten(1, 2)[:, : span.end].float()  # [kv_heads, context, dim]
        grouped = query.view(len(query), kv_heads, -1, head_dim).float()
        scores = torch.einsum("thgd,hdc->hgtc", grouped, key) * scale
        if softcap:
            scores = torch.tanh(scores / softcap) * softcap
        distance = position[:, None] - torch.arange(span.end, device=qkv.device)
        hidden = (distance < 0) | (distance >= (pages.window or span.end))
        weights = scores.masked_fill_(hidden, -torch.inf).softmax(dim=-1)
        outputs.append(torch.einsum("hgtc,hcd->thgd", weights, value).flatten(1, 2))
    return torch.cat(outputs).to(qkv.dtype)
