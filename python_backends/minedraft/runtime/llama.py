"""Llama-shaped models in torch with joined layers: for GPUs, and for ranks that each hold a shard."""

from typing import Any

import torch
from torch import Tensor, nn

from minedraft.protocol import Needs
from minedraft.runtime.kernels import Kernels
from minedraft.runtime.layers import DecoderLayer, Rotary, Sizes
from minedraft.runtime.linears import pack_linears, take_joined
from minedraft.runtime.passes import Output, PagedPass


def is_llama_shaped(config: Any) -> bool:
    return (
        config.model_type in ("llama", "mistral", "ministral", "qwen2", "qwen3")
        and config.hidden_act == "silu"
        and config.rope_parameters.get("partial_rotary_factor", 1) == 1
        and not getattr(config, "quantization_config", None)
    )


class TorchLlama(nn.Module):
    """Takes over the layers of `model`, which may be sharded and is on its device."""

    def __init__(self, model: Any, kernels: Kernels, dtype: torch.dtype, needs: Needs, ranks: int = 1) -> None:
        super().__init__()
        body, sizes = model.model, Sizes.of(model.config, ranks)
        self._needs = needs
        self._dtype = torch.float32 if kernels.packs_weights else dtype  # of the activations
        self.embed_tokens, self.lm_head = body.embed_tokens, model.lm_head
        self.rotary = Rotary(model.config).to(model.device)
        self.norm = self._filled(sizes.norm(), body.norm)
        self.layers = nn.ModuleList()
        for index, stock in enumerate(body.layers):
            with torch.device("meta"):
                layer = DecoderLayer(sizes, index)
            for name, module in layer.named_modules():
                if isinstance(module, nn.RMSNorm):
                    self._filled(module, stock.get_submodule(name))
            attention, mlp = stock.self_attn, stock.mlp
            qkv = take_joined(attention.q_proj, attention.k_proj, attention.v_proj)
            layer.self_attn.qkv_proj, layer.self_attn.o_proj = kernels.linear(*qkv, dtype), attention.o_proj
            layer.mlp.gate_up_proj = kernels.linear(*take_joined(mlp.gate_proj, mlp.up_proj), dtype)
            layer.mlp.down_proj = mlp.down_proj
            self.layers.append(layer)
        pack_linears(self, kernels, dtype)

    def _filled(self, norm: nn.RMSNorm, stock: Any) -> nn.RMSNorm:
        norm.weight = nn.Parameter(stock.weight.to(self._dtype), requires_grad=False)
        return norm

    def forward(self, tokens: Tensor, paged: PagedPass, _features: Tensor | None = None) -> Output:
        x = self.embed_tokens(tokens).to(self._dtype)
        rotation = self.rotary(paged.positions, x.dtype)
        tapped = {0: x}
        for depth, layer in enumerate(self.layers, 1):
            x = layer(x, rotation, paged)
            if depth in self._needs.taps:
                tapped[depth] = x
        final = self.norm(x)
        features = [*(tapped[depth] for depth in self._needs.taps), *[final] * (self._needs.final != "none")]
        logits = self.lm_head(final.index_select(0, paged.layout.wanted))
        return Output(logits.float(), torch.cat(features, dim=1) if features else None)
