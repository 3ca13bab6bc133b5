"""Heads that draft several tokens in one pass: DFlash, and DSpark, which adds a Markov head and a confidence head.

The target's hidden states are projected straight to keys and values. The head's input is a draft block (unrelated to
KV cache blocks): the last committed token, called the anchor, followed by mask tokens. Each of its positions is a slot.
The slots' KV is written past the context, and is temporary. All slots run even if fewer drafts are needed, as in
training, because they attend to each other.
"""

from dataclasses import replace

import torch
from torch import Tensor, nn

from minedraft.checkpoints.heads import BlockDraftConfig, Head
from minedraft.drafters.heads.base import LlamaDraftHead
from minedraft.drafters.proposer import DraftStepInput, DraftStepOutput, State
from minedraft.runtime.attention_metadata import AttentionMetadata
from minedraft.runtime.forward_context import AttentionContext, ForwardContext, ModelOutput
from minedraft.runtime.layers.decoder import DecoderLayer


class _MarkovHead(nn.Module):
    """Computes a low-rank bias on a slot's logits from the previous token."""

    def __init__(self, block: BlockDraftConfig, vocab_size: int, draft_vocab_size: int, hidden: int) -> None:
        super().__init__()
        rank, self._type = block.markov_rank, block.markov_type
        self.markov_w1 = nn.Embedding(vocab_size, rank)
        self.markov_w2 = nn.Linear(rank, draft_vocab_size, bias=False)
        if self._type == "gated":
            self.gate_proj = nn.Linear(hidden + rank, rank)
        elif self._type == "rnn":
            self.joint_proj = nn.Linear(2 * rank + hidden, 3 * rank)

    def forward(self, slot: Tensor, embedded: Tensor, rnn_state: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the input of `markov_w2`, and the RNN state for the next slot."""
        if self._type == "gated":
            return embedded * self.gate_proj(torch.cat([slot, embedded], dim=1)).sigmoid(), rnn_state
        if self._type == "rnn":
            gate, candidate, output = self.joint_proj(torch.cat([rnn_state, embedded, slot], dim=1)).chunk(3, dim=1)
            return output.tanh(), torch.lerp(candidate.tanh(), rnn_state, gate.sigmoid())
        return embedded, rnn_state


class BlockDraftHead(LlamaDraftHead):
    """DFlash or DSpark. The first `step` of a round runs the block; later ones add only the Markov head's bias."""

    def __init__(self, head: Head) -> None:
        super().__init__(head)
        assert head.block is not None
        layer_config, block = self.layer_config, head.block
        self.block, self._windows = block, [layer.window for layer in head.architecture.layers]
        state_count = len(head.hidden_state_spec.aux_layers) + (head.hidden_state_spec.final == "all")
        self.fc = nn.Linear(state_count * head.target_hidden_size, layer_config.hidden, bias=False)
        self.hidden_norm, self.norm = layer_config.norm(), layer_config.norm()
        self.layers = nn.ModuleList(DecoderLayer(layer_config, index) for index in range(len(self._windows)))
        vocabularies = head.architecture.vocab_size, head.draft_vocab_size
        self.markov_head = _MarkovHead(block, *vocabularies, layer_config.hidden) if block.markov_rank else None
        inputs = layer_config.hidden + block.markov_rank * block.confidence_with_markov
        self.confidence_head = nn.ModuleDict({"proj": nn.Linear(inputs, 1)}) if block.confidence else None

    def store_context_kv(self, hidden_states: Tensor, context: AttentionContext) -> None:
        """Stores every layer's keys and values for the target's hidden states."""
        combined, rotation = (
            self.hidden_norm(self.fc(hidden_states)),
            self.rotary(context.positions, self.activation_dtype),
        )
        for layer in self.layers:
            assert isinstance(layer, DecoderLayer)
            layer.self_attn.store_kv(combined, rotation, context)

    def decode_block(self, anchors: Tensor, context: AttentionContext) -> Tensor:
        """Runs one block for each anchor token, and returns [anchors, slots, hidden]. `context` covers the slots."""
        block = self.block
        tokens = torch.cat(
            [anchors[:, None], anchors.new_full((len(anchors), block.size - 1), block.mask_token)], dim=1
        )
        x = self.embed(tokens.flatten()) * block.embedding_scale
        rotation = self.rotary(context.positions, self.activation_dtype)
        masks = list(zip(self._windows, block.causal, strict=True))
        bounds = {mask: self._bounds(context.positions.view(-1, block.size), *mask) for mask in set(masks)}
        residual = None
        for layer, mask in zip(self.layers, masks, strict=True):
            x, residual = layer(x, residual, rotation, context, bounds[mask])
        return self.add_and_norm(self.norm, x, residual)[0].view(len(anchors), block.size, -1)

    def _bounds(self, positions: Tensor, window: int, causal: bool) -> Tensor:
        """The first and last position that each slot attends to, as [anchors * slots, 2]."""
        firsts, lasts = torch.zeros_like(positions), positions if causal else positions[:, -1:].expand_as(positions)
        if window and self.block.window_from_anchor:
            firsts = firsts + positions[:, :1] - window
        elif window:
            firsts, lasts = positions + 1 - window, torch.minimum(lasts, positions + window - 1)
        return torch.stack([firsts.flatten(), lasts.flatten()], dim=1)

    def _compute_logits(self, slots: Tensor) -> Tensor:
        logits: Tensor = self.lm_head(slots).float()
        if self.block.logit_scale != 1:
            logits = logits * self.block.logit_scale
        return torch.tanh(logits / self.block.logit_cap) * self.block.logit_cap if self.block.logit_cap else logits

    def markov_step(
        self, slot: Tensor, previous: Tensor, rnn_state: Tensor
    ) -> tuple[Tensor | None, Tensor | None, Tensor]:
        """Returns a slot's logit bias and confidence logit, both None for DFlash, and the next RNN state."""
        bias, confidence_input = None, slot
        if self.markov_head is not None:
            embedded = self.markov_head.markov_w1(previous).to(slot.dtype)
            reduced, rnn_state = self.markov_head(slot, embedded, rnn_state)
            bias = self.markov_head.markov_w2(reduced)
            confidence_input = torch.cat([slot, embedded], dim=1) if self.block.confidence_with_markov else slot
        return (
            bias,
            None if self.confidence_head is None else self.confidence_head["proj"](confidence_input)[:, 0],
            rnn_state,
        )

    def forward(self, tokens: Tensor, forward_context: ForwardContext, hidden_states: Tensor) -> ModelOutput:
        self.store_context_kv(hidden_states.to(self.activation_dtype), forward_context)
        return ModelOutput(hidden_states.new_empty(len(forward_context.metadata.logits_indices), 0))

    def step(self, state: State, inputs: DraftStepInput) -> DraftStepOutput:
        slots, logits, rnn_state = state if inputs.depth else self._run_block(inputs)
        bias, confidence, rnn_state = self.markov_step(slots[:, inputs.depth], inputs.previous, rnn_state)
        scores = logits[:, inputs.depth] if bias is None else logits[:, inputs.depth] + bias
        probability = None if confidence is None else confidence.float().sigmoid()
        return DraftStepOutput(self.to_target_vocab(scores), (slots, logits, rnn_state), probability)

    def _run_block(self, inputs: DraftStepInput) -> State:
        block, last = self.block, inputs.forward_context.metadata
        metadata = AttentionMetadata.uniform(last.positions + 1, last.block_tables, block.size)
        slots = self.decode_block(inputs.previous, replace(inputs.forward_context, metadata=metadata))
        rnn_state = slots.new_zeros(len(slots), block.markov_rank)
        if block.first_slot and block.markov_type == "rnn":  # training also ran the RNN over the unused first slot
            rnn_state = self.markov_step(slots[:, 0], inputs.previous, rnn_state)[2]
        slots = slots[:, block.first_slot : block.first_slot + inputs.num_steps]
        return slots, self._compute_logits(slots), rnn_state
