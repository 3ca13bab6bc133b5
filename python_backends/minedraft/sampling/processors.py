"""Logit processors, in vLLM's order: grammar, bias, minimum length, penalties, temperature, min-p, top-k, top-p."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from minedraft.protocol import Sampling


def process(scores: Tensor, sampling: Sampling, position: int, context: Tensor | None) -> None:
    """Changes, in place, the logits for the token at `position`.

    With penalties, `context` starts with the tokens before that position, drafts included.
    A drafter's vocabulary may be the smaller, so ids beyond `scores` are passed over.
    """
    adjust(scores, sampling, position, context)
    if not sampling.temperature:
        return
    if sampling.temperature != 1:
        scores /= sampling.temperature
    if sampling.min_p:
        _drop_below(scores, scores.max() + scores.new_tensor(sampling.min_p).log())
    if 0 < sampling.top_k < len(scores):
        _drop_below(scores, scores.topk(sampling.top_k).values[-1])
    if sampling.top_p < 1:
        _drop_below(scores, _nucleus_floor(scores, sampling.top_p))


def adjust(scores: Tensor, sampling: Sampling, position: int, context: Tensor | None) -> None:
    """The processors that come before the temperature."""
    add_bias(scores, sampling)
    if position < sampling.min_length:
        scores[[id_ for id_ in sampling.end_ids if id_ < len(scores)]] = -torch.inf
    if context is not None:
        _penalise(scores, sampling, context[:position])


def keep_allowed(scores: Tensor, allowed: NDArray[np.bool_]) -> None:
    """A grammar's mask. It comes before `process`."""
    scores.masked_fill_(torch.from_numpy(~allowed[: len(scores)]).to(scores.device, non_blocking=True), -torch.inf)


def add_bias(scores: Tensor, sampling: Sampling) -> None:
    if bias := [pair for pair in sampling.logit_bias if pair[0] < len(scores)]:
        ids, values = zip(*bias, strict=True)
        scores[list(ids)] += scores.new_tensor(values)


def _penalise(scores: Tensor, sampling: Sampling, context: Tensor) -> None:
    if sampling.repetition_penalty != 1:
        seen = context[context < len(scores)]
        values = scores[seen]
        scores[seen] = torch.where(
            values > 0, values / sampling.repetition_penalty, values * sampling.repetition_penalty
        )
    if sampling.frequency_penalty or sampling.presence_penalty:
        output = context[sampling.prompt_length :]
        ids, counts = output[output < len(scores)].unique(return_counts=True)
        scores[ids] -= counts * sampling.frequency_penalty + sampling.presence_penalty


def _drop_below(scores: Tensor, floor: Tensor) -> None:
    scores.masked_fill_(scores < floor, -torch.inf)


def _nucleus_floor(scores: Tensor, top_p: float) -> Tensor:
    """The lowest score among the fewest tokens whose probabilities reach `top_p`."""
    total = scores.logsumexp(0)
    count = 128  # usually enough, and far cheaper than a sort
    while True:
        best = scores.topk(min(count, len(scores))).values
        short = int(((best - total).exp().cumsum(0) < top_p).sum())
        if short < len(best) or len(best) == len(scores):
            return best[min(short, len(best) - 1)]
        count *= 16
