"""Llama-shaped models in one native call a pass, on the same kernels as the generic forward."""

from typing import Any

import torch
from torch import Tensor

from minedraft.protocol import Needs
from minedraft.runtime.linears import take_joined
from minedraft.runtime.native import abi
from minedraft.runtime.native.library import Library
from minedraft.runtime.native.linear import PackedLinear
from minedraft.runtime.pages import Pages
from minedraft.runtime.passes import Output, PagedPass


class NativeLlama:
    """Copies what it needs from `model`, and frees that model's linear layers as it goes."""

    def __init__(self, model: Any, library: Library, dtype: torch.dtype, positions: int, needs: Needs) -> None:
        self._library = library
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
        final = [len(body.layers) + 1] * (needs.final != "none")
        self._taps = torch.tensor([*needs.taps, *final], dtype=torch.int32)
        self._native = abi.Llama(
            self._layers,
            self._floats(body.norm.weight),
            self._floats(torch.cat([cosines[0, :, :half], sines[0, :, :half]], dim=1)),
            self._taps.data_ptr(),
            self._linear(model.lm_head),
            len(body.layers),
            len(self._taps),
            model.config.rms_norm_eps,
        )

    def __call__(self, tokens: Tensor, paged: PagedPass, _features: Tensor | None = None) -> Output:
        layout = paged.layout
        if paged.pool is not self._pool:
            self._pool = paged.pool
            for layer, pages in zip(self._layers, paged.pool, strict=True):
                layer.attention = abi.Attention.of(pages, self._heads, self._scale)
        hidden = self._embeddings.index_select(0, tokens).float()
        logits = hidden.new_empty(len(layout.wanted), self._native.head.outputs)
        features = hidden.new_empty(len(hidden), len(self._taps) * hidden.shape[1]) if len(self._taps) else None
        self._library.functions.md_llama(
            self._library.team,
            self._native,
            abi.Pass.of(layout),
            hidden.data_ptr(),
            layout.wanted.data_ptr(),
            len(logits),
            logits.data_ptr(),
            abi.address(features),
        )
        return Output(logits, features)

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
        packed = PackedLinear(self._library, *take_joined(*parts), self._dtype)
        self._referenced.append(packed)
        return packed.native
