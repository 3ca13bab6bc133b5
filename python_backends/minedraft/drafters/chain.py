"""Heads that draft one token after another: EAGLE, EAGLE-3, and MTP in the speculators format.

Row i takes the target's feature at position i and the token at i + 1, and predicts the token at i + 2.
A draft's row takes the head's own feedback in place of a feature, so it is scratch even if the draft
passes: the next round writes over it with the real feature.
"""

import torch
from torch import Tensor, nn

from minedraft.checkpoints.heads import Head
from minedraft.drafters.method import State, Step, Turn
from minedraft.drafters.network import OwnNetwork
from minedraft.runtime.layers import DecoderLayer, Rotation, Sizes
from minedraft.runtime.passes import Context, Output, PagedPass


class Chain(OwnNetwork):
    def fuse(self, features: Tensor) -> Tensor:
        return features

    def advance(self, carried: Tensor, tokens: Tensor, context: Context) -> Tensor:
        """From fused features or feedback, to the next feedback."""
        return self._layers(carried, self.embed(tokens), self.rotary(context.positions, self.activations), context)

    def before_head(self, feedback: Tensor) -> Tensor:
        return feedback

    def _layers(self, carried: Tensor, embedded: Tensor, rotation: Rotation, context: Context) -> Tensor:
        raise NotImplementedError

    def forward(self, tokens: Tensor, paged: PagedPass, features: Tensor) -> Output:
        feedback = self.advance(self.fuse(features.to(self.activations)), tokens, paged)
        return Output(feedback.index_select(0, paged.layout.wanted))

    def step(self, state: State, turn: Turn) -> Step:
        feedback = self.advance(state[0], turn.previous, turn.paged) if turn.depth else state[0]
        return Step(self.by_target_id(self.lm_head(self.before_head(feedback))), (feedback,))


class Eagle(Chain):
    def __init__(self, head: Head, bias: bool = True) -> None:
        super().__init__(head)
        self.fc = nn.Linear(2 * self.sizes.hidden, self.sizes.hidden, bias)
        layers = [DecoderLayer(self.sizes, index) for index in range(len(head.architecture.layers))]
        layers[0].input_layernorm = nn.Identity()
        self.layers = nn.ModuleList(layers)

    def _layers(self, carried: Tensor, embedded: Tensor, rotation: Rotation, context: Context) -> Tensor:
        x: Tensor = self.fc(torch.cat([embedded, carried], dim=1))
        for layer in self.layers:
            x = layer(x, rotation, context)
        return x


class _Eagle3Layer(DecoderLayer):
    def __init__(self, sizes: Sizes, norm_before_residual: bool) -> None:
        super().__init__(sizes, 0, inputs=2 * sizes.hidden)
        self.hidden_norm, self._norm_before_residual = sizes.norm(), norm_before_residual

    def combine(self, carried: Tensor, embedded: Tensor, rotation: Rotation, context: Context) -> Tensor:
        normed = self.hidden_norm(carried)
        attended = self.self_attn(torch.cat([self.input_layernorm(embedded), normed], dim=1), rotation, context)
        return self.feed_forward((normed if self._norm_before_residual else carried) + attended)


class Eagle3(Chain):
    def __init__(self, head: Head) -> None:
        super().__init__(head)
        sizes, taps, width = self.sizes, len(head.needs.taps), head.target_hidden_size
        self._norm_output = "norm_output" in head.options
        self.input_norm = sizes.norm(taps * width) if "norm_before_fc" in head.options else nn.Identity()
        self.fc_norm = nn.ModuleList(sizes.norm(width) for _ in range(taps * ("fc_norm" in head.options)))
        self.fc = nn.Linear(taps * width, sizes.hidden, bias=False)
        later = (DecoderLayer(sizes, index) for index in range(1, len(head.architecture.layers)))
        self.layers = nn.ModuleList([_Eagle3Layer(sizes, "norm_before_residual" in head.options), *later])
        self.norm = sizes.norm()

    def fuse(self, features: Tensor) -> Tensor:
        features = self.input_norm(features)
        if self.fc_norm:
            taps = features.chunk(len(self.fc_norm), dim=1)
            features = torch.cat([norm(tap) for norm, tap in zip(self.fc_norm, taps, strict=True)], dim=1)
        fused: Tensor = self.fc(features)
        return fused

    def _layers(self, carried: Tensor, embedded: Tensor, rotation: Rotation, context: Context) -> Tensor:
        first, *later = self.layers
        assert isinstance(first, _Eagle3Layer)
        x = first.combine(carried, embedded, rotation, context)
        for layer in later:
            x = layer(x, rotation, context)
        return self.norm.forward(x) if self._norm_output else x

    def before_head(self, feedback: Tensor) -> Tensor:
        return feedback if self._norm_output else self.norm.forward(feedback)


class _MtpLayer(DecoderLayer):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes, 0)
        self.token_layernorm, self.hidden_layernorm, self.final_layernorm = (sizes.norm() for _ in range(3))
        self.input_proj = nn.Linear(2 * sizes.hidden, sizes.hidden, bias=False)


class Mtp(Chain):
    def __init__(self, head: Head) -> None:
        super().__init__(head)
        self.mtp_layers = nn.ModuleList([_MtpLayer(self.sizes)])

    def _layers(self, carried: Tensor, embedded: Tensor, rotation: Rotation, context: Context) -> Tensor:
        layer = self.mtp_layers[0]
        assert isinstance(layer, _MtpLayer)
        x = layer.input_proj(torch.cat([layer.token_layernorm(embedded), layer.hidden_layernorm(carried)], dim=1))
        return layer.final_layernorm.forward(layer(x, rotation, context))
