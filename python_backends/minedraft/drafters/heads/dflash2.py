"""DFlash2: DFlash with convolutions along the block, and a selector that rescores each slot's most likely tokens.

DFlash's slots are predicted independently. The selector adds a low-rank score for following the previous draft.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from minedraft.checkpoints.heads import BlockDraftConfig, Head
from minedraft.drafters.heads.block import BlockDraftHead
from minedraft.drafters.proposer import DraftStepInput, DraftStepOutput, State
from minedraft.runtime.forward_context import AttentionContext
from minedraft.runtime.layers.decoder import DecoderLayer, LayerConfig, Rotation


class _DynamicConvolution(nn.Module):
    """A pair of causal convolutions over a block's slots, for a sublayer's input and output.

    A kernel is a learnt value for each channel, plus a term for each slot and group of channels that the input gives.
    """

    def __init__(self, hidden: int, block: BlockDraftConfig) -> None:
        super().__init__()
        self._slots, self._taps, self._groups = block.size, block.conv_kernel_size, hidden // block.conv_group_size
        self.base_kernel = nn.Parameter(torch.empty(2, self._taps, hidden))
        self.kernel_projection = nn.Linear(hidden, 2 * self._taps * self._groups, bias=False)

    def kernels(self, x: Tensor) -> tuple[Tensor, ...]:
        """Returns the input's and the output's kernel, each [blocks, slots, taps, groups, channels of a group]."""
        dynamic = self.kernel_projection(x).reshape(-1, self._slots, 2, self._taps, self._groups, 1)
        kernels: Tensor = dynamic + self.base_kernel.to(dynamic.dtype).unflatten(2, (self._groups, -1))
        return kernels.unbind(2)


def _convolve(x: Tensor, kernel: Tensor) -> Tensor:
    """`x` is [blocks * slots, hidden]. Tap t weighs the slot t places back, which is zero before the block's start."""
    blocks, slots, taps, groups, _ = kernel.shape
    padded = functional.pad(x.reshape(blocks, slots, groups, -1), (0, 0, 0, 0, taps - 1, 0))
    total = kernel[:, :, 0] * padded[:, taps - 1 :]
    for tap in range(1, taps):
        total = torch.addcmul(total, kernel[:, :, tap], padded.narrow(1, taps - 1 - tap, slots))
    return total.reshape(x.shape).to(x.dtype)


class _ConvolvedLayer(DecoderLayer):
    """A decoder layer with convolutions around its attention and its MLP. The context's KV passes through neither."""

    def __init__(self, config: LayerConfig, index: int, block: BlockDraftConfig) -> None:
        super().__init__(config, index)
        self.attention_conv, self.mlp_conv = (_DynamicConvolution(config.hidden, block) for _ in range(2))

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None,
        rotation: Rotation,
        context: AttentionContext,
        bounds: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        normed, residual = self.add_and_norm(self.input_layernorm, x, residual)
        before, after = self.attention_conv.kernels(normed)
        attended = _convolve(self.self_attn(_convolve(normed, before), rotation, context, bounds), after)
        normed, residual = self.add_and_norm(self.post_attention_layernorm, attended, residual)
        before, after = self.mlp_conv.kernels(normed)
        return _convolve(self.mlp(_convolve(normed, before)), after), residual


class _CandidateSelector(nn.Module):
    def __init__(self, vocab_size: int, hidden: int, rank: int) -> None:
        super().__init__()
        self.predecessor_codebook = nn.Parameter(torch.empty(vocab_size, rank))
        self.successor_codebook = nn.Parameter(torch.empty(vocab_size, rank))
        self.hidden_projection = nn.Linear(hidden, rank, bias=False)

    def forward(self, projected: Tensor, previous: Tensor, candidates: Tensor) -> Tensor:
        """Scores `candidates` [sequences, top k] as successors of `previous`, given a slot's `hidden_projection`."""
        query = functional.embedding(previous, self.predecessor_codebook).float() * projected
        return (functional.embedding(candidates, self.successor_codebook).float() * query[:, None]).sum(2)


class DFlash2(BlockDraftHead):
    """The first `step` of a round runs the block and finds each slot's candidates. Every other token gets -inf."""

    def __init__(self, head: Head) -> None:
        super().__init__(head)
        config, block = self.layer_config, self.block
        self.layers = nn.ModuleList(_ConvolvedLayer(config, index, block) for index in range(len(self.layers)))
        self.candidate_selector = _CandidateSelector(self._vocab_size, config.hidden, block.selector_rank)

    def step(self, state: State, inputs: DraftStepInput) -> DraftStepOutput:
        if not inputs.depth:
            slots, logits, _ = self._run_block(inputs)
            state = self.candidate_selector.hidden_projection(slots), *logits.topk(self.block.selector_top_k)
        projected, logits, candidates = (each[:, inputs.depth] for each in state)
        scores = logits + self.candidate_selector(projected, inputs.previous, candidates)
        everything = scores.new_full((len(scores), self._vocab_size), -torch.inf)
        return DraftStepOutput(everything.scatter_(1, candidates, scores), state)
