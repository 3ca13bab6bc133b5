"""Runs a head's draft round from every position of a sequence at once, with dense attention that autograd supports.

An anchor is the position of the last committed token of one round.
"""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from minedraft.drafters.heads.block import BlockDraftHead
from minedraft.drafters.heads.eagle import LlamaAutoregressiveHead


class DraftPrediction(NamedTuple):
    """The head's output at one draft depth, with a row for each anchor."""

    hidden: Tensor  # the input of the output head
    bias: Tensor | None = None
    confidence: Tensor | None = None  # a logit


class _DenseAttention:
    """An `AttentionContext` that appends all keys and values. `mask` selects the ones that each query attends to."""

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
        attended = functional.scaled_dot_product_attention(
            queries.transpose(0, 1)[None], keys, values, self.mask, scale=scale, enable_gqa=True
        )
        return attended[0].transpose(0, 1)


def unroll_autoregressive(
    model: LlamaAutoregressiveHead, tokens: Tensor, hidden_states: Tensor, anchors: Tensor, depth: int
) -> list[DraftPrediction]:
    """Predicts `depth` drafts from each anchor. A draft attends to the context and to its own round's drafts."""
    context, positions = _DenseAttention(), torch.arange(len(hidden_states), device=tokens.device)
    context.positions, context.mask = positions, positions[:, None] >= positions
    hidden = model.decode(model.combine_hidden_states(hidden_states), tokens[1:], context)[anchors - 1]
    context.mask = anchors[:, None] > positions
    predictions = [DraftPrediction(model.final_norm(hidden))]
    for step in range(1, depth):
        context.positions = anchors - 1 + step
        context.mask = torch.cat([context.mask, anchors[:, None] == anchors], dim=1)
        hidden = model.decode(hidden, _tokens_at(tokens, anchors + step), context)
        predictions.append(DraftPrediction(model.final_norm(hidden)))
    return predictions


def unroll_block(
    model: BlockDraftHead, tokens: Tensor, hidden_states: Tensor, anchors: Tensor
) -> list[DraftPrediction]:
    """Predicts one block from each anchor. A slot attends to the context before its anchor and to its own block."""
    block, context, positions = model.block, _DenseAttention(), torch.arange(len(hidden_states), device=tokens.device)
    context.positions = positions
    model.store_context_kv(hidden_states, context)
    context.positions = (anchors[:, None] + torch.arange(block.size, device=tokens.device)).flatten()
    slot_anchors = anchors.repeat_interleave(block.size)
    context.mask = torch.cat([slot_anchors[:, None] > positions, slot_anchors[:, None] == slot_anchors], dim=1)
    slots = model.decode_block(tokens[anchors], context)[:, block.first_slot :]
    predictions, rnn_state = [], slots.new_zeros(len(anchors), block.markov_rank)
    for step, slot in enumerate(slots.unbind(1)):
        bias, confidence, rnn_state = model.markov_step(slot, _tokens_at(tokens, anchors + step), rnn_state)
        predictions.append(DraftPrediction(slot, bias, confidence))
    return predictions


def _tokens_at(tokens: Tensor, positions: Tensor) -> Tensor:
    """Looks up tokens, clamping positions past the end. Those predictions are left out of the loss."""
    return tokens[positions.clamp(max=len(tokens) - 1)]
