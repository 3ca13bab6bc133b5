"""A layer of latent attention as the C structure of csrc/latent.h, for the native forward."""

from ctypes import POINTER, Structure, c_float, c_int32, c_void_p
from typing import Any

import torch

from minedraft.runtime.backends.base import Backend
from minedraft.runtime.backends.cpu import abi
from minedraft.runtime.backends.cpu.experts import CpuExperts
from minedraft.runtime.backends.cpu.lora import lora_address
from minedraft.runtime.layers.latent import AbsorbedProjection
from minedraft.runtime.layers.linear import load_linear
from minedraft.runtime.layers.lora import lora_weights


class LatentAttention(Structure):
    _fields_ = (
        ("serial", POINTER(c_void_p)),
        *((name, POINTER(abi.Linear)) for name in ("keys", "values")),
        *((name, c_void_p) for name in ("query_norm", "latent_norm")),
        ("query_proj", abi.Linear),
        ("query_lora", c_void_p),
        ("interleaved", c_int32),
        ("epsilon", c_float),
    )


class NativeLatentAttention:
    """Loads what transformers' unsharded attention module has between its first projections and `o_proj`.

    `native` holds only addresses, so this object keeps the weights.
    """

    def __init__(self, attention: Any, backend: Backend, dtype: torch.dtype) -> None:
        assert isinstance(backend.experts, CpuExperts)
        self.scale: float = attention.scaling
        self._absorbed: list[Any] = list(AbsorbedProjection(attention, backend, dtype).children())  # keys, values
        query_proj: Any = attention.q_b_proj and load_linear([attention.q_b_proj], backend, dtype)
        self._query_proj = query_proj
        norms = attention.q_a_layernorm, attention.kv_a_layernorm
        self._norms = [norm and norm.weight.to(torch.float32, copy=True) for norm in norms]
        self.native = LatentAttention(
            backend.experts.serial_pools,
            *(matrices.native for matrices in self._absorbed),
            *map(abi.address, self._norms),
            query_proj.packed.native if query_proj else abi.Linear(),
            lora_address(lora_weights(query_proj)),
            bool(getattr(attention.config, "rope_interleave", True)),
            attention.kv_a_layernorm.variance_epsilon,
        )
