"""A head's rounds at every position of one sequence at once, on plain tensors that autograd can follow."""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from minedraft.drafters.block import BlockNetwork
from minedraft.drafters.chain import Chain


class Guess(NamedTuple):
    """One draft depth's predictions, for each anchor."""

    hidden: Tensor  # for the output head
    bias: Tensor | None = None
    confidence: Tensor | None = None  # a logit


class _Dense:
    """A `Context` that keeps all that is stored. `mask` says which of it each query sees."""

    positions: Tensor
    mask: Tensor

    def __init__(self) -> None:
        self._stored: defaultdict[int, list[tuple[Tensor, Tensor]]] = defaultdict(list)

    def store(self, layer: int, keys: Tensor, values: Tensor) -> None:
        self._stored[layer].append((keys, values))

    def attend(
        self, layer: int, queries: Tensor, scale: float, softcap: float = 0.0, bounds: Tensor | None = None
    ) -> Tensor:
        keys, values = (torch.cat(parts).transpose(0, 1)[None] for parts in zip(*self._stored[layer], strict=True))
        mixed = functional.scaled_dot_product_attention(
            queries.transpose(0, 1)[None], keys, values, self.mask, scale=scale, enable_gqa=True
        )
        return mixed[0].transpose(0, 1)


def unroll_chain(network: Chain, tokens: Tensor, features: Tensor, anchors: Tensor, depth: int) -> list[Guess]:
    """`anchors` are positions of last committed tokens. A draft's row sees the context and its own forebears."""
    context, every = _Dense(), torch.arange(len(features), device=tokens.device)
    context.positions, context.mask = every, every[:, None] >= every
    carried = network.advance(network.fuse(features), tokens[1:], context)[anchors - 1]
    context.mask = anchors[:, None] > every
    guesses = [Guess(network.before_head(carried))]
    for made in range(1, depth):
        context.positions = anchors - 1 + made
        context.mask = torch.cat([context.mask, anchors[:, None] == anchors], dim=1)
        carried = network.advance(carried, _at(tokens, anchors + made), context)
        guesses.append(Guess(network.before_head(carried)))
    return guesses


def unroll_block(network: BlockNetwork, tokens: Tensor, features: Tensor, anchors: Tensor) -> list[Guess]:
    block, context, every = network.block, _Dense(), torch.arange(len(features), device=tokens.device)
    context.positions = every
    network.remember(features, context)
    context.positions = (anchors[:, None] + torch.arange(block.size, device=tokens.device)).flatten()
    owners = anchors.repeat_interleave(block.size)
    context.mask = torch.cat([owners[:, None] > every, owners[:, None] == owners], dim=1)
    slots = network.denoise(tokens[anchors], context)[:, block.first_slot :]
    guesses, memory = [], slots.new_zeros(len(anchors), block.markov_rank)
    for made, slot in enumerate(slots.unbind(1)):
        bias, confidence, memory = network.correct(slot, _at(tokens, anchors + made), memory)
        guesses.append(Guess(slot, bias, confidence))
    return guesses


def _at(tokens: Tensor, positions: Tensor) -> Tensor:
    """Guesses past the end have no teacher and are left out of the loss."""
    return tokens[positions.clamp(max=len(tokens) - 1)]
