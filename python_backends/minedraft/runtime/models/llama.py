"""The fused forward of Llama-shaped models in torch: for GPUs, tensor parallelism and the plain torch backend."""

from typing import Any

import torch
from torch import Tensor, nn

from minedraft.checkpoints.quantisation import needs_library_layers
from minedraft.protocol import HiddenStateSpec
from minedraft.runtime.forward_context import ForwardContext, ModelOutput
from minedraft.runtime.layers.decoder import DecoderLayer, LayerConfig, Rotary
from minedraft.runtime.layers.fused import FusedModule
from minedraft.runtime.models.llama_weights import LlamaLayerWeights, LlamaWeights


def is_llama_shaped(config: Any) -> bool:
    """Whether the fused forwards can run this model."""
    return (
        config.model_type in ("llama", "mistral", "ministral", "qwen2", "qwen3")
        and config.hidden_act == "silu"
        and config.rope_parameters.get("partial_rotary_factor", 1) == 1
        and not needs_library_layers(config)
    )


class TorchLlama(FusedModule):
    """A Llama decoder over packed tokens. `forward` is `forward_body` followed by `compute_logits`."""

    def __init__(self, weights: LlamaWeights, hidden_state_spec: HiddenStateSpec) -> None:
        super().__init__()
        self._hidden_state_spec = hidden_state_spec
        self.embed_tokens = weights.embedding
        self.rotary = Rotary(weights.config).to(weights.norm.device)
        config = weights.layer_config
        self.layers = nn.ModuleList(_decoder_layer(config, index, layer) for index, layer in enumerate(weights.layers))
        self.norm = _norm(config, weights.norm)
        self.lm_head = weights.lm_head

    def forward(
        self, tokens: Tensor, forward_context: ForwardContext, _hidden_states: Tensor | None = None
    ) -> ModelOutput:
        final, hidden_states = self.forward_body(tokens, forward_context)
        logits = self.compute_logits(final.index_select(0, forward_context.metadata.logits_indices))
        return ModelOutput(logits, hidden_states)

    def forward_body(self, tokens: Tensor, forward_context: ForwardContext) -> ModelOutput:
        """Runs the model without its output head. The first field is the final hidden state of every token."""
        spec = self._hidden_state_spec
        x = self.embed_tokens(tokens).to(self.norm.weight.dtype)
        rotation = self.rotary(forward_context.positions, x.dtype)
        by_depth, residual = {0: x}, None
        for depth, layer in enumerate(self.layers, 1):
            x, residual = layer(x, residual, rotation, forward_context)
            if depth in spec.aux_layers:
                by_depth[depth] = x + residual
        final, _ = self.add_and_norm(self.norm, x, residual)
        hidden_states = [by_depth[depth] for depth in spec.aux_layers]
        if spec.final != "none":
            hidden_states.append(final)
        return ModelOutput(final, torch.cat(hidden_states, dim=1) if hidden_states else None)

    def compute_logits(self, hidden: Tensor) -> Tensor:
        """Returns float32 logits for some rows of `forward_body`'s result. Every rank must call it."""
        logits: Tensor = self.lm_head(hidden)
        return logits.float()


def _decoder_layer(config: LayerConfig, index: int, weights: LlamaLayerWeights) -> DecoderLayer:
    with torch.device("meta"):
        layer = DecoderLayer(config, index)
    layer.input_layernorm = _norm(config, weights.input_layernorm)
    layer.post_attention_layernorm = _norm(config, weights.post_attention_layernorm)
    attention, mlp = layer.self_attn, layer.mlp
    if weights.q_norm is not None and weights.k_norm is not None:
        attention.q_norm, attention.k_norm = _norm(config, weights.q_norm), _norm(config, weights.k_norm)
    attention.qkv_proj, attention.o_proj = weights.qkv_proj, weights.o_proj
    assert weights.gate_up_proj is not None and weights.down_proj is not None  # no Llama-shaped model has experts
    mlp.gate_up_proj, mlp.down_proj = weights.gate_up_proj, weights.down_proj
    return layer


def _norm(config: LayerConfig, weight: Tensor) -> nn.RMSNorm:
    norm = config.norm(len(weight))
    norm.weight = nn.Parameter(weight, requires_grad=False)
    return norm
