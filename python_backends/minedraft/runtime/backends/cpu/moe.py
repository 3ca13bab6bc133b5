"""A whole MoE layer as the C structure that `md_moe` runs, for the native forwards."""

from collections.abc import Sequence
from ctypes import Structure, c_void_p
from typing import Any

import torch

from minedraft.runtime.backends.base import Backend
from minedraft.runtime.backends.cpu import abi
from minedraft.runtime.backends.cpu.experts import CpuExperts, NativeExperts, NativeRouting, PackedGroups
from minedraft.runtime.backends.cpu.lora import NativeExpertLora, lora_address
from minedraft.runtime.backends.lora import ExpertLora
from minedraft.runtime.layers.experts import split_experts
from minedraft.runtime.layers.linear import load_linear, load_linear_layers
from minedraft.runtime.layers.lora import lora_weights


class Moe(Structure):
    _fields_ = (
        ("router", abi.Linear),
        ("shared_gate", abi.Linear),
        ("routing", NativeRouting),
        ("experts", NativeExperts),
        ("router_lora", c_void_p),
        ("shared_gate_lora", c_void_p),
    )


class NativeMoe:
    """Loads transformers' unsharded MoE block, whose router must be in `layers.router.ROUTINGS`.

    The block's shared expert must not be loaded yet. `native` holds only addresses, so this object keeps the weights.
    """

    def __init__(self, block: Any, backend: Backend, dtype: torch.dtype) -> None:
        assert isinstance(backend.experts, CpuExperts)
        shared_gate_up: Sequence[Any] = ()
        shared_down: Sequence[Any] = ()
        for name in ("shared_expert", "shared_experts"):
            if (shared := getattr(block, name, None)) is not None:
                shared_gate_up = [load_linear([shared.gate_proj, shared.up_proj], backend, dtype)]
                shared_down = [load_linear([shared.down_proj], backend, dtype)]
                setattr(block, name, None)
        split_experts(block, force=True)
        load_linear_layers(block, backend, dtype)
        experts, router = block.experts, block.router if hasattr(block, "router") else block.gate
        self._block = block
        self._gate_up = PackedGroups([*experts.gate_up_proj, *shared_gate_up])
        self._down = PackedGroups([*experts.down_proj, *shared_down])
        self._bias = None if router.bias is None else router.bias.clone()
        self.native = Moe(
            router.linear.packed.native,
            block.shared_expert_gate.packed.native if hasattr(block, "shared_expert_gate") else abi.Linear(),
            NativeRouting(abi.address(self._bias), len(experts.down_proj), *router.routing),
            backend.experts.native(self._gate_up, self._down, experts.activation),
            lora_address(lora_weights(router.linear)),
            lora_address(lora_weights(getattr(block, "shared_expert_gate", None))),
        )
        routed = experts.lora.weights if experts.lora else ExpertLora(None, None, len(experts.down_proj))
        self.native.experts.routed_lora = NativeExpertLora.of(routed)
        for gate_up, down in zip(shared_gate_up, shared_down, strict=True):
            self.native.experts.shared_lora = NativeExpertLora.of(
                ExpertLora(lora_weights(gate_up), lora_weights(down), 1)
            )
