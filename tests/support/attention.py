"""Seeded ragged cases on which a device's attention and KV write must equal the torch reference."""

import random
from dataclasses import dataclass

import torch

from minedraft.checkpoints.architecture import KvShape
from minedraft.runtime.kernels import Kernels
from minedraft.runtime.layout import Layout, Span
from minedraft.runtime.pages import allocate_pool


@dataclass
class Case:
    shape: KvShape
    group: int
    block_size: int
    softcap: float
    tables: list
    qkv: list  # for each sequence: [tokens, heads + 2 * kv_heads, head_dim]
    cuts: list  # where each sequence's second pass starts

    @classmethod
    def random(cls, seed, longest=70):
        chance = random.Random(seed)
        torch.manual_seed(seed)
        shape = KvShape(chance.randint(1, 3), chance.choice([6, 16, 24, 64, 80]), chance.choice([0, 0, 1, 5, 33]))
        group, size = chance.randint(1, 5), chance.choice([1, 3, 4, 16, 20, 32])
        lengths = [chance.randint(2, longest) for _ in range(chance.randint(1, 4))]
        count = sum(-(-length // size) for length in lengths)
        order = iter(chance.sample(range(count), count))
        tables = [[next(order) for _ in range(-(-length // size))] for length in lengths]
        qkv = [torch.randn(length, shape.kv_heads * (group + 2), shape.head_dim) for length in lengths]
        cuts = [chance.randint(max(1, length - 40), length - 1) for length in lengths]
        return cls(shape, group, size, chance.choice([0.0, 2.0]), tables, qkv, cuts)

    def pages(self, kernels, dtype, device="cpu"):
        blocks = sum(map(len, self.tables))
        (made,) = allocate_pool(
            [self.shape], blocks, self.block_size, dtype, torch.device(device), keys_by_slot=kernels.keys_by_slot
        )
        for tensor in (made.keys, made.values):
            tensor.fill_(torch.nan)  # a slot that was never written must never count
        return made

    def run(self, kernels, pages, ranges, *, whole_block=False):
        """With `whole_block`, a pass's tokens see each other, and ten positions before their first."""
        device, kv_heads = pages.keys.device, self.shape.kv_heads
        layout = Layout.of([Span(*each, table, 0) for each, table in zip(ranges, self.tables, strict=False)], device)
        packed = torch.cat([qkv[start:end] for (start, end), qkv in zip(ranges, self.qkv, strict=False)])
        packed = packed.to(pages.keys.dtype).float().to(device)  # the same values in any dtype
        queries, keys, values = packed.split([self.group * kv_heads, kv_heads, kv_heads], dim=1)
        bounds = [[start - 10, end - 1] for start, end in ranges for _ in range(start, end)]
        bounds = torch.tensor(bounds, dtype=torch.int32, device=device) if whole_block else None
        kernels.store(pages, layout, keys, values)
        return kernels.attend(pages, layout, queries, self.shape.head_dim**-0.5, self.softcap, bounds).cpu()

    def compare(self, kernels, dtype, tolerance, device="cpu", *, prefill=True):
        """Without `prefill`, the first pass's KV is only copied in."""
        reference = Kernels()
        ours, theirs = self.pages(kernels, dtype, device), self.pages(reference, dtype)
        first, second = [(0, cut) for cut in self.cuts], list(zip(self.cuts, map(len, self.qkv), strict=True))
        if not prefill:
            self.run(reference, theirs, first)
            ours.keys.copy_(theirs.keys), ours.values.copy_(theirs.values)
        for ranges, whole_block in ((first, False), (second, False), (second, True))[not prefill :]:
            expected = self.run(reference, theirs, ranges, whole_block=whole_block)
            got = self.run(kernels, ours, ranges, whole_block=whole_block)
            torch.testing.assert_close(got, expected, atol=tolerance, rtol=1e-4)
        written = ours.keys.cpu(), ours.values.cpu()
        torch.testing.assert_close(written, (theirs.keys, theirs.values), atol=0, rtol=0, equal_nan=True)
