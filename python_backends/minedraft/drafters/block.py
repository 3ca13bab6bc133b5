"""Heads that draft a block in one pass: DFlash, and DSpark, which adds a Markov head and a confidence head.

The target's features become keys and values directly. The block is the last committed token and then
masks; its own KV lies past the context, as scratch. It is always run whole, as in training, since
its slots see each other.
"""

from dataclasses import replace

import torch
from torch import Tensor, nn

from minedraft.checkpoints.heads import Block, Head
from minedraft.drafters.method import State, Step, Turn
from minedraft.drafters.network import OwnNetwork
from minedraft.runtime.layers import DecoderLayer
from minedraft.runtime.layout import Layout
from minedraft.runtime.passes import Context, Output, PagedPass


class _Markov(nn.Module):
    """A low-rank bias on a slot's logits, from the token before it."""

    def __init__(self, block: Block, vocab_size: int, draft_vocab_size: int, hidden: int) -> None:
        super().__init__()
        rank, self._type = block.markov_rank, block.markov_type
        self.markov_w1 = nn.Embedding(vocab_size, rank)
        self.markov_w2 = nn.Linear(rank, draft_vocab_size, bias=False)
        if self._type == "gated":
            self.gate_proj = nn.Linear(hidden + rank, rank)
        elif self._type == "rnn":
            self.joint_proj = nn.Linear(2 * rank + hidden, 3 * rank)

    def forward(self, slot: Tensor, embedded: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """What `markov_w2` turns into the bias, and the memory for the next slot."""
        if self._type == "gated":
            return embedded * self.gate_proj(torch.cat([slot, embedded], dim=1)).sigmoid(), memory
        if self._type == "rnn":
            gate, candidate, output = self.joint_proj(torch.cat([memory, embedded, slot], dim=1)).chunk(3, dim=1)
            return output.tanh(), torch.lerp(candidate.tanh(), memory, gate.sigmoid())
        return embedded, memory


class BlockNetwork(OwnNetwork):
    def __init__(self, head: Head) -> None:
        super().__init__(head)
        assert head.block is not None
        sizes, block = self.sizes, head.block
        self.block, self._windows = block, [layer.window for layer in head.architecture.layers]
        taps = len(head.needs.taps) + (head.needs.final == "all")
        self.fc = nn.Linear(taps * head.target_hidden_size, sizes.hidden, bias=False)
        self.hidden_norm, self.norm = sizes.norm(), sizes.norm()
        self.layers = nn.ModuleList(DecoderLayer(sizes, index) for index in range(len(self._windows)))
        vocabularies = head.architecture.vocab_size, head.draft_vocab_size
        self.markov_head = _Markov(block, *vocabularies, sizes.hidden) if block.markov_rank else None
        inputs = sizes.hidden + block.markov_rank * block.confidence_with_markov
        self.confidence_head = nn.ModuleDict({"proj": nn.Linear(inputs, 1)}) if block.confidence else None

    def remember(self, features: Tensor, context: Context) -> None:
        fused, rotation = self.hidden_norm(self.fc(features)), self.rotary(context.positions, self.activations)
        for layer in self.layers:
            assert isinstance(layer, DecoderLayer)
            layer.self_attn.remember(fused, rotation, context)

    def denoise(self, anchors: Tensor, context: Context) -> Tensor:
        """[anchors, slots, hidden]. The context's tokens are the slots."""
        block = self.block
        tokens = torch.cat(
            [anchors[:, None], anchors.new_full((len(anchors), block.size - 1), block.mask_token)], dim=1
        )
        x = self.embed(tokens.flatten()) * block.embedding_scale
        rotation = self.rotary(context.positions, self.activations)
        views = list(zip(self._windows, block.causal, strict=True))
        bounds = {view: self._bounds(context.positions.view(-1, block.size), *view) for view in set(views)}
        for layer, view in zip(self.layers, views, strict=True):
            x = layer(x, rotation, context, bounds[view])
        return self.norm.forward(x).view(len(anchors), block.size, -1)

    def _bounds(self, positions: Tensor, window: int, causal: bool) -> Tensor:
        firsts, lasts = torch.zeros_like(positions), positions if causal else positions[:, -1:].expand_as(positions)
        if window and self.block.window_from_anchor:
            firsts = firsts + positions[:, :1] - window
        elif window:
            firsts, lasts = positions + 1 - window, torch.minimum(lasts, positions + window - 1)
        return torch.stack([firsts.flatten(), lasts.flatten()], dim=1)

    def logits(self, slots: Tensor) -> Tensor:
        logits: Tensor = self.lm_head(slots).float()
        if self.block.logit_scale != 1:
            logits = logits * self.block.logit_scale
        return torch.tanh(logits / self.block.logit_cap) * self.block.logit_cap if self.block.logit_cap else logits

    def correct(self, slot: Tensor, previous: Tensor, memory: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor]:
        """DSpark's bias on a slot's logits, the logit of its confidence, and the memory for the next slot."""
        bias, seen = None, slot
        if self.markov_head is not None:
            embedded = self.markov_head.markov_w1(previous).to(slot.dtype)
            reduced, memory = self.markov_head(slot, embedded, memory)
            bias = self.markov_head.markov_w2(reduced)
            seen = torch.cat([slot, embedded], dim=1) if self.block.confidence_with_markov else slot
        return bias, None if self.confidence_head is None else self.confidence_head["proj"](seen)[:, 0], memory

    def forward(self, tokens: Tensor, paged: PagedPass, features: Tensor) -> Output:
        self.remember(features.to(self.activations), paged)
        return Output(features.new_empty(len(paged.layout.wanted), 0))

    def step(self, state: State, turn: Turn) -> Step:
        slots, logits, memory = state if turn.depth else self._begin(turn)
        bias, confidence, memory = self.correct(slots[:, turn.depth], turn.previous, memory)
        scores = logits[:, turn.depth] if bias is None else logits[:, turn.depth] + bias
        stated = None if confidence is None else confidence.float().sigmoid()
        return Step(self.by_target_id(scores), (slots, logits, memory), stated)

    def _begin(self, turn: Turn) -> State:
        block, last = self.block, turn.paged.layout
        layout = Layout.uniform(last.positions + 1, last.tables, block.size)
        slots = self.denoise(turn.previous, replace(turn.paged, layout=layout))
        memory = slots.new_zeros(len(slots), block.markov_rank)
        if block.first_slot and block.markov_type == "rnn":  # it was trained through the unused slot too
            memory = self.correct(slots[:, 0], turn.previous, memory)[2]
        slots = slots[:, block.first_slot : block.first_slot + turn.most]
        return slots, self.logits(slots), memory
