"""A checkpoint's quantised matrix in the layout that the CPU and GPU kernels read."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from minedraft.checkpoints.formats.stored import MAX_GROUP, Encoding, Rows, StoredWeight

BLOCK_OUTPUTS = 64
PADDED_INPUTS = 64

Allocate = Callable[[tuple[int, ...], torch.dtype], Tensor]


@dataclass(frozen=True, eq=False)
class BlockedMatrix:
    """Each tensor is [blocks of outputs, positions along the inputs, BLOCK_OUTPUTS]. Outputs and inputs are padded.

    `tensors.codes` has 8-bit codes, or the low 4 bits of smaller ones. `high_bits` has the rest of 5- and 6-bit codes.
    Both are int32. A word has consecutive inputs of one output: the even ones in its low half and the odd ones in its
    high half, each from the lowest bits up. So one shift and one mask give two neighbours as 16-bit numbers.
    """

    outputs: int
    inputs: int
    encoding: Encoding  # its group is 16, 32, 64 or 128
    tensors: Rows
    high_bits: Tensor | None
    order: Tensor | None  # int32; see `StoredWeight`
    levels: Tensor  # the encoding's, in float32

    @classmethod
    def pack(cls, weight: StoredWeight, allocate: Allocate) -> "BlockedMatrix":
        """Rearranges `weight`, a few rows at a time, into tensors from `allocate`. No value changes."""
        encoding = replace(weight.encoding, group=math.gcd(weight.encoding.group, MAX_GROUP))
        padding, num_blocks = -weight.inputs % PADDED_INPUTS, -(-weight.outputs // BLOCK_OUTPUTS)
        packed: list[Tensor | None] = []
        for start, stop in weight.chunks(BLOCK_OUTPUTS):
            rows = weight.read(start, stop).regroup(weight.encoding, encoding, 0, weight.inputs + padding)
            low, high = _planes(_pad(rows.codes, 0, padding), encoding.bits)
            parts = [None if each is None else _by_block(each) for each in (low, *rows[1:], high)]
            packed = packed or [
                None if each is None else allocate((num_blocks, *each.shape[1:]), each.dtype) for each in parts
            ]
            for whole, part in zip(packed, parts, strict=True):
                if whole is not None and part is not None:
                    as_integers(whole[start // BLOCK_OUTPUTS :][: len(part)]).copy_(as_integers(part))
        tensors = Rows._make(packed[:-1])
        device = tensors.codes.device
        order = None if weight.order is None else weight.order.to(device, torch.int32, copy=True)
        levels = torch.tensor(encoding.levels, dtype=torch.float32, device=device)
        return cls(weight.outputs, weight.inputs, encoding, tensors, packed[-1], order, levels)

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in (*self.tensors, self.high_bits, self.order) if each is not None)

    def rows(self, indices: Tensor) -> Tensor:
        """Returns the listed rows in float32, [..., inputs]. Their columns are in `order`, if there is one."""
        flat = indices.flatten().to(self.levels.device, torch.long)
        blocks, lanes = flat // BLOCK_OUTPUTS, flat % BLOCK_OUTPUTS
        weights = self._dequantize(lambda each: as_integers(each)[blocks, :, lanes].view(each.dtype))
        return weights.reshape(*indices.shape, self.inputs).to(indices.device)

    def dequantize(self) -> Tensor:
        """Returns every row, as `rows` does."""
        return self._dequantize(lambda each: each.transpose(1, 2).flatten(0, 1)[: self.outputs])

    def _dequantize(self, take_rows: Callable[[Tensor], Tensor]) -> Tensor:
        rows, bits = self.tensors.map(take_rows), self.encoding.bits
        codes = _from_words(rows.codes, 8 if bits == 8 else 4)
        if self.high_bits is not None:
            codes |= _from_words(take_rows(self.high_bits), bits - 4) << 4
        return rows._replace(codes=codes[:, : self.inputs]).dequantize(self.encoding, self.levels)


def as_integers(values: Tensor) -> Tensor:
    """Views 8-bit floats as bytes, because torch and older GPUs have few operations on them."""
    return values.view(torch.uint8) if values.itemsize == 1 and values.is_floating_point() else values


def _planes(codes: Tensor, bits: int) -> tuple[Tensor, Tensor | None]:
    if bits in (4, 8):
        return _to_words(codes, bits), None
    return _to_words(codes & 15, 4), _to_words(codes >> 4, bits - 4)


def _to_words(codes: Tensor, bits: int) -> Tensor:
    """Packs codes of 1, 2, 4 or 8 bits, each given as a byte."""
    pairs = codes.contiguous().view(torch.int16)  # a byte of even inputs, and a byte of odd ones
    for width in (1, 2, 4):
        if width >= bits:
            two = pairs.view(torch.int32)
            pairs = (two | two >> 16 - width).to(torch.int16)
    words = pairs.view(torch.int32)
    difference = (words ^ words >> 8) & 0xFF00  # to exchange each word's two middle bytes
    return words ^ difference * 0x101


def _from_words(words: Tensor, bits: int) -> Tensor:
    places = torch.arange(32 // bits, dtype=torch.int32, device=words.device)
    return (words[..., None] >> places // 2 * bits + places % 2 * 16).to(torch.uint8).flatten(1) & (1 << bits) - 1


def _by_block(rows: Tensor) -> Tensor:
    return torch.unflatten(_pad(rows, -len(rows) % BLOCK_OUTPUTS, 0), 0, (-1, BLOCK_OUTPUTS)).transpose(1, 2)


def _pad(values: Tensor, rows: int, columns: int) -> Tensor:
    return functional.pad(as_integers(values), (0, columns, 0, rows)).view(values.dtype) if rows or columns else values
