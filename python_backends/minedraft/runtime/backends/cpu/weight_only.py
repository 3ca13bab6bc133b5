"""Linear layers of quantised checkpoints on the native kernel, with the ctypes declarations of csrc/weight_only.h."""

import ctypes
from collections.abc import Sequence
from ctypes import Structure, c_int32, c_uint8, c_void_p
from typing import Any

import torch
from torch import Tensor, nn

from minedraft.checkpoints.formats.stored import Rows
from minedraft.runtime.backends.blocked_matrix import BlockedMatrix
from minedraft.runtime.backends.cpu import abi
from minedraft.runtime.backends.cpu.library import Library
from minedraft.runtime.backends.cpu.linear import PackedLinearMethod
from minedraft.runtime.backends.weight_only import WeightOnlyLinearMethod

_WEIGHT_ONLY = abi.QUANTIZED + 1
_CODES_4, _CODES_TABLE, _CODES_5, _CODES_6, _CODES_INT8, _CODES_FP8 = range(6)
_SCALE_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.int8, torch.float8_e4m3fn, torch.float8_e8m0fnu)


class _Scales(Structure):
    _fields_ = (("data", c_void_p), ("type", c_int32), ("count", c_int32))

    @classmethod
    def of(cls, values: Tensor | None) -> "_Scales":
        return cls() if values is None else cls(values.data_ptr(), _SCALE_TYPES.index(values.dtype), values.shape[1])


class _Matrix(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("next", "codes", "high_bits", "order")),
        *((name, _Scales) for name in Rows._fields[1:]),
        *((name, c_int32) for name in ("inputs", "outputs", "kind", "group", "block", "least_level")),
        ("table", c_uint8 * 16),
    )

    @classmethod
    def of(cls, matrix: BlockedMatrix) -> "_Matrix":
        encoding = matrix.encoding
        kind = {4: _CODES_4, 5: _CODES_5, 6: _CODES_6, 8: _CODES_FP8 if encoding.fp8 else _CODES_INT8}[encoding.bits]
        least = min(encoding.levels, default=0)
        return cls(
            *map(abi.address, (None, matrix.tensors.codes, matrix.high_bits, matrix.order)),
            *map(_Scales.of, matrix.tensors[1:]),
            *(matrix.inputs, matrix.outputs, _CODES_TABLE if encoding.needs_table else kind),
            *(encoding.group, encoding.block, least, tuple(level - least for level in encoding.levels[:16])),
        )


class _PackedMatrices:
    """A layer's matrices and bias as md_linear takes them. `native` has only addresses, so this keeps their targets."""

    def __init__(self, layer: Any) -> None:
        self._matrices = layer.matrices
        self._bias = None if layer.bias is None else layer.bias.float()
        self._structures = [_Matrix.of(matrix) for matrix in layer.matrices]
        for structure, following in zip(self._structures, self._structures[1:], strict=False):
            structure.next = ctypes.addressof(following)
        self.native = abi.Linear(
            weight=ctypes.addressof(self._structures[0]),
            bias=abi.address(self._bias),
            inputs=layer.in_features,
            outputs=layer.out_features,
            dtype=_WEIGHT_ONLY,
        )


class CpuWeightOnlyLinearMethod(WeightOnlyLinearMethod):
    """Quantised checkpoints' layers, multiplied by csrc/weight_only.c."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self._packed = PackedLinearMethod(library, torch.float32)  # it runs whatever md_linear takes

    def load(self, sources: Sequence[Any]) -> nn.Module:
        layer: Any = super().load(sources)
        layer.packed = _PackedMatrices(layer)
        loaded: nn.Module = layer
        return loaded

    def apply(self, layer: Any, x: Tensor) -> Tensor:
        return self._packed.apply(layer, x)

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        return self._library.arena.zeros(shape, dtype)
