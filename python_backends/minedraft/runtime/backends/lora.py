"""The LoRA operation, which applies each row's own adapter to a layer's output: its interface, and torch's version."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from minedraft.checkpoints.lora_layers import LoraMatrices
from minedraft.runtime.transfer import copy_into

TILE = 16  # rows with one adapter that a kernel computes together
_ALIGNMENT = 64  # of the rows of `a` and `b`, in elements


@dataclass(frozen=True)
class LoraWeights:
    """Every adapter's matrices for one loaded layer, without padding to a common rank.

    A layer has one part for each projection that was merged into it, such as q, k and v. Adapters are numbered from
    1, and 0 is none. An adapter's part takes `rank` rows of `a`, `b` and `scales`, from row `first`.
    """

    a: Tensor  # [ranks, inputs and zeros]
    b: Tensor  # [ranks, the outputs of the row's part and zeros]
    scales: Tensor  # float32 [ranks]: the same in all the rows of an adapter's part
    spans: Tensor  # int32 [adapters + 1, parts, (first, rank)]
    bounds: Tensor  # int32 [parts + 1]: each part's first output, then the number of outputs
    inputs: int
    outputs: int
    max_rank: int
    alignment: int  # a power of 2 that divides every bound
    kept: dict[str, Any] = field(default_factory=dict)  # what a backend derives from it, and must keep alive

    @classmethod
    def stack(
        cls,
        parts: Sequence[Mapping[int, LoraMatrices]],
        widths: Sequence[int],
        num_adapters: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> "LoraWeights":
        """`parts` has each part's matrices by adapter, and `widths` its number of outputs."""
        entries = [(adapter, part, each) for part, matrices in enumerate(parts) for adapter, each in matrices.items()]
        ranks, inputs = [len(each.a) for *_, each in entries], entries[0][2].a.shape[1]
        a, b = (torch.zeros(sum(ranks), size + -size % _ALIGNMENT, dtype=dtype) for size in (inputs, max(widths)))
        scales, spans = torch.zeros(sum(ranks)), torch.zeros(num_adapters + 1, len(parts), 2, dtype=torch.int32)
        first = 0
        for (adapter, part, each), rank in zip(entries, ranks, strict=True):
            own = slice(first, first + rank)
            a[own, :inputs], b[own, : widths[part]], scales[own] = each.a, each.b.T, each.scale
            spans[adapter, part, 0], spans[adapter, part, 1], first = first, rank, own.stop
        bounds = torch.tensor([0, *np.cumsum(widths)], dtype=torch.int32)
        a, b, scales, spans, bounds = (each.to(device) for each in (a, b, scales, spans, bounds))
        return cls(a, b, scales, spans, bounds, inputs, sum(widths), max(ranks), math.gcd(16, *widths))

    @property
    def num_parts(self) -> int:
        return self.spans.shape[1]


class ExpertLora(NamedTuple):
    """The adapters of a layer's experts. Adapter a of expert e is their adapter (a - 1) * num_experts + e + 1."""

    gate_up: LoraWeights | None
    down: LoraWeights | None
    num_experts: int

    def pair_adapters(self, token_adapters: Tensor, indices: Tensor) -> Tensor:
        """Returns that number, or 0, for each pair of a token and one of its experts. `indices` is [tokens, top_k]."""
        own = token_adapters[: len(indices), None]
        return torch.where(own > 0, (own - 1) * self.num_experts + indices + 1, 0).flatten().int()


class AdapterRows:
    """Which adapter each row of a pass has, in a buffer on the device that a CUDA graph can read.

    The host groups the rows by adapter, so the kernels need no sort, and read an adapter once for each tile.
    """

    def __init__(self, capacity: int, num_adapters: int, device: torch.device) -> None:
        self.capacity, self.num_adapters = capacity, num_adapters
        self._buffer = torch.zeros(capacity + self.max_tiles(capacity) * TILE, dtype=torch.int32, device=device)
        self.adapters = self._buffer[:capacity]  # 0 past the pass's rows
        # [tiles, TILE]: rows with the same adapter, and then -1. A row with no adapter is in no tile.
        self.tiles = self._buffer[capacity:].view(-1, TILE).fill_(-1)
        self._runs: list[tuple[int, int]] = []

    def max_tiles(self, num_rows: int) -> int:
        """How many tiles a pass of this size can have."""
        num_rows = min(num_rows, self.capacity)
        return min(num_rows, num_rows // TILE + self.num_adapters)

    def set(self, adapters: Sequence[int], counts: Sequence[int]) -> None:
        """Queues the upload for a pass whose next `counts[i]` rows have `adapters[i]`."""
        runs = list(zip(adapters, counts, strict=True)) if any(adapters) else []
        if runs == self._runs:
            return
        staged, by_row = np.zeros(len(self._buffer), np.int32), np.repeat(adapters, counts)
        staged[: len(by_row)], staged[self.capacity :] = by_row, -1
        start = self.capacity
        for adapter in sorted({*adapters} - {0}):
            rows = np.flatnonzero(by_row == adapter)
            staged[start : start + len(rows)] = rows
            start += len(rows) + -len(rows) % TILE
        copy_into(self._buffer, torch.from_numpy(staged))
        self._runs = runs


class LoraKernels(ABC):
    """Its `add` and `expand` methods add to `y`, contiguous [rows, outputs], in the rows that have an adapter."""

    @abstractmethod
    def add(self, weights: LoraWeights, rows: AdapterRows, x: Tensor, y: Tensor) -> None:
        """Adds scale * B * A * x. `x` is contiguous [rows, inputs]."""

    @abstractmethod
    def expand(self, weights: LoraWeights, rows: AdapterRows, shrunk: Tensor, y: Tensor) -> None:
        """Adds scale * B * shrunk. `shrunk` is A * x, as contiguous float32 [rows, parts, max_rank]."""

    def run_experts(
        self, experts: Any, lora: ExpertLora, rows: AdapterRows, x: Tensor, indices: Tensor, weights: Tensor
    ) -> Tensor:
        """Runs `FusedExperts` with their adapters. This is the reference, which runs the experts one by one."""
        adapters, pairs = lora.pair_adapters(rows.adapters, indices), indices.flatten()

        def product(matrices: Any, added: LoraWeights | None, inputs: Tensor) -> Tensor:
            chosen = pairs.unique().tolist()
            outputs = torch.cat([matrices[expert](inputs[pairs == expert]) for expert in chosen])
            outputs = outputs[pairs.argsort(stable=True).argsort()]
            if added:
                _expand(added, adapters, _shrink(added, adapters, inputs), outputs)
            return outputs

        gate_up = product(experts.gate_up_proj, lora.gate_up, x.repeat_interleave(indices.shape[1], 0))
        outputs = product(experts.down_proj, lora.down, experts.activation(*gate_up.chunk(2, 1)))
        return (outputs.view(*indices.shape, -1).float() * weights[..., None]).sum(1).to(x.dtype)

    def add_embeddings(self, weights: LoraWeights, rows: AdapterRows, tokens: Tensor, y: Tensor) -> None:
        """For an embedding table, A * x is each token's column of A."""
        first = weights.spans[:, :, 0].index_select(0, rows.adapters[: len(tokens)])
        ranks = (first + torch.arange(weights.max_rank, device=y.device)).clamp(max=len(weights.a) - 1)
        self.expand(weights, rows, weights.a[ranks, tokens[:, None]].float()[:, None], y)


class TorchLora(LoraKernels):
    def add(self, weights: LoraWeights, rows: AdapterRows, x: Tensor, y: Tensor) -> None:
        self.expand(weights, rows, _shrink(weights, rows.adapters[: len(x)], x), y)

    def expand(self, weights: LoraWeights, rows: AdapterRows, shrunk: Tensor, y: Tensor) -> None:
        _expand(weights, rows.adapters[: len(y)], shrunk, y)


def _shrink(weights: LoraWeights, adapters: Tensor, x: Tensor) -> Tensor:
    shrunk = x.new_zeros(len(x), weights.num_parts, weights.max_rank, dtype=torch.float32)
    for own, part, ranks in _groups(weights, adapters):
        a = weights.a[ranks, : weights.inputs]
        shrunk[own, part, : len(a)] = x[own].float() @ a.float().T
    return shrunk


def _expand(weights: LoraWeights, adapters: Tensor, shrunk: Tensor, y: Tensor) -> None:
    for own, part, ranks in _groups(weights, adapters):
        start, end = weights.bounds[part : part + 2].tolist()
        b = weights.b[ranks, : end - start]
        added = (shrunk[own, part, : len(b)] * weights.scales[ranks]) @ b.float()
        y[own, start:end] = (y[own, start:end] + added).to(y.dtype)


def _groups(weights: LoraWeights, adapters: Tensor) -> list[tuple[Tensor, int, slice]]:
    """For each adapted part of each adapter in the pass: the pass's rows, the part, and the rows of its matrices."""
    return [
        (torch.where(adapters == adapter)[0], part, slice(first, first + rank))
        for adapter in set(adapters.tolist())
        for part, (first, rank) in enumerate(weights.spans[adapter].tolist())
        if rank
    ]
