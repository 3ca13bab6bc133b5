"""Quantises a matrix into the layout of csrc/quant.h, and calls the kernels on it."""

import hashlib
import mmap
from collections.abc import Iterator, Sequence
from ctypes import Structure, addressof, byref, c_int32, c_long, c_void_p
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from minedraft.runtime.backends.cpu import abi
from minedraft.runtime.backends.cpu.library import Library

BLOCK_OUTPUTS, _GROUP_INPUTS, _ALIGNMENT = 64, 256, 64  # QUANT_OUTPUTS, QUANT_GROUP and QUANT_ALIGNMENT in quant.h
_CHUNK_WEIGHTS = 1 << 20  # how many are converted to float32 at a time
_MAX_INPUT_SCALE_OCTAVES = 4
_OUTLIER_ENERGY = 9  # times the median
_MAX_INPUT_ENERGY = 256  # times the usual; it bounds the harm where an input is wrongly taken for a large one


class _NativeMatrix(Structure):
    _fields_ = (
        ("blocks", c_void_p),
        ("input_scales", c_void_p),
        ("inputs", c_int32),
        ("outputs", c_int32),
        ("bits", c_int32),
    )


class QuantizedMatrix:
    """An [outputs, inputs] matrix of 4, 5, 6 or 8 bits a weight. `data` is all its bytes, and starts zeroed."""

    def __init__(self, library: Library, outputs: int, inputs: int, bits: int) -> None:
        self.library, self.outputs, self.inputs, self.bits = library, outputs, inputs, bits
        padded = inputs + -inputs % _ALIGNMENT
        row_bytes = padded * bits // 8 + 2 * -(-inputs // _GROUP_INPUTS)
        self.data = library.arena.zeros((4 * padded + (outputs + -outputs % BLOCK_OUTPUTS) * row_bytes,), torch.uint8)
        self._input_scales = self.data[: 4 * padded].view(torch.float32)

    def native(self, outputs: int | None = None) -> Structure:
        """The C structure for the first `outputs` outputs, or all. It is valid while this object lives."""
        blocks = self.data.data_ptr() + self._input_scales.nbytes
        return _NativeMatrix(blocks, self.data.data_ptr(), self.inputs, outputs or self.outputs, self.bits)

    def fill(self, parts: Sequence[Tensor], factors: Sequence[Tensor] = (), gains: Tensor | None = None) -> None:
        """Quantises the concatenation of `parts` along the outputs, a few rows at a time.

        In a gated MLP, `factors` are the matrices whose outputs are multiplied to make this one's inputs.
        For an output head, `gains` are what the final norm multiplies the inputs by.
        """
        squares = [_column_squares(part) for part in parts]
        energy = _energy_from_columns(squares[-1]) if gains is None else _energy_from_gains(gains)
        scales = _input_scales(sum(squares) / (energy * _outlier_energy(factors)))
        self._input_scales[: self.inputs] = torch.from_numpy(scales)
        for first, rows in _chunks(parts):
            chunk = c_void_p(rows.ctypes.data), c_long(first), c_long(len(rows))
            self.library.functions.md_quantize(self._pool, byref(self.native()), *chunk)

    def rows(self, indices: Tensor) -> Tensor:
        """Returns the listed rows of the matrix in float32, [..., inputs]."""
        flat = indices.flatten().long().contiguous()
        listed = flat.tolist()
        if listed and not 0 <= min(listed) <= max(listed) < self.outputs:
            raise IndexError(f"an index is outside the {self.outputs} rows of the embedding table")
        out = torch.empty(*indices.shape, self.inputs, dtype=torch.float32)
        self.library.functions.md_dequantize(
            self._pool, byref(self.native()), c_void_p(flat.data_ptr()), c_long(len(listed)), c_void_p(out.data_ptr())
        )
        return out

    @property
    def _pool(self) -> c_void_p:
        return c_void_p(self.library.thread_pool)


class QuantizedWeights:
    """A matrix and its bias as the kernels' `Linear`, `native`. Outputs from `computed_outputs` on are -infinity."""

    def __init__(self, matrix: QuantizedMatrix, bias: Tensor | None, computed_outputs: int | None = None) -> None:
        self.matrix, self._bias = matrix, None if bias is None else bias.float().contiguous()
        self._native_matrix = matrix.native(min(computed_outputs or matrix.outputs, matrix.outputs))
        self.native = abi.Linear(
            weight=addressof(self._native_matrix),
            bias=abi.address(self._bias),
            inputs=matrix.inputs,
            outputs=matrix.outputs,
            dtype=abi.QUANTIZED,
        )


def _chunks(parts: Sequence[Tensor]) -> Iterator[tuple[int, NDArray[Any]]]:
    """Yields the concatenated `parts` in float32, whole blocks at a time in one buffer, with each chunk's first row."""
    inputs = parts[0].shape[1]
    step = BLOCK_OUTPUTS * max(1, _CHUNK_WEIGHTS // (BLOCK_OUTPUTS * inputs))
    # Not from malloc, whose heap would grow by a buffer for each matrix.
    memory = mmap.mmap(-1, 4 * step * inputs, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    buffer = torch.frombuffer(memory, dtype=torch.float32).view(step, inputs)
    for first in range(0, sum(map(len, parts)), step):
        filled, skip = 0, first
        for part in parts:
            rows = part[skip : skip + step - filled]
            buffer[filled : filled + len(rows)] = rows
            filled, skip = filled + len(rows), max(0, skip - len(part))
        yield first, buffer[:filled].numpy()


def _column_squares(part: Tensor) -> Any:
    return sum(np.square(rows, out=rows).sum(axis=0, dtype=np.float64) for _, rows in _chunks([part]))


def _energy_from_columns(squares: NDArray[Any]) -> NDArray[Any]:
    """Estimates each input's mean square, relative to the usual, from each column's sum of squares.

    Training leaves small weights where an input is always large. That is clearest in `v_proj` and `up_proj`, which
    are the last parts of their merged layers. The exponent is fitted to the inputs of SmolLM2.
    """
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        return _limited((np.median(squares) / squares) ** 2)


def _energy_from_gains(gains: Tensor) -> NDArray[Any]:
    """Estimates the same for an output head, whose columns do not show it.

    The few inputs that the final norm amplifies most are large before it too, hence the high exponent.
    """
    magnitudes = gains.double().abs().numpy()
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        return _limited((magnitudes / np.quantile(magnitudes, 0.9)) ** 8)


def _limited(energy: NDArray[Any]) -> NDArray[Any]:
    return np.nan_to_num(energy).clip(1, _MAX_INPUT_ENERGY)


def _outlier_energy(factors: Sequence[Tensor]) -> NDArray[Any]:
    """Estimates each input's mean square, relative to the usual. It is 1 but for the few that stand out.

    Those make a model's massive activations, which magnify the rounding errors of their weights. The norms of their
    rows understate them, so the ratio is squared.
    """
    energy = np.ones(1)
    for factor in factors:
        energy = energy * np.concatenate([np.square(rows, out=rows).sum(axis=1) for _, rows in _chunks([factor])])
    usual = np.median(energy) or np.inf
    return np.where(energy > _OUTLIER_ENERGY * usual, (energy / usual) ** 2, 1)


def _input_scales(squares: NDArray[Any]) -> NDArray[Any]:
    """Returns the factor that moves from each column of the weights to its input.

    `squares` is each column's sum of squares, divided by its input's expected one.

    The rotation spreads rounding errors evenly over a group, which is ruinous where small weights meet large inputs.
    Moving the square root of a column's norm balances the two. Fixed random signs keep a constant row from becoming
    one large value when it is rotated.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        octaves = np.nan_to_num(np.log2(squares / np.median(squares)) / 4)
    # Coarse steps keep the last bit of a logarithm from changing the model.
    octaves = np.round(4 * octaves.clip(-_MAX_INPUT_SCALE_OCTAVES, _MAX_INPUT_SCALE_OCTAVES)) / 4
    signs = np.frombuffer(hashlib.shake_128(b"signs").digest(len(squares)), np.uint8) % 2 * 2.0 - 1
    scales: NDArray[Any] = (signs * 2**octaves).astype(np.float32)
    return scales
