"""The base classes of draft heads."""

import torch
from torch import Tensor, nn

from minedraft.checkpoints.heads import Head
from minedraft.drafters.proposer import DraftStepInput, DraftStepOutput, State
from minedraft.runtime.forward_context import AttentionContext, ForwardContext, ModelOutput
from minedraft.runtime.layers.decoder import LayerConfig, Rotary
from minedraft.runtime.layers.fused import FusedModule


class DraftHead(FusedModule):
    """A network that drafts from the target's hidden states. A round is one `forward`, then a `step` for each draft."""

    activation_dtype = torch.float32

    def forward(self, tokens: Tensor, forward_context: ForwardContext, hidden_states: Tensor) -> ModelOutput:
        """Adds positions to the KV cache, given the target's hidden states there and the token that follows each.

        The first field of the result has a row for each of `logits_indices`, which is the state for the first `step`.
        """
        raise NotImplementedError

    def step(self, state: State, inputs: DraftStepInput) -> DraftStepOutput:
        """Computes the logits of the next draft token for each sequence."""
        raise NotImplementedError


class AutoregressiveHead(DraftHead):
    """A head that drafts one token at a time: EAGLE, EAGLE-3 and MTP.

    Position i takes the target's hidden state at i and the token at i + 1, and predicts the token at i + 2. At a
    draft's position the head's own last output replaces the target's hidden state. That KV is therefore temporary even
    if the draft is accepted: the next round overwrites it.
    """

    def combine_hidden_states(self, hidden_states: Tensor) -> Tensor:
        """Turns the target's hidden states into the `hidden` argument of `decode`."""
        return hidden_states

    def decode(self, hidden: Tensor, tokens: Tensor, context: AttentionContext) -> Tensor:
        """Runs the head's layers. The result is the `hidden` argument for the next draft."""
        raise NotImplementedError

    def compute_logits(self, hidden: Tensor) -> Tensor:
        """Turns a result of `decode` into float32 logits over the target's vocabulary."""
        raise NotImplementedError

    def forward(self, tokens: Tensor, forward_context: ForwardContext, hidden_states: Tensor) -> ModelOutput:
        combined = self.combine_hidden_states(hidden_states.to(self.activation_dtype))
        hidden = self.decode(combined, tokens, forward_context)
        return ModelOutput(hidden.index_select(0, forward_context.metadata.logits_indices))

    def step(self, state: State, inputs: DraftStepInput) -> DraftStepOutput:
        hidden = self.decode(state[0], inputs.previous, inputs.forward_context) if inputs.depth else state[0]
        return DraftStepOutput(self.compute_logits(hidden), (hidden,))


class LlamaDraftHead(DraftHead):
    """A head made of our own Llama-shaped layers. Its modules are named after the tensors of its checkpoint format."""

    d2t: Tensor | None  # for a reduced vocabulary: what to add to each draft id to get the target's
    _target_ids: Tensor | None = None

    def __init__(self, head: Head) -> None:
        super().__init__()
        config, self._vocab_size = head.architecture.config, head.architecture.vocab_size
        self.layer_config, self.rotary = LayerConfig.of(config), Rotary(config)
        self.embed_tokens = nn.Embedding(self._vocab_size, self.layer_config.hidden)
        self.lm_head = nn.Linear(self.layer_config.hidden, head.draft_vocab_size, bias=False)
        reduced = head.draft_vocab_size != self._vocab_size
        self.register_buffer("d2t", torch.zeros(head.draft_vocab_size, dtype=torch.long) if reduced else None)

    def embed(self, tokens: Tensor) -> Tensor:
        embedded: Tensor = self.embed_tokens(tokens).to(self.activation_dtype)
        return embedded

    def to_target_vocab(self, logits: Tensor) -> Tensor:
        """Returns float32 logits indexed by the target's token ids, as sampling needs. Ids that it lacks get -inf."""
        if self.d2t is None:
            return logits.float()
        if self._target_ids is None:  # first reached in a warm-up, so no graph captures it
            self._target_ids = self.d2t + torch.arange(len(self.d2t), device=logits.device)
        full = torch.full((len(logits), self._vocab_size), -torch.inf, device=logits.device)
        return full.index_copy_(1, self._target_ids, logits.float())
