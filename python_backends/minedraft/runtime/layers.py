"""A Llama-shaped decoder layer in few operations, over packed tokens. Names are those of checkpoints."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from minedraft.runtime.linears import Joined
from minedraft.runtime.passes import Context


@dataclass(frozen=True)
class Sizes:
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    epsilon: float
    head_norms: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool

    @classmethod
    def of(cls, config: Any, ranks: int = 1) -> "Sizes":
        attention_bias = getattr(config, "attention_bias", False)
        return cls(
            hidden=config.hidden_size,
            intermediate=config.intermediate_size // ranks,
            heads=config.num_attention_heads // ranks,
            kv_heads=config.num_key_value_heads // ranks,
            head_dim=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
            epsilon=config.rms_norm_eps,
            head_norms=config.model_type == "qwen3",
            qkv_bias=attention_bias or config.model_type == "qwen2",
            output_bias=attention_bias,
            mlp_bias=getattr(config, "mlp_bias", False),
        )

    def norm(self, width: int = 0) -> nn.RMSNorm:
        return nn.RMSNorm(width or self.hidden, self.epsilon)


class Rotation(NamedTuple):
    """Each is [tokens, 1, head_dim]. The sines of the first half are negated."""

    cosines: Tensor
    sines: Tensor

    def apply(self, heads: Tensor) -> Tensor:
        return torch.addcmul(heads * self.cosines, heads.roll(heads.shape[-1] // 2, -1), self.sines)


class Rotary(nn.Module):
    frequencies: Tensor

    def __init__(self, config: Any) -> None:
        super().__init__()
        with torch.device("cpu"):
            stock = LlamaRotaryEmbedding(config)
        self.scale: float = stock.attention_scaling
        self.register_buffer("frequencies", torch.cat([-stock.inv_freq, stock.inv_freq]), persistent=False)

    def forward(self, positions: Tensor, dtype: torch.dtype) -> Rotation:
        angles = positions[:, None, None] * self.frequencies
        return Rotation((angles.cos() * self.scale).to(dtype), (angles.sin() * self.scale).to(dtype))


class Attention(nn.Module):
    def __init__(self, sizes: Sizes, index: int, inputs: int) -> None:
        super().__init__()
        self.sizes, self.index = sizes, index
        width, kv_width = sizes.heads * sizes.head_dim, sizes.kv_heads * sizes.head_dim
        parts = {"q_proj": width, "k_proj": kv_width, "v_proj": kv_width}
        self.qkv_proj: nn.Module = Joined(inputs, parts, sizes.qkv_bias)
        self.o_proj: nn.Module = nn.Linear(width, sizes.hidden, sizes.output_bias)
        if sizes.head_norms:
            self.q_norm, self.k_norm = sizes.norm(sizes.head_dim), sizes.norm(sizes.head_dim)

    def remember(self, x: Tensor, rotation: Rotation, context: Context) -> Tensor:
        """Stores the keys and values of `x`, and returns its queries."""
        heads, kv_heads = self.sizes.heads, self.sizes.kv_heads
        turned, values = self.qkv_proj(x).unflatten(1, (-1, self.sizes.head_dim)).split([heads + kv_heads, kv_heads], 1)
        if self.sizes.head_norms:
            turned = torch.cat([self.q_norm(turned[:, :heads]), self.k_norm(turned[:, heads:])], dim=1)
        turned = rotation.apply(turned)
        context.store(self.index, turned[:, heads:], values)
        return turned[:, :heads]

    def forward(self, x: Tensor, rotation: Rotation, context: Context, bounds: Tensor | None = None) -> Tensor:
        mixed = context.attend(
            self.index, self.remember(x, rotation, context), self.sizes.head_dim**-0.5, bounds=bounds
        )
        output: Tensor = self.o_proj(mixed.flatten(1))
        return output


class Mlp(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        parts = {"gate_proj": sizes.intermediate, "up_proj": sizes.intermediate}
        self.gate_up_proj: nn.Module = Joined(sizes.hidden, parts, sizes.mlp_bias)
        self.down_proj: nn.Module = nn.Linear(sizes.intermediate, sizes.hidden, sizes.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up_proj(x).chunk(2, dim=1)
        output: Tensor = self.down_proj(functional.silu(gate) * up)
        return output


class DecoderLayer(nn.Module):
    """`inputs` is the width that its attention reads, if not the hidden size."""

    def __init__(self, sizes: Sizes, index: int, inputs: int = 0) -> None:
        super().__init__()
        self.input_layernorm: nn.Module = sizes.norm()
        self.self_attn = Attention(sizes, index, inputs or sizes.hidden)
        self.post_attention_layernorm = sizes.norm()
        self.mlp = Mlp(sizes)

    def forward(self, x: Tensor, rotation: Rotation, context: Context, bounds: Tensor | None = None) -> Tensor:
        return self.feed_forward(x + self.self_attn(self.input_layernorm(x), rotation, context, bounds))

    def feed_forward(self, x: Tensor) -> Tensor:
        output: Tensor = x + self.mlp(self.post_attention_layernorm(x))
        return output
