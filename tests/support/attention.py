"""Seeded random batches for comparing an attention backend with the torch reference."""

import random
from dataclasses import dataclass, replace

import torch

from minedraft.checkpoints.architecture import KVCacheSpec
from minedraft.protocol import KVCacheGroup
from minedraft.runtime.attention_metadata import AttentionMetadata, SequenceSpan
from minedraft.runtime.backends.reference import torch_backend
from minedraft.runtime.kv_cache import allocate_kv_cache


@dataclass
class Case:
    shape: KVCacheSpec
    group: int
    block_size: int
    softcap: float
    tables: list
    qkv: list  # for each sequence: [tokens, heads + 2 * kv_heads, head_dim]
    cuts: list  # where each sequence's second pass starts
    sinks: torch.Tensor | None = None

    @classmethod
    def random(cls, seed, longest=70):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        shape = KVCacheSpec(rng.randint(1, 3), rng.choice([6, 16, 24, 64, 80]), rng.choice([0, 0, 1, 5, 33]))
        group, size = rng.randint(1, 5), rng.choice([1, 3, 4, 16, 20, 32])
        lengths = [rng.randint(2, longest) for _ in range(rng.randint(1, 4))]
        count = sum(-(-length // size) for length in lengths)
        order = iter(rng.sample(range(count), count))
        tables = [[next(order) for _ in range(-(-length // size))] for length in lengths]
        qkv = [torch.randn(length, shape.kv_heads * (group + 2), shape.head_dim) for length in lengths]
        cuts = [rng.randint(max(1, length - 40), length - 1) for length in lengths]
        return cls(shape, group, size, rng.choice([0.0, 2.0]), tables, qkv, cuts)

    def with_sinks(self):
        return replace(self, sinks=torch.linspace(-2, 4, self.group * self.shape.kv_heads))

    def cache(self, backend, dtype, device="cpu"):
        blocks = sum(map(len, self.tables))
        (cache,) = allocate_kv_cache(
            [self.shape],
            [KVCacheGroup(blocks)],
            self.block_size,
            dtype,
            torch.device(device),
            keys_by_slot=backend.attention.keys_by_slot,
        )
        for tensor in (cache.keys, cache.values):
            tensor.fill_(torch.nan)  # so that using an unwritten slot shows in the output
        return cache

    def run(self, backend, cache, ranges, *, whole_block=False):
        """Stores and attends over each sequence's (start, end) range.

        With `whole_block`, its tokens attend to each other and to the ten positions before `start`, as in DFlash.
        """
        device, kv_heads = cache.keys.device, self.shape.kv_heads
        metadata = AttentionMetadata.of(
            [SequenceSpan(*each, table, 0) for each, table in zip(ranges, self.tables, strict=False)], device
        )
        packed = torch.cat([qkv[start:end] for (start, end), qkv in zip(ranges, self.qkv, strict=False)])
        packed = packed.to(cache.keys.dtype).float().to(device)  # the same values in any dtype
        queries, keys, values = packed.split([self.group * kv_heads, kv_heads, kv_heads], dim=1)
        bounds = [[start - 10, end - 1] for start, end in ranges for _ in range(start, end)]
        bounds = torch.tensor(bounds, dtype=torch.int32, device=device) if whole_block else None
        backend.attention.store(cache, metadata, keys, self._values(keys, values))
        options = self.shape.head_dim**-0.5, self.softcap, bounds, None if self.sinks is None else self.sinks.to(device)
        return backend.attention.attend(cache, metadata, queries, *options).cpu()

    def _values(self, keys, values):
        return keys[..., : self.shape.latent_dim] if self.shape.latent_dim else values

    def compare(self, backend, dtype, tolerance, device="cpu", *, prefill=True):
        """Asserts that outputs and caches match the reference. Without `prefill`, torch writes the first KV."""
        reference = torch_backend()
        tested, expected_cache = self.cache(backend, dtype, device), self.cache(reference, dtype)
        first, second = [(0, cut) for cut in self.cuts], list(zip(self.cuts, map(len, self.qkv), strict=True))
        if not prefill:
            self.store_first_pass(expected_cache), self.store_first_pass(tested)
        for ranges, whole_block in ((first, False), (second, False), (second, True))[not prefill :]:
            expected = self.run(reference, expected_cache, ranges, whole_block=whole_block)
            got = self.run(backend, tested, ranges, whole_block=whole_block)
            torch.testing.assert_close(got, expected, atol=tolerance, rtol=1e-4)
        written = tested.keys.cpu(), tested.values.cpu()
        torch.testing.assert_close(
            written, (expected_cache.keys, expected_cache.values), atol=0, rtol=0, equal_nan=True
        )

    @classmethod
    def of(cls, lengths, new_tokens, shape, group, block_size=16):
        """Sequences of these lengths, whose last `new_tokens` are the second pass."""
        torch.manual_seed(0)
        counts = [-(-length // block_size) for length in lengths]
        tables = [table.tolist() for table in torch.randperm(sum(counts)).split(counts)]
        qkv = [torch.randn(length, shape.kv_heads * (group + 2), shape.head_dim) for length in lengths]
        cuts = [length - count for length, count in zip(lengths, new_tokens, strict=True)]
        return cls(shape, group, block_size, 0.0, tables, qkv, cuts)

    def store_first_pass(self, cache):
        """Writes the keys and values before each cut with torch, which is far faster than the interpreter."""
        spans = [SequenceSpan(0, cut, table, 0) for cut, table in zip(self.cuts, self.tables, strict=True)]
        packed = torch.cat([qkv[:cut] for cut, qkv in zip(self.cuts, self.qkv, strict=True)]).to(cache.keys)
        keys, values = packed[:, self.group * self.shape.kv_heads :].chunk(2, dim=1)
        metadata = AttentionMetadata.of(spans, cache.keys.device)
        torch_backend().attention.store(cache, metadata, keys, self._values(keys, values))
