"""Where each token of a packed batch stands."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Span(NamedTuple):
    """Positions start..end of one sequence. The pass has an output for each of its last `wanted` tokens."""

    start: int
    end: int
    blocks: list[int]
    wanted: int


@dataclass(frozen=True)
class Layout:
    """int32 tensors on the model's device. The tokens of a sequence are adjacent and in order."""

    positions: Tensor  # [tokens]
    owners: Tensor  # [tokens]: the index of the sequence
    starts: Tensor  # [sequences + 1]: the first token of each, then the end
    tables: Tensor  # [sequences, most blocks]
    wanted: Tensor  # the tokens that have an output, ascending

    @classmethod
    def of(cls, spans: Sequence[Span], device: torch.device | None = None) -> "Layout":
        positions: list[int] = []
        owners: list[int] = []
        wanted: list[int] = []
        starts = [0]
        for index, span in enumerate(spans):
            positions += range(span.start, span.end)
            owners += [index] * (span.end - span.start)
            starts.append(len(positions))
            wanted += range(len(positions) - span.wanted, len(positions))
        parts = upload([*positions, *owners, *starts, *wanted], device).split(
            [len(positions), len(owners), len(starts), len(wanted)]
        )
        tables = block_tables([span.blocks for span in spans]).to(device, non_blocking=True)
        return cls(parts[0], parts[1], parts[2], tables, parts[3])

    @classmethod
    def uniform(cls, firsts: Tensor, tables: Tensor, length: int = 1) -> "Layout":
        """`length` tokens of each sequence, from its position in `firsts`. Made on the device alone."""
        edges = torch.arange(len(firsts) * length + 1, dtype=torch.int32, device=firsts.device)
        every = edges[:-1]
        if length == 1:
            return cls(firsts, every, edges, tables, every)
        positions = (firsts[:, None] + edges[:length]).flatten()
        return cls(positions, every // length, edges[::length].contiguous(), tables, every)


def upload(values: Sequence[int], device: torch.device | None) -> Tensor:
    """As int32, without waiting for the work that the device has queued."""
    return torch.from_numpy(np.array(values, np.int32)).to(device, non_blocking=True)


def block_tables(blocks: Sequence[list[int]], filler: int = 0, width: int = 0) -> Tensor:
    """On the host, at least `width` wide."""
    tables = np.full((len(blocks), max(width, *map(len, blocks))), filler, np.int32)
    for table, own in zip(tables, blocks, strict=True):
        table[: len(own)] = own
    return torch.from_numpy(tables)
