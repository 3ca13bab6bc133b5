"""What every head is, and the vocabulary that those with layers of our own share."""

import torch
from torch import Tensor, nn

from minedraft.checkpoints.heads import Head
from minedraft.drafters.method import State, Step, Turn
from minedraft.runtime.layers import Rotary, Sizes
from minedraft.runtime.passes import Output, PagedPass


class Network(nn.Module):
    activations = torch.float32

    def forward(self, tokens: Tensor, paged: PagedPass, features: Tensor) -> Output:
        """Takes in the target's features of some positions, each with the token after it."""
        raise NotImplementedError

    def step(self, state: State, turn: Turn) -> Step:
        raise NotImplementedError


class OwnNetwork(Network):
    """Its modules have the names of the published tensors."""

    d2t: Tensor | None  # for a reduced vocabulary: what to add to each draft id to get the target's

    def __init__(self, head: Head) -> None:
        super().__init__()
        config, self._vocab_size = head.architecture.config, head.architecture.vocab_size
        self.sizes, self.rotary = Sizes.of(config), Rotary(config)
        self.embed_tokens = nn.Embedding(self._vocab_size, self.sizes.hidden)
        self.lm_head = nn.Linear(self.sizes.hidden, head.draft_vocab_size, bias=False)
        reduced = head.draft_vocab_size != self._vocab_size
        self.register_buffer("d2t", torch.zeros(head.draft_vocab_size, dtype=torch.long) if reduced else None)

    def embed(self, tokens: Tensor) -> Tensor:
        embedded: Tensor = self.embed_tokens(tokens).to(self.activations)
        return embedded

    def by_target_id(self, logits: Tensor) -> Tensor:
        """The noise and the logit processors go by the target's ids."""
        if self.d2t is None:
            return logits.float()
        wide = torch.full((len(logits), self._vocab_size), -torch.inf, device=logits.device)
        return wide.index_copy_(1, self.d2t + torch.arange(len(self.d2t), device=logits.device), logits.float())
