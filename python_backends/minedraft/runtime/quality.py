"""Measures how far a quantised model's next-token distributions are from the original model's."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from minedraft.runtime.attention_metadata import SequenceSpan
from minedraft.runtime.model_runner import ModelRunner

_PASS_TOKENS = 128  # bounds the logits in memory


@dataclass
class Comparison:
    """Sums over the scored tokens. Divergences and losses are in nats."""

    tokens: int = 0
    divergence: float = 0.0
    squared_divergence: float = 0.0
    same_top_token: int = 0
    original_loss: float = 0.0
    quantized_loss: float = 0.0

    def add(self, original: Tensor, quantized: Tensor, following: Tensor) -> None:
        """Adds rows of both models' logits. `following` has the token of the text that each row predicts."""
        original, quantized = original.log_softmax(dim=1), quantized.log_softmax(dim=1)
        divergences = (original - quantized).mul_(original.exp()).sum(dim=1).double()
        self.tokens += len(following)
        self.divergence += divergences.sum().item()
        self.squared_divergence += divergences.square().sum().item()
        self.same_top_token += int((original.argmax(dim=1) == quantized.argmax(dim=1)).sum())
        self.original_loss -= original.gather(1, following[:, None]).sum().item()
        self.quantized_loss -= quantized.gather(1, following[:, None]).sum().item()

    def summary(self) -> dict[str, float]:
        mean = self.divergence / self.tokens
        variance = max(0.0, self.squared_divergence / self.tokens - mean**2)
        return {
            "tokens": self.tokens,
            "mean_kl_divergence": mean,
            "kl_standard_error": math.sqrt(variance / max(1, self.tokens - 1)),
            "top_token_agreement": self.same_top_token / self.tokens,
            "original_perplexity": math.exp(self.original_loss / self.tokens),
            "quantized_perplexity": math.exp(self.quantized_loss / self.tokens),
        }


@torch.inference_mode()
def compare(original: ModelRunner, quantized: ModelRunner, window: Sequence[int], comparison: Comparison) -> None:
    """Runs both models over one window of text, and adds its second half to `comparison`. The first is only context."""
    tokens = torch.tensor(window)
    for (logits, following), (other, _) in zip(_logits(original, tokens), _logits(quantized, tokens), strict=True):
        comparison.add(logits, other, following)


def _logits(model: ModelRunner, tokens: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields the logits of the scored positions, a pass at a time, with the tokens that follow them."""
    blocks, first_scored = list(range(-(-len(tokens) // model.info.block_size))), len(tokens) // 2
    for start in range(0, len(tokens) - 1, _PASS_TOKENS):
        end = min(start + _PASS_TOKENS, len(tokens) - 1)
        count = max(0, end - max(start, first_scored))
        logits = model.run(tokens[start:end], [SequenceSpan(start, end, blocks, count)]).logits
        if count:
            yield logits, tokens[end + 1 - count : end + 1]
