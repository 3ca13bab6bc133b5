"""Latent attention (MLA) with only the latent in the KV cache, for transformers' DeepSeek-style attention modules.

`kv_b_proj` would expand each cached latent into a key and a value for every head. Instead its key half multiplies the
queries, and its value half multiplies attention's result. Prefill takes this form too, although expanding would take
fewer operations there: with two forms, a token's logits would depend on how it was scheduled.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from minedraft.runtime.backends.base import Backend
from minedraft.runtime.layers.experts import linear_over
from minedraft.runtime.layers.linear import load_linear


class AbsorbedProjection(nn.Module):
    """The two halves of an attention module's `kv_b_proj`, each as a matrix for each of this rank's heads."""

    def __init__(self, attention: Any, backend: Backend, dtype: torch.dtype) -> None:
        super().__init__()
        self._backend, self._plain_dim = backend.experts, attention.qk_nope_head_dim
        device = attention.kv_a_layernorm.weight.device
        # Multiplying the identity gives the weights in any format, dequantised.
        weight = attention.kv_b_proj(torch.eye(attention.kv_lora_rank, dtype=dtype, device=device)).T
        heads = weight.split(self._plain_dim + attention.v_head_dim)
        load = partial(load_linear, backend=backend, dtype=dtype)
        self.keys = self._backend.load([[linear_over(head[: self._plain_dim].T.contiguous())] for head in heads], load)
        self.values = self._backend.load([[linear_over(head[self._plain_dim :].contiguous())] for head in heads], load)

    def absorb_keys(self, queries: Tensor) -> Tensor:
        """Turns [tokens, heads, plain + rotary] into queries for the cached rows, [tokens, heads, latent + rotary]."""
        plain, rotary = queries[..., : self._plain_dim], queries[..., self._plain_dim :]
        return torch.cat([self._backend.multiply_groups(self.keys, plain), rotary], dim=2)

    def expand_values(self, attended: Tensor) -> Tensor:
        """Turns weighted sums of latents, [tokens, heads, latent], into those of each head's values."""
        return self._backend.multiply_groups(self.values, attended)


def use_latent_cache(model: nn.Module, backend: Backend, dtype: torch.dtype) -> None:
    """Makes the model's latent attention modules hand the attention function their latents unexpanded, in place."""
    module: Any
    for module in list(model.modules()):
        if hasattr(module, "expand_kv"):
            module.kv_b_proj = AbsorbedProjection(module, backend, dtype)
            module.expand_kv = lambda latent, rotary_key: (torch.cat([latent, rotary_key], dim=-1), latent)
