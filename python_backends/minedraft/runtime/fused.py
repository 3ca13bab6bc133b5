"""Llama-shaped models in one native call a pass, on the same kernels as the generic forward."""

from typing import Any

import torch
from torch import Tensor

from minedraft.runtime.attention import Pages
from minedraft.runtime.layout import Layout
from minedraft.runtime.linear import PackedLinear
from minedraft.runtime.native import abi
from minedraft.runtime.native.kernels import Kernels


def is_llama_shaped(config: Any) -> bool:
    return (
        config.model_type in ("llama", "mistral", "ministral", "qwen2", "qwen3")
        and config.hidden_act == "silu"
        and config.rope_parameters.get("partial_rotary_factor", 1) == 1
        and not getattr(config, "quantization_config", None)
    )


class FusedForward:
    """Copies what it needs from `model`, and frees that model's linear layers as it goes."""

    def __init__(self, model: Any, kernels: Kernels, dtype: torch.dtype, positions: int) -> None:
        self._kernels = kernels
        self._dtype = dtype
        self._referenced: list[object] = []  # the native structures hold only addresses
        self._pool: list[Pages] | None = None
        body = model.model
        self._embeddings: Tensor = body.embed_tokens.weight.clone()
        self._heads: int = model.config.num_attention_heads
        self._scale: float = body.layers[0].self_attn.scaling
        self._layers = (abi.Layer * len(body.layers))(*map(self._layer, body.layers))
        cosines, sines = body.rotary_emb(torch.empty(0), torch.arange(positions)[None])
        half = cosines.shape[-1] // 2
        self._native = abi.Llama(
            self._layers,
            self._floats(body.norm.weight),
            self._floats(torch.cat([cosines[0, :, :half], sines[0, :, :half]], dim=1)),
            self._linear(model.lm_head),
            len(body.layers),
            model.config.rms_norm_eps,
        )

    def __call__(self, tokens: Tensor, layout: Layout, pool: list[Pages]) -> Tensor:
        if pool is not self._pool:
            self._pool = pool
            for layer, pages in zip(self._layers, pool, strict=True):
                layer.attention = pages.native(self._heads, self._scale)
        hidden = self._embeddings.index_select(0, tokens).float()
        logits = hidden.new_empty(len(layout.wanted), self._native.head.outputs)
        self._kernels.library.md_llama(
            self._kernels.team,
            self._native,
            layout.native,
            hidden.data_ptr(),
            layout.wanted.ctypes.data,
            len(logits),
            logits.data_ptr(),
        )
        return logits

    def _layer(self, layer: Any) -> abi.Layer:
        attention, mlp = layer.self_attn, layer.mlp
        head_norms = (getattr(attention, name, None) for name in ("q_norm", "k_norm"))
        return abi.Layer(
            self._floats(layer.input_layernorm.weight),
            self._floats(layer.post_attention_layernorm.weight),
            *(None if norm is None else self._floats(norm.weight) for norm in head_norms),
            self._linear(attention.q_proj, attention.k_proj, attention.v_proj),
            self._linear(attention.o_proj),
            self._linear(mlp.gate_proj, mlp.up_proj),
            self._linear(mlp.down_proj),
        )

    def _floats(self, tensor: Tensor) -> int:
        copy = tensor.to(torch.float32, copy=True).contiguous()
        self._referenced.append(copy)
        return copy.data_ptr()

    def _linear(self, *parts: Any) -> abi.Linear:
        """Layers that share their input become one."""
        weight = torch.cat([part.weight for part in parts]) if len(parts) > 1 else parts[0].weight
        bias = None if parts[0].bias is None else torch.cat([part.bias for part in parts])
        packed = PackedLinear(self._kernels, weight, bias, self._dtype)
        self._referenced.append(packed)
        for part in parts:
            part.weight = None
        return packed.native
