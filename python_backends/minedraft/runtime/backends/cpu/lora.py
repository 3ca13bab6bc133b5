"""LoRA on the native kernels of csrc/lora.c."""

from ctypes import POINTER, Structure, addressof, c_int, c_int32, c_void_p
from typing import Any

from torch import Tensor

from minedraft.runtime.backends.cpu import abi
from minedraft.runtime.backends.cpu.library import Library
from minedraft.runtime.backends.lora import AdapterRows, ExpertLora, LoraKernels, LoraWeights


class NativeLora(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("a", "b", "scales", "spans", "bounds")),
        *((name, c_int32) for name in ("a_stride", "b_stride", "inputs", "outputs", "parts", "max_rank", "dtype")),
    )

    @classmethod
    def of(cls, weights: LoraWeights) -> "NativeLora":
        """Returns the structure that `weights` keeps."""
        if not weights.kept:
            weights.kept["native"] = cls._new(weights)
        native: NativeLora = weights.kept["native"]
        return native

    @classmethod
    def _new(cls, weights: LoraWeights) -> "NativeLora":
        addresses = map(abi.address, (weights.a, weights.b, weights.scales, weights.spans, weights.bounds))
        sizes = weights.inputs, weights.outputs, weights.num_parts, weights.max_rank
        return cls(*addresses, weights.a.stride(0), weights.b.stride(0), *sizes, abi.DTYPES[weights.a.dtype])


class NativeAdapterRows(Structure):
    _fields_ = (("adapters", c_void_p), ("tiles", c_void_p), ("max_tiles", c_int32))

    @classmethod
    def of(cls, rows: AdapterRows) -> "NativeAdapterRows":
        return cls(rows.adapters.data_ptr(), rows.tiles.data_ptr(), len(rows.tiles))


class NativeExpertLora(Structure):
    _fields_ = (("gate_up", c_void_p), ("down", c_void_p), ("count", c_int32))

    @classmethod
    def of(cls, lora: ExpertLora) -> "NativeExpertLora":
        return cls(lora_address(lora.gate_up), lora_address(lora.down), lora.num_experts)


def lora_address(weights: LoraWeights | None) -> int | None:
    return None if weights is None else addressof(NativeLora.of(weights))


class CpuLora(LoraKernels):
    def __init__(self, library: Library) -> None:
        self._library = library
        for function in (library.functions.md_lora, library.functions.md_lora_expand):
            function.argtypes = [c_void_p, POINTER(NativeLora), POINTER(NativeAdapterRows), c_void_p, c_int, c_void_p]
            function.restype = None

    def add(self, weights: LoraWeights, rows: AdapterRows, x: Tensor, y: Tensor) -> None:
        self._call(self._library.functions.md_lora, weights, rows, x.float(), y)

    def expand(self, weights: LoraWeights, rows: AdapterRows, shrunk: Tensor, y: Tensor) -> None:
        self._call(self._library.functions.md_lora_expand, weights, rows, shrunk, y)

    def run_experts(
        self, experts: Any, lora: ExpertLora, rows: AdapterRows, x: Tensor, indices: Tensor, weights: Tensor
    ) -> Tensor:
        layers = experts.gate_up_proj, experts.down_proj
        if not all(hasattr(each, "native") for each in layers):
            return super().run_experts(experts, lora, rows, x, indices, weights)
        native = experts.backend.native(*layers, experts.activation)
        native.routed_lora = NativeExpertLora.of(lora)
        total: Tensor = experts.backend.run_native(native, NativeAdapterRows.of(rows), x, indices, weights)
        return total

    def _call(self, function: Any, weights: LoraWeights, rows: AdapterRows, x: Tensor, y: Tensor) -> None:
        sums = y.float()
        native = NativeLora.of(weights), NativeAdapterRows.of(rows)
        function(self._library.thread_pool, *native, x.data_ptr(), len(y), sums.data_ptr())
        if sums is not y:
            y.copy_(sums)
