"""The weights of a decoder, in the form that the fused forwards take."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from minedraft.checkpoints.recurrent import HYBRID_FAMILIES
from minedraft.runtime.backends.base import Backend
from minedraft.runtime.backends.cpu.latent import NativeLatentAttention
from minedraft.runtime.backends.cpu.linear import PackedWeights
from minedraft.runtime.backends.cpu.moe import NativeMoe
from minedraft.runtime.backends.delta_rule import DeltaWeights
from minedraft.runtime.layers.decoder import LayerConfig
from minedraft.runtime.layers.delta_net import delta_weights
from minedraft.runtime.layers.linear import load_linear, load_linear_layers
from minedraft.runtime.layers.quantized import replace_embedding_table


@dataclass(frozen=True)
class LlamaLayerWeights:
    input_layernorm: Tensor
    post_attention_layernorm: Tensor  # the norm before the MLP
    qkv_proj: nn.Module
    o_proj: nn.Module
    gate_up_proj: nn.Module | None = None  # this and `down_proj` are set unless `moe` is
    down_proj: nn.Module | None = None
    q_norm: Tensor | None = None  # Qwen3 and Gemma 3 normalise each head of the queries and keys
    k_norm: Tensor | None = None
    # Gemma 2 and 3 normalise the outputs of attention and of the MLP.
    output_norms: tuple[Tensor | None, Tensor | None] = (None, None)
    # Only the native CPU forward runs these. In a gated delta net, `qkv_proj` also gives z, and `gates_proj` b and a.
    delta_net: DeltaWeights | None = None
    gates_proj: nn.Module | None = None
    moe: NativeMoe | None = None
    sinks: Tensor | None = None
    latent: NativeLatentAttention | None = None  # with it, `qkv_proj` gives the rows that csrc/latent.h describes


@dataclass(frozen=True)
class LlamaWeights:
    """One rank's weights. Linear layers are loaded, and norm weights are in the dtype of the activations."""

    config: Any  # transformers' config
    layer_config: LayerConfig  # the sizes on this rank
    embedding: nn.Module
    rotary: nn.Module  # transformers' module
    layers: list[LlamaLayerWeights]
    norm: Tensor
    lm_head: nn.Module


def load_llama_weights(model: Any, backend: Backend, dtype: torch.dtype, world_size: int = 1) -> LlamaWeights:
    """Takes the weights of a transformers model that is already sharded and on its device."""
    config = model.config.get_text_config()

    def norm(module: Any) -> Tensor:
        weight: Tensor = module.weight.to(backend.activation_dtype(dtype), copy=True)
        return weight + 1 if config.model_type.startswith(("gemma", *HYBRID_FAMILIES)) else weight

    def linear(module: nn.Module) -> nn.Module:
        holder = nn.Sequential(module)  # `module` is a linear layer, or a tensor-parallel wrapper around one
        load_linear_layers(holder, backend, dtype)
        return holder[0]

    def merged(parent: nn.Module, name: str, *parts: str) -> nn.Module:
        if hasattr(parent, name):  # Phi-3's checkpoints have them merged
            return linear(getattr(parent, name))
        return load_linear([getattr(parent, part) for part in parts], backend, dtype)

    def attention(source: Any) -> dict[str, Any]:
        if hasattr(source, "kv_a_proj_with_mqa"):
            return latent_attention(source)
        norms = {name: norm(getattr(source, name)) for name in ("q_norm", "k_norm") if hasattr(source, name)}
        return {
            "qkv_proj": merged(source, "qkv_proj", "q_proj", "k_proj", "v_proj"),
            "o_proj": linear(source.o_proj),
            "sinks": source.sinks.to(torch.float32, copy=True) if hasattr(source, "sinks") else None,
            **norms,
        }

    def latent_attention(source: Any) -> dict[str, Any]:
        return {
            "qkv_proj": merged(source, "qkv_a_proj", "q_a_proj" if source.q_a_proj else "q_proj", "kv_a_proj_with_mqa"),
            "o_proj": linear(source.o_proj),
            "latent": NativeLatentAttention(source, backend, dtype),
        }

    def delta_net(source: Any) -> dict[str, Any]:
        return {
            "qkv_proj": merged(source, "in_proj_qkvz", "in_proj_qkv", "in_proj_z"),
            "gates_proj": merged(source, "in_proj_ba", "in_proj_b", "in_proj_a"),
            "o_proj": linear(source.out_proj),
            "delta_net": delta_weights(source),
        }

    def mlp(source: Any) -> dict[str, Any]:
        if hasattr(source, "experts"):
            return {"moe": NativeMoe(source, backend, dtype)}
        return {
            "gate_up_proj": merged(source, "gate_up_proj", "gate_proj", "up_proj"),
            "down_proj": linear(source.down_proj),
        }

    def layer(source: Any) -> LlamaLayerWeights:
        after_attention, four_norms = (
            norm(source.post_attention_layernorm),
            hasattr(source, "pre_feedforward_layernorm"),
        )
        return LlamaLayerWeights(
            input_layernorm=norm(source.input_layernorm),
            post_attention_layernorm=norm(source.pre_feedforward_layernorm) if four_norms else after_attention,
            output_norms=(after_attention, norm(source.post_feedforward_layernorm)) if four_norms else (None, None),
            **(delta_net(source.linear_attn) if hasattr(source, "linear_attn") else attention(source.self_attn)),
            **mlp(source.mlp),
        )

    decoder, layer_config = model.get_decoder(), LayerConfig.of(config, world_size)
    embedding = decoder.embed_tokens
    tied = getattr(model.lm_head, "weight", None) is embedding.weight
    lm_head = linear(model.lm_head)
    if tied and isinstance(packed := getattr(lm_head, "packed", None), PackedWeights):
        replace_embedding_table(embedding, packed)
    # This loads a quantised table. It copies another, which alone would keep the whole checkpoint file mapped.
    load_linear_layers(embedding, backend, dtype)
    return LlamaWeights(
        config=model.config,
        layer_config=layer_config,
        embedding=embedding,
        rotary=decoder.rotary_emb,
        layers=[layer(source) for source in decoder.layers],
        norm=norm(decoder.norm),
        lm_head=lm_head,
    )
