"""Reads the block formats of GGUF files. A row is a run of blocks, each with its own scales and 32 or 256 codes."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from minedraft.checkpoints.formats.stored import Encoding, Rows, StoredWeight, unpack_bits

_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class BlockFormat(NamedTuple):
    encoding: Encoding
    fields: tuple[int, ...]  # the bytes of each of a block's fields
    unpack: Callable[..., Rows]  # takes the fields, each [blocks, bytes], and returns a row for each block


def read_blocks(data: Tensor, kind: str, outputs: int, inputs: int) -> StoredWeight:
    """`data` is the bytes of an [outputs, inputs] matrix in the format `kind`."""
    encoding, fields, unpack = FORMATS[kind]
    rows = data.view(outputs, -1)

    def read(start: int, stop: int) -> Rows:
        blocks = unpack(*rows[start:stop].reshape(-1, sum(fields)).split(fields, 1))
        return blocks.map(lambda each: each.reshape(stop - start, -1))

    return StoredWeight(outputs, inputs, encoding, read)


def _half(field: Tensor) -> Tensor:
    return field.view(torch.float16)


def _planes(field: Tensor, run: int, bits: int) -> Tensor:
    """Unpacks codes where the lowest `bits` of `run` bytes are consecutive codes, then their next bits, and so on."""
    runs = field.unflatten(1, (-1, run))
    return torch.stack([runs >> shift & 2**bits - 1 for shift in range(0, 8, bits)], 2).flatten(1)


def _q4_0(scale: Tensor, nibbles: Tensor) -> Rows:
    return Rows(_planes(nibbles, 16, 4), _half(scale))


def _q4_1(scale: Tensor, offset: Tensor, nibbles: Tensor) -> Rows:
    return _q4_0(scale, nibbles)._replace(offsets=_half(offset))


def _q5_0(scale: Tensor, high: Tensor, nibbles: Tensor) -> Rows:
    return Rows(_planes(nibbles, 16, 4) | unpack_bits(high, 1) << 4, _half(scale))


def _q5_1(scale: Tensor, offset: Tensor, high: Tensor, nibbles: Tensor) -> Rows:
    return _q5_0(scale, high, nibbles)._replace(offsets=_half(offset))


def _q8_0(scale: Tensor, codes: Tensor) -> Rows:
    return Rows(codes, _half(scale))


def _q4_k(scale: Tensor, offset: Tensor, first: Tensor, second: Tensor, third: Tensor, *codes: Tensor) -> Rows:
    """Also Q5_K, whose codes have a plane of high bits first.

    Eight scales and eight offsets have 6 bits each. The last four of each are the nibbles of `third`, below the top
    2 bits of `first` or of `second`.
    """
    scales = torch.cat([first & 63, third & 15 | first >> 6 << 4], 1).view(torch.int8)
    offsets = torch.cat([second & 63, third >> 4 | second >> 6 << 4], 1).view(torch.int8)
    levels = _planes(codes[-1], 32, 4)
    if len(codes) > 1:
        levels |= _planes(codes[0], 32, 1) << 4
    return Rows(levels, scales, None, offsets, _half(scale), -_half(offset))


def _q6_k(nibbles: Tensor, high: Tensor, scales: Tensor, scale: Tensor) -> Rows:
    codes = _planes(nibbles, 64, 4) | _planes(high, 32, 2) << 4
    return Rows(codes, scales.view(torch.int8), block_scales=_half(scale))


def _iq4_xs(scale: Tensor, high: Tensor, low: Tensor, nibbles: Tensor) -> Rows:
    scales = (unpack_bits(low, 4) | unpack_bits(high, 2) << 4).view(torch.int8) - 32
    return Rows(_planes(nibbles, 16, 4), scales, block_scales=_half(scale))


def _levels(bits: int, least: int) -> partial[Encoding]:
    return partial(Encoding, bits, tuple(range(least, least + 2**bits)))


FORMATS = {
    "Q4_0": BlockFormat(_levels(4, -8)(group=32), (2, 16), _q4_0),
    "Q4_1": BlockFormat(_levels(4, 0)(group=32), (2, 2, 16), _q4_1),
    "Q5_0": BlockFormat(_levels(5, -16)(group=32), (2, 4, 16), _q5_0),
    "Q5_1": BlockFormat(_levels(5, 0)(group=32), (2, 2, 4, 16), _q5_1),
    "Q8_0": BlockFormat(Encoding(8, group=32), (2, 32), _q8_0),
    "Q4_K": BlockFormat(_levels(4, 0)(group=32, block=256), (2, 2, 4, 4, 4, 128), _q4_k),
    "Q5_K": BlockFormat(_levels(5, 0)(group=32, block=256), (2, 2, 4, 4, 4, 32, 128), _q4_k),
    "Q6_K": BlockFormat(_levels(6, -32)(group=16, block=256), (128, 64, 16, 2), _q6_k),
    "IQ4_NL": BlockFormat(Encoding(4, _IQ4_LEVELS, group=32), (2, 16), _q4_0),
    "IQ4_XS": BlockFormat(Encoding(4, _IQ4_LEVELS, group=32, block=256), (2, 2, 4, 128), _iq4_xs),
}
