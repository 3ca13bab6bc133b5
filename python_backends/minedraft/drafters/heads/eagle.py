"""EAGLE, EAGLE-3, and MTP in the speculators format."""

import torch
from torch import Tensor, nn

from minedraft.checkpoints.heads import Head
from minedraft.drafters.heads.base import AutoregressiveHead, LlamaDraftHead
from minedraft.runtime.forward_context import AttentionContext
from minedraft.runtime.layers.decoder import DecoderLayer, LayerConfig, Rotation


class LlamaAutoregressiveHead(AutoregressiveHead, LlamaDraftHead):
    """The common part of the three heads below, which differ in their layers."""

    def decode(self, hidden: Tensor, tokens: Tensor, context: AttentionContext) -> Tensor:
        return self._layers(hidden, self.embed(tokens), self.rotary(context.positions, self.activation_dtype), context)

    def final_norm(self, hidden: Tensor) -> Tensor:
        """Applies the norm between `decode` and the output head, if there is one."""
        return hidden

    def compute_logits(self, hidden: Tensor) -> Tensor:
        return self.to_target_vocab(self.lm_head(self.final_norm(hidden)))

    def _layers(self, hidden: Tensor, embedded: Tensor, rotation: Rotation, context: AttentionContext) -> Tensor:
        raise NotImplementedError


class Eagle(LlamaAutoregressiveHead):
    """EAGLE: projects the token's embedding and the final hidden state together, then runs decoder layers."""

    def __init__(self, head: Head, bias: bool = True) -> None:
        super().__init__(head)
        self.fc = nn.Linear(2 * self.layer_config.hidden, self.layer_config.hidden, bias)
        layers = [DecoderLayer(self.layer_config, index) for index in range(len(head.architecture.layers))]
        layers[0].input_layernorm = nn.Identity()
        self.layers = nn.ModuleList(layers)

    def _layers(self, hidden: Tensor, embedded: Tensor, rotation: Rotation, context: AttentionContext) -> Tensor:
        x: Tensor = self.fc(torch.cat([embedded, hidden], dim=1))
        first, *later = self.layers
        x, residual = first(x, None, rotation, context)
        for layer in later:
            x, residual = layer(x, residual, rotation, context)
        return torch.add(x, residual)


class _Eagle3Layer(DecoderLayer):
    """EAGLE-3's first layer, whose attention takes the embedding and the hidden state concatenated."""

    def __init__(self, layer_config: LayerConfig, norm_before_residual: bool) -> None:
        super().__init__(layer_config, 0, inputs=2 * layer_config.hidden)
        self.hidden_norm, self._norm_before_residual = layer_config.norm(), norm_before_residual

    def forward_with_embedding(
        self, hidden: Tensor, embedded: Tensor, rotation: Rotation, context: AttentionContext
    ) -> tuple[Tensor, Tensor]:
        normed = self.hidden_norm(hidden)
        attended = self.self_attn(torch.cat([self.input_layernorm(embedded), normed], dim=1), rotation, context)
        return self.feed_forward(attended, normed if self._norm_before_residual else hidden)


class Eagle3(LlamaAutoregressiveHead):
    """EAGLE-3: takes the hidden states of several of the target's layers, and may have a reduced vocabulary."""

    def __init__(self, head: Head) -> None:
        super().__init__(head)
        layer_config, aux_count, width = (
            self.layer_config,
            len(head.hidden_state_spec.aux_layers),
            head.target_hidden_size,
        )
        self._norm_output = "norm_output" in head.options
        self.input_norm = layer_config.norm(aux_count * width) if "norm_before_fc" in head.options else nn.Identity()
        self.fc_norm = nn.ModuleList(layer_config.norm(width) for _ in range(aux_count * ("fc_norm" in head.options)))
        self.fc = nn.Linear(aux_count * width, layer_config.hidden, bias=False)
        later = (DecoderLayer(layer_config, index) for index in range(1, len(head.architecture.layers)))
        self.layers = nn.ModuleList([_Eagle3Layer(layer_config, "norm_before_residual" in head.options), *later])
        self.norm = layer_config.norm()

    def combine_hidden_states(self, hidden_states: Tensor) -> Tensor:
        hidden_states = self.input_norm(hidden_states)
        if self.fc_norm:
            parts = hidden_states.chunk(len(self.fc_norm), dim=1)
            hidden_states = torch.cat([norm(part) for norm, part in zip(self.fc_norm, parts, strict=True)], dim=1)
        combined: Tensor = self.fc(hidden_states)
        return combined

    def _layers(self, hidden: Tensor, embedded: Tensor, rotation: Rotation, context: AttentionContext) -> Tensor:
        first, *later = self.layers
        assert isinstance(first, _Eagle3Layer)
        x, residual = first.forward_with_embedding(hidden, embedded, rotation, context)
        for layer in later:
            x, residual = layer(x, residual, rotation, context)
        return self.add_and_norm(self.norm, x, residual)[0] if self._norm_output else x + residual

    def final_norm(self, hidden: Tensor) -> Tensor:
        return hidden if self._norm_output else self.norm.forward(hidden)


class _MtpLayer(DecoderLayer):
    def __init__(self, layer_config: LayerConfig) -> None:
        super().__init__(layer_config, 0)
        self.token_layernorm, self.hidden_layernorm, self.final_layernorm = (layer_config.norm() for _ in range(3))
        self.input_proj = nn.Linear(2 * layer_config.hidden, layer_config.hidden, bias=False)


class Mtp(LlamaAutoregressiveHead):
    """A multi-token prediction layer stored as a separate checkpoint, in the speculators format."""

    def __init__(self, head: Head) -> None:
        super().__init__(head)
        self.mtp_layers = nn.ModuleList([_MtpLayer(self.layer_config)])

    def _layers(self, hidden: Tensor, embedded: Tensor, rotation: Rotation, context: AttentionContext) -> Tensor:
        layer = self.mtp_layers[0]
        assert isinstance(layer, _MtpLayer)
        x = layer.input_proj(torch.cat([layer.token_layernorm(embedded), layer.hidden_layernorm(hidden)], dim=1))
        return self.add_and_norm(layer.final_layernorm, *layer(x, None, rotation, context))[0]
