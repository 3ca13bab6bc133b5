"""Qwen3.5's decoder layer on a backend's fused kernels, with merged projections.

It takes the place of transformers' layer in the generic forward and in the MTP head, and has that layer's interface.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from minedraft.checkpoints.recurrent import HYBRID_FAMILIES
from minedraft.runtime.backends.base import Backend, FusedOps
from minedraft.runtime.forward_context import ForwardContext
from minedraft.runtime.layers.decoder import Rotary, Rotation
from minedraft.runtime.layers.delta_net import delta_weights, select_delta_rule
from minedraft.runtime.layers.linear import load_linear

Merge = Callable[[list[nn.Module]], nn.Module]  # loads source layers that share their input as one


def _norm_weight(norm: Any) -> Tensor:
    """The family's norms multiply by 1 + weight, which 16 bits would round."""
    weight: Tensor = norm.weight.float() + 1
    return weight


class _DeltaNet(nn.Module):
    def __init__(self, source: Any, backend: Backend, merge: Merge) -> None:
        super().__init__()
        self.layer_idx: int = source.layer_idx
        self._rule, self._weights = select_delta_rule(backend), delta_weights(source)
        self.in_proj_qkvz = merge([source.in_proj_qkv, source.in_proj_z])
        self.in_proj_ba = merge([source.in_proj_b, source.in_proj_a])
        self.out_proj: nn.Module = source.out_proj

    def forward(self, x: Tensor, _rotation: Rotation, context: ForwardContext) -> Tensor:
        qkv, z = self.in_proj_qkvz(x).tensor_split([self._weights.conv.shape[1]], dim=1)
        b, a = self.in_proj_ba(x).chunk(2, dim=1)
        mixed = self._rule.run(context.kv_cache[self.layer_idx], context.metadata, self._weights, qkv, z, b, a)
        output: Tensor = self.out_proj(mixed)
        return output


class _GatedAttention(nn.Module):
    def __init__(self, source: Any, fused: FusedOps, merge: Merge) -> None:
        super().__init__()
        self.layer_idx: int = source.layer_idx
        self._fused, self._head_dim, self._epsilon = fused, source.head_dim, source.config.rms_norm_eps
        self._norm_weights = _norm_weight(source.q_norm), _norm_weight(source.k_norm)
        self.qkv_proj = merge([source.q_proj, source.k_proj, source.v_proj])
        self.o_proj: nn.Module = source.o_proj

    def forward(self, x: Tensor, rotation: Rotation, context: ForwardContext) -> Tensor:
        qkv, cache = self.qkv_proj(x).unflatten(1, (-1, self._head_dim)), context.kv_cache[self.layer_idx]
        queries = self._fused.rotate_and_store(
            cache, context.metadata, qkv, rotation, self._norm_weights, self._epsilon, gated=True
        )
        gates = qkv[:, 1 : 2 * queries.shape[1] : 2]
        attended = context.attend(self.layer_idx, queries, self._head_dim**-0.5)
        output: Tensor = self.o_proj((attended * gates.sigmoid()).flatten(1))
        return output


class _Mlp(nn.Module):
    def __init__(self, source: Any, fused: FusedOps, merge: Merge) -> None:
        super().__init__()
        self._fused, self.gate_up_proj = fused, merge([source.gate_proj, source.up_proj])
        self.down_proj: nn.Module = source.down_proj

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.down_proj(self._fused.silu_and_mul(self.gate_up_proj(x.flatten(0, -2))))
        return output


class _DecoderLayer(nn.Module):
    def __init__(self, source: Any, backend: Backend, fused: FusedOps, merge: Merge) -> None:
        super().__init__()
        self._fused, self._epsilon = fused, source.input_layernorm.eps
        self._norm_weights = _norm_weight(source.input_layernorm), _norm_weight(source.post_attention_layernorm)
        recurrent, sparse = hasattr(source, "linear_attn"), hasattr(source.mlp, "shared_expert")
        self.mixer = (
            _DeltaNet(source.linear_attn, backend, merge)
            if recurrent
            else _GatedAttention(source.self_attn, fused, merge)
        )
        if sparse:
            source.mlp.shared_expert = _Mlp(source.mlp.shared_expert, fused, merge)
        self.mlp: nn.Module = source.mlp if sparse else _Mlp(source.mlp, fused, merge)

    def forward(self, hidden_states: Tensor, position_embeddings: Rotation, minedraft_state: Any, **_: Any) -> Tensor:
        """`hidden_states` is [1, tokens, hidden], and `minedraft_state` the generic forward's `AttentionState`."""
        minedraft_state.layers_run.append(self.mixer.layer_idx)
        normed = self._fused.rms_norm(hidden_states[0], self._norm_weights[0], self._epsilon)
        mixed = self.mixer(normed, position_embeddings, minedraft_state.forward_context)
        normed, residual = self._fused.add_rms_norm(mixed[None], hidden_states, self._norm_weights[1], self._epsilon)
        output: Tensor = residual + self.mlp(normed)
        return output


class _TextRotary(nn.Module):
    """Has the interface of the family's rotary embedding, whose three rows of positions are equal for text."""

    def __init__(self, source: Any) -> None:
        super().__init__()
        self.rotary = Rotary(source.config, source)

    def forward(self, x: Tensor, position_ids: Tensor) -> Rotation:
        rotation: Rotation = self.rotary(position_ids[0, 0], x.dtype)
        return rotation


def fuse_qwen3_5(model: nn.Module, backend: Backend, dtype: torch.dtype) -> None:
    """Replaces the layers of each Qwen3.5 decoder in `model`, in place, if the backend has fused kernels.

    Their linear layers must be on their device, sharded, and not loaded yet.
    """
    if backend.fused is None:
        return
    merge = partial(load_linear, backend=backend, dtype=dtype)
    decoders: list[Any] = [module for module in model.modules() if hasattr(module, "rotary_emb")]
    for decoder in decoders:
        if getattr(decoder, "config", None) and decoder.config.model_type in HYBRID_FAMILIES:
            decoder.rotary_emb = _TextRotary(decoder.rotary_emb)
            for index in range(len(decoder.layers)):
                decoder.layers[index] = _DecoderLayer(decoder.layers[index], backend, backend.fused, merge)
