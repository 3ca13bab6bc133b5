"""A quantised matrix as a checkpoint stores it, in the one form that every format is mapped onto:

    weight = (level of the code - zero point) * (scale * block scale) + offset * block offset

Scales, zero points and offsets belong to a group of a row's inputs. GGUF's K-quants and NVFP4 have a second level
of them, for a block of groups. A format leaves out the terms that it does not have.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

MIN_GROUP, MAX_GROUP = 16, 128  # of the kernels. A larger group is cut into several, which repeat its scale.
# The levels of FP4 (E2M1) times 2, which makes them integers.
FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
_CHUNK_WEIGHTS = 1 << 20  # how many are unpacked at a time, so that they stay in the CPU's cache


class FormatError(Exception):
    """Quantised tensors do not fit their format, or cannot be split or merged. The message is the reason."""


@dataclass(frozen=True)
class Encoding:
    """How the codes and scales of a matrix give its weights."""

    bits: int  # 4, 5, 6 or 8
    # The level of each code. Those of 5 and 6 bits are consecutive. 8-bit codes have none: they are int8 or E4M3.
    levels: tuple[int, ...] = ()
    fp8: bool = False
    group: int = 0  # the inputs that share a scale; 0 for a whole row
    block: int = 0  # the inputs that share a block scale: a multiple of MAX_GROUP, or 0 for a whole row

    @property
    def needs_table(self) -> bool:
        """Whether a level is not simply its code plus a constant."""
        return any(level != self.levels[0] + code for code, level in enumerate(self.levels))


class Rows(NamedTuple):
    """Some rows of a matrix, unpacked. Each tensor but the codes keeps the dtype that its format gives it."""

    codes: Tensor  # uint8 [rows, inputs]
    scales: Tensor  # [rows, groups], as are the next two
    zero_points: Tensor | None = None
    offsets: Tensor | None = None
    block_scales: Tensor | None = None  # [rows, blocks], as is the next
    block_offsets: Tensor | None = None

    def map(self, function: Callable[[Tensor], Tensor]) -> "Rows":
        return Rows._make(None if each is None else function(each) for each in self)

    def regroup(self, old: Encoding, new: Encoding, start: int, stop: int) -> "Rows":
        """Takes inputs start..stop, with the groups and blocks of `new`. Each must lie within one of `old`."""

        def take(values: Tensor | None, old_size: int, new_size: int) -> Tensor | None:
            if values is None or not new_size:
                return values
            firsts = torch.arange(start, stop, new_size, device=values.device)
            columns = (firsts // old_size).clamp(max=values.shape[1] - 1) if old_size else firsts * 0
            return (
                values
                if start == 0 and old_size == new_size and len(columns) == values.shape[1]
                else values[:, columns]
            )

        groups = (take(each, old.group, new.group) for each in self[1:4])
        blocks = (take(each, old.block, new.block) for each in self[4:])
        return Rows._make((self.codes[:, start:stop], *groups, *blocks))

    def dequantize(self, encoding: Encoding, levels: Tensor | None = None) -> Tensor:
        """Returns the weights in float32. `levels` are the encoding's, if the rows are not on the CPU."""
        inputs = self.codes.shape[1]

        def spread(values: Tensor, size: int) -> Tensor:
            return values.float()[:, :, None].expand(-1, -1, size).flatten(1)[:, :inputs] if size else values.float()

        def term(values: Tensor, factors: Tensor | None) -> Tensor:
            spread_values = spread(values, encoding.group)
            return spread_values if factors is None else spread_values * spread(factors, encoding.block)

        if encoding.levels:
            weights = (torch.tensor(encoding.levels).float() if levels is None else levels)[self.codes.int()]
        else:
            weights = self.codes.view(torch.float8_e4m3fn if encoding.fp8 else torch.int8).float()
        if self.zero_points is not None:
            weights -= spread(self.zero_points, encoding.group)
        weights *= term(self.scales, self.block_scales)
        return weights if self.offsets is None else weights + term(self.offsets, self.block_offsets)


@dataclass(frozen=True, eq=False)
class StoredWeight:
    """An [outputs, inputs] matrix that is unpacked only when `read(start, stop)` is called for some of its rows."""

    outputs: int
    inputs: int
    encoding: Encoding
    read: Callable[[int, int], Rows]
    # For GPTQ's act-order: the layer's input that each column multiplies. The columns are sorted by group.
    order: Tensor | None = None

    @property
    def nbytes(self) -> int:
        """The size of the codes and the scales."""
        scales = sum(each.nbytes for each in self.read(0, 1)[1:] if each is not None)
        return self.outputs * (self.inputs * self.encoding.bits // 8 + scales)

    def chunks(self, multiple: int = 1) -> list[tuple[int, int]]:
        """Ranges of rows that are small enough to unpack at once. Each starts at a multiple of `multiple`."""
        step = multiple * max(1, _CHUNK_WEIGHTS // (multiple * self.inputs))
        return [(start, min(start + step, self.outputs)) for start in range(0, self.outputs, step)]

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Returns the whole matrix."""
        weights = torch.empty(self.outputs, self.inputs, dtype=dtype)
        columns = slice(None) if self.order is None else self.order
        for start, stop in self.chunks():
            weights[start:stop, columns] = self.read(start, stop).dequantize(self.encoding).to(dtype)
        return weights

    def rows(self, indices: Tensor) -> Tensor:
        """Returns the listed rows in float32, [..., inputs]. It is slow for many."""
        rows = [self.select(index[None]).dequantize() for index in indices.flatten().cpu()]
        return torch.cat(rows).view(*indices.shape, self.inputs).to(indices.device)

    def select(self, indices: Tensor) -> "StoredWeight":
        """The matrix of the listed rows. Those that are near each other in the list should be so in this matrix."""

        def read(start: int, stop: int) -> Rows:
            wanted = indices[start:stop]
            first = int(wanted.min())
            return self.read(first, int(wanted.max()) + 1).map(lambda each: each.index_select(0, wanted - first))

        return replace(self, outputs=len(indices), read=read)

    def row_range(self, first: int, end: int) -> "StoredWeight":
        return replace(self, outputs=end - first, read=lambda start, stop: self.read(first + start, first + stop))

    def column_range(self, first: int, end: int) -> "StoredWeight":
        """The matrix of columns first..end. Groups that the range would cut become smaller, with repeated scales."""
        old = self.encoding
        new = replace(
            old, group=old.group and math.gcd(old.group, first), block=old.block and math.gcd(old.block, first)
        )
        if new.group % MIN_GROUP:
            raise FormatError(f"its groups of {old.group} inputs cannot be cut at input {first}")
        cuts_blocks = new.block % MAX_GROUP > 0  # each group then takes its block's scale into its own

        def read(start: int, stop: int) -> Rows:
            rows = self.read(start, stop).regroup(
                old, replace(new, block=new.group) if cuts_blocks else new, first, end
            )
            if not cuts_blocks:
                return rows
            scales, offsets = (
                None if values is None or factors is None else values.float() * factors.float()
                for values, factors in ((rows.scales, rows.block_scales), (rows.offsets, rows.block_offsets))
            )
            return Rows._make((rows.codes, scales, rows.zero_points, offsets, None, None))

        order = None if self.order is None else self.order[first:end]
        return StoredWeight(self.outputs, end - first, replace(new, block=0) if cuts_blocks else new, read, order)

    def matches(self, other: "StoredWeight") -> bool:
        """Whether the two can be rows of one matrix."""
        if self.order is None or other.order is None:
            same_order = self.order is other.order
        else:
            same_order = torch.equal(self.order, other.order)
        dtypes = [[None if each is None else each.dtype for each in weight.read(0, 1)] for weight in (self, other)]
        return same_order and (self.inputs, self.encoding, dtypes[0]) == (other.inputs, other.encoding, dtypes[1])


def concatenate(weights: Sequence[StoredWeight]) -> list[StoredWeight]:
    """Joins the rows of neighbours that match. Formats may differ even within a layer, as in GGUF's Q4_K_M."""
    runs: list[list[StoredWeight]] = []
    for weight in weights:
        if runs and runs[-1][0].matches(weight):
            runs[-1].append(weight)
        else:
            runs.append([weight])
    return [_joined(run) if len(run) > 1 else run[0] for run in runs]


def _joined(weights: Sequence[StoredWeight]) -> StoredWeight:
    firsts = [0, *accumulate(weight.outputs for weight in weights)]

    def read(start: int, stop: int) -> Rows:
        pieces = [
            weights[i].read(max(start - firsts[i], 0), min(stop, firsts[i + 1]) - firsts[i])
            for i in range(bisect_right(firsts, start) - 1, bisect_left(firsts, stop))
        ]
        if len(pieces) == 1:
            return pieces[0]
        return Rows._make(None if each[0] is None else torch.cat(each) for each in zip(*pieces, strict=True))

    return replace(weights[0], outputs=firsts[-1], read=read)


def unpack_bits(packed: Tensor, bits: int) -> Tensor:
    """Cuts the last dimension of a tensor into codes of 1, 2, 4 or 8 bits, lowest first. Returns a byte for each."""
    values = packed.contiguous().view(torch.uint8)
    for width in (4, 2, 1):
        if width >= bits:
            wide = values.to(torch.int16)
            values = ((wide | wide << 8 - width) & 0x101 * (2**width - 1)).view(torch.uint8)
    return values
