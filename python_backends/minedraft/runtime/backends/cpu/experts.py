"""Routing and experts on the native kernels, with the ctypes declarations of csrc/experts.h."""

import weakref
from collections.abc import Iterable, Sequence
from ctypes import POINTER, Structure, c_float, c_int, c_int32, c_void_p
from typing import Any

import torch
from torch import Tensor, nn

from minedraft.runtime.backends.cpu import abi
from minedraft.runtime.backends.cpu.library import Library
from minedraft.runtime.backends.cpu.lora import NativeAdapterRows, NativeExpertLora
from minedraft.runtime.backends.experts import Activation, ExpertsBackend, LoadLinear, Routing


class NativeRouting(Structure):
    _fields_ = (
        ("bias", c_void_p),
        *((name, c_int32) for name in ("experts", "top_k", "sigmoid", "normalize")),
        ("scale", c_float),
        *((name, c_int32) for name in ("groups", "top_groups")),
    )


class NativeExperts(Structure):
    _fields_ = (
        ("serial", POINTER(c_void_p)),
        ("gate_up", POINTER(abi.Linear)),
        ("down", POINTER(abi.Linear)),
        ("count", c_int32),
        *((name, c_float) for name in Activation._fields),
        *((name, NativeExpertLora) for name in ("routed_lora", "shared_lora")),
    )


class PackedGroups(nn.ModuleList):
    """Loaded layers whose weights are packed for the native kernels. `native` is the C array of them."""

    def __init__(self, layers: Iterable[Any]) -> None:
        layers = list(layers)
        super().__init__(layers)
        self.native = (abi.Linear * len(layers))(*(layer.packed.native for layer in layers))


class CpuExperts(ExpertsBackend):
    """Runs weights of any format that `md_linear` multiplies, and others in torch. The library has `threads`."""

    def __init__(self, library: Library, threads: int) -> None:
        self._library, functions, pointer = library, library.functions, c_void_p
        adapters = POINTER(NativeAdapterRows)
        for name, arguments in (
            ("md_route", [POINTER(NativeRouting), pointer, c_int, pointer, pointer]),
            ("md_experts", [POINTER(NativeExperts), adapters, pointer, c_int, c_int, pointer, pointer, pointer, c_int]),
            ("md_moe", [pointer, adapters, pointer, c_int, pointer, c_int]),
            ("md_grouped_linear", [pointer, POINTER(abi.Linear), c_int, pointer, c_int, pointer]),
        ):
            function = getattr(functions, name)
            function.restype, function.argtypes = None, [pointer, *arguments]
        self.serial_pools = (c_void_p * (threads + 1))(*map(functions.md_thread_pool_create, [1] * (threads + 1)))
        for pool in self.serial_pools:
            weakref.finalize(self, functions.md_thread_pool_destroy, pool).atexit = False

    def load(self, groups: Sequence[Sequence[nn.Module]], load_linear: LoadLinear) -> nn.Module:
        layers = list(map(load_linear, groups))
        return PackedGroups(layers) if all(hasattr(each, "packed") for each in layers) else nn.ModuleList(layers)

    def route(self, logits: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
        logits = logits.float().contiguous()
        tokens, experts = logits.shape
        weights, indices = (
            logits.new_empty(tokens, routing.top_k),
            torch.empty(tokens, routing.top_k, dtype=torch.int32),
        )
        native = NativeRouting(abi.address(bias), experts, *routing)
        self._library.functions.md_route(
            self._library.thread_pool, native, logits.data_ptr(), tokens, weights.data_ptr(), indices.data_ptr()
        )
        return weights, indices

    def run_experts(
        self, gate_up: Any, down: Any, activation: Activation, x: Tensor, indices: Tensor, weights: Tensor
    ) -> Tensor:
        if not (isinstance(gate_up, PackedGroups) and isinstance(down, PackedGroups)):
            return super().run_experts(gate_up, down, activation, x, indices, weights)
        return self.run_native(self.native(gate_up, down, activation), None, x, indices, weights)

    def run_native(
        self, experts: NativeExperts, adapters: NativeAdapterRows | None, x: Tensor, indices: Tensor, weights: Tensor
    ) -> Tensor:
        rows, weights, indices = x.float().contiguous(), weights.float().contiguous(), indices.int().contiguous()
        y = torch.empty_like(rows)
        self._library.functions.md_experts(
            *(self._library.thread_pool, experts, adapters, rows.data_ptr(), *indices.shape),
            *(weights.data_ptr(), indices.data_ptr(), y.data_ptr(), 0),
        )
        return y.to(x.dtype)

    def multiply_groups(self, matrices: Any, x: Tensor) -> Tensor:
        rows = x.transpose(0, 1).float().contiguous()
        y = rows.new_empty(len(rows), len(x), matrices.native[0].outputs)
        self._library.functions.md_grouped_linear(
            *(self._library.thread_pool, self.serial_pools, matrices.native, len(rows)),
            *(rows.data_ptr(), len(x), y.data_ptr()),
        )
        return y.transpose(0, 1).to(x.dtype)

    def native(self, gate_up: PackedGroups, down: PackedGroups, activation: Activation) -> NativeExperts:
        """The C structure for these experts. It is valid while they and this object live."""
        return NativeExperts(self.serial_pools, gate_up.native, down.native, len(down), *activation)
