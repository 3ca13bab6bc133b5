"""The gated delta net's recurrence by csrc/delta_rule.c."""

from ctypes import POINTER, Structure, c_float, c_int32, c_void_p

import torch
from torch import Tensor

from minedraft.runtime.attention_metadata import AttentionMetadata
from minedraft.runtime.backends.base import flatten_heads
from minedraft.runtime.backends.cpu import abi
from minedraft.runtime.backends.cpu.library import Library
from minedraft.runtime.backends.delta_rule import DeltaRule, DeltaWeights
from minedraft.runtime.kv_cache import LayerCache


class DeltaNet(Structure):
    """The structure in csrc/delta_rule.h."""

    _fields_ = (
        *((name, c_void_p) for name in ("conv", "decay_rates", "dt_bias", "norm", "matrices", "lengths", "log")),
        *((name, c_int32) for name in ("key_heads", "value_heads", "key_dim", "value_dim", "conv_size")),
        *((name, c_int32) for name in ("max_drafts", "num_running", "block_size", "held_back", "dtype", "group")),
        ("epsilon", c_float),
    )

    @classmethod
    def of(cls, cache: LayerCache, weights: DeltaWeights) -> "DeltaNet":
        states = cache.recurrent
        assert states is not None
        addresses = map(abi.address, (*weights[:4], states.matrices, states.lengths, states.log))
        limits = states.max_drafts, states.num_running, states.block_size, states.held_back
        return cls(*addresses, *states.spec, *limits, abi.DTYPES[states.log.dtype], cache.group, weights.epsilon)


class CpuDeltaRule(DeltaRule):
    def __init__(self, library: Library) -> None:
        self._library, self._function = library, library.functions.md_delta_rule
        pointers = POINTER(DeltaNet), POINTER(abi.AttentionMetadata), c_void_p, POINTER(abi.Heads), c_void_p
        self._function.restype, self._function.argtypes = None, [c_void_p, *pointers]

    def run(
        self,
        cache: LayerCache,
        metadata: AttentionMetadata,
        weights: DeltaWeights,
        qkv: Tensor,
        z: Tensor,
        b: Tensor,
        a: Tensor,
    ) -> Tensor:
        inputs, out = [flatten_heads(each.float()) for each in (qkv, z, b, a)], torch.empty(z.shape)
        self._function(
            self._library.thread_pool,
            DeltaNet.of(cache, weights),
            abi.AttentionMetadata.of(metadata),
            abi.address(metadata.committed_ends),
            (abi.Heads * 4)(*(abi.Heads(each.data_ptr(), each.stride(0)) for each in inputs)),
            out.data_ptr(),
        )
        return out.to(z.dtype)
