"""A Llama-shaped decoder layer over packed tokens, with merged projections. Modules are named as in checkpoints."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from minedraft.runtime.forward_context import AttentionContext, ForwardContext
from minedraft.runtime.layers.fused import FusedModule
from minedraft.runtime.layers.linear import MergedLinear


@dataclass(frozen=True)
class LayerConfig:
    """A decoder layer's sizes and options. Head counts and the MLP's width are those of one rank."""

    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    epsilon: float
    qk_norm: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool

    @classmethod
    def of(cls, config: Any, world_size: int = 1) -> "LayerConfig":
        attention_bias = getattr(config, "attention_bias", False)
        return cls(
            hidden=config.hidden_size,
            intermediate=getattr(config, "intermediate_size", 0) // world_size,
            heads=config.num_attention_heads // world_size,
            kv_heads=max(1, config.num_key_value_heads // world_size),
            head_dim=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
            epsilon=config.rms_norm_eps,
            qk_norm=config.model_type == "qwen3",
            qkv_bias=attention_bias or config.model_type == "qwen2",
            output_bias=attention_bias,
            mlp_bias=getattr(config, "mlp_bias", False),
        )

    def norm(self, width: int = 0) -> nn.RMSNorm:
        return nn.RMSNorm(width or self.hidden, self.epsilon)


class Rotation(NamedTuple):
    """RoPE's cosines and sines for a batch, each [tokens, 1, head_dim]. The first half of the sines is negated."""

    cosines: Tensor
    sines: Tensor

    def apply(self, heads: Tensor) -> Tensor:
        return torch.addcmul(heads * self.cosines, heads.roll(heads.shape[-1] // 2, -1), self.sines)


class Rotary(nn.Module):
    """Computes RoPE's `Rotation` from positions, with the frequencies of transformers' `reference`, or else Llama's."""

    frequencies: Tensor

    def __init__(self, config: Any, reference: Any = None) -> None:
        super().__init__()
        with torch.device("cpu"):
            reference = reference or LlamaRotaryEmbedding(config)
        self.scale: float = reference.attention_scaling
        self.register_buffer("frequencies", torch.cat([-reference.inv_freq, reference.inv_freq]), persistent=False)

    def forward(self, positions: Tensor, dtype: torch.dtype) -> Rotation:
        angles = positions[:, None, None] * self.frequencies
        cosines, sines = angles.cos(), angles.sin()
        if self.scale != 1:
            cosines, sines = cosines * self.scale, sines * self.scale
        return Rotation(cosines.to(dtype), sines.to(dtype))


class Attention(FusedModule):
    """Self-attention for layer `index` of the KV cache. `inputs` is the width of its input."""

    def __init__(self, config: LayerConfig, index: int, inputs: int) -> None:
        super().__init__()
        self.layer_config, self.index = config, index
        width, kv_width = config.heads * config.head_dim, config.kv_heads * config.head_dim
        parts = {"q_proj": width, "k_proj": kv_width, "v_proj": kv_width}
        self.qkv_proj: nn.Module = MergedLinear(inputs, parts, config.qkv_bias)
        self.o_proj: nn.Module = nn.Linear(width, config.hidden, config.output_bias)
        if config.qk_norm:
            self.q_norm, self.k_norm = config.norm(config.head_dim), config.norm(config.head_dim)

    def store_kv(self, x: Tensor, rotation: Rotation, context: AttentionContext) -> Tensor:
        """Stores the keys and values of `x`, and returns its queries."""
        config = self.layer_config
        qkv = self.qkv_proj(x).unflatten(1, (-1, config.head_dim))
        if self.fused and isinstance(context, ForwardContext):
            norm_weights = (self.q_norm.weight, self.k_norm.weight) if config.qk_norm else None
            cache = context.kv_cache[self.index]
            return self.fused.rotate_and_store(cache, context.metadata, qkv, rotation, norm_weights, config.epsilon)
        qk, values = qkv.split([config.heads + config.kv_heads, config.kv_heads], 1)
        if config.qk_norm:
            qk = torch.cat([self.q_norm(qk[:, : config.heads]), self.k_norm(qk[:, config.heads :])], dim=1)
        qk = rotation.apply(qk)
        context.store(self.index, qk[:, config.heads :], values)
        return qk[:, : config.heads]

    def forward(self, x: Tensor, rotation: Rotation, context: AttentionContext, bounds: Tensor | None = None) -> Tensor:
        queries = self.store_kv(x, rotation, context)
        attended = context.attend(self.index, queries, self.layer_config.head_dim**-0.5, bounds=bounds)
        output: Tensor = self.o_proj(attended.flatten(1))
        return output


class Mlp(FusedModule):
    def __init__(self, config: LayerConfig) -> None:
        super().__init__()
        parts = {"gate_proj": config.intermediate, "up_proj": config.intermediate}
        self.gate_up_proj: nn.Module = MergedLinear(config.hidden, parts, config.mlp_bias)
        self.down_proj: nn.Module = nn.Linear(config.intermediate, config.hidden, config.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        gate_up = self.gate_up_proj(x)
        if self.fused:
            activated = self.fused.silu_and_mul(gate_up)
        else:
            gate, up = gate_up.chunk(2, dim=1)
            activated = functional.silu(gate) * up
        output: Tensor = self.down_proj(activated)
        return output


class DecoderLayer(FusedModule):
    """Pre-norm attention and MLP. `inputs` is the width of the attention's input, if not the hidden size.

    As in vLLM, it returns the MLP's output and the residual without adding them, so that the next norm can.
    """

    def __init__(self, config: LayerConfig, index: int, inputs: int = 0) -> None:
        super().__init__()
        self.input_layernorm: nn.Module = config.norm()
        self.self_attn = Attention(config, index, inputs or config.hidden)
        self.post_attention_layernorm = config.norm()
        self.mlp = Mlp(config)

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None,
        rotation: Rotation,
        context: AttentionContext,
        bounds: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        normed, residual = self.add_and_norm(self.input_layernorm, x, residual)
        return self.feed_forward(self.self_attn(normed, rotation, context, bounds), residual)

    def feed_forward(self, attended: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """The second half of the layer: the residual connection, the norm and the MLP."""
        normed, residual = self.add_and_norm(self.post_attention_layernorm, attended, residual)
        return self.mlp(normed), residual
