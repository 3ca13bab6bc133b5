"""Picks tokens: the argmax of the processed logits plus the shared noise."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from minedraft.protocol import Row, Sampling, TokenLogprobs
from minedraft.runtime.kernels import Kernels
from minedraft.sampling.filters import temper_and_filter
from minedraft.sampling.processors import adjust, process


class Pick(NamedTuple):
    """What one row of logits is for; see `process`."""

    sampling: Sampling
    position: int
    context: Tensor | None = None

    @property
    def adjusted(self) -> bool:
        return bool(self.sampling.logit_bias) or self.position < self.sampling.min_length or self.context is not None


def penalty_context(row: Row, tokens: Tensor, start: int, end: int) -> Tensor | None:
    """The row's whole sequence, given where its part of the packed `tokens` lies; None if nothing needs it."""
    if not row.sampling.penalised:
        return None
    return torch.cat([tokens.new_tensor(row.history), tokens[start:end]])


def answer_so_far(row: Row, fed: list[int]) -> list[int]:
    """For a grammar; `fed` is the row's part of the pass, drafts included."""
    return (row.history + fed)[row.sampling.prompt_length :]


def noise_keys(picks: Sequence[Pick]) -> Tensor:
    """For `Kernels.pick`, on the host."""
    keys = np.zeros((len(picks), 5), np.uint32)
    for key, (sampling, position, _) in zip(keys, picks, strict=True):
        if sampling.temperature:
            key[:] = (1, sampling.seed & 0xFFFFFFFF, sampling.seed >> 32, position, sampling.choice)
    return torch.from_numpy(keys.view(np.int32))


def pick_tokens(kernels: Kernels, scores: Tensor, picks: Sequence[Pick]) -> tuple[Tensor, Tensor]:
    """The token for each row of `scores`, which it overwrites, and that token's share of the noisy softmax."""
    for index, pick in enumerate(picks):
        if pick.adjusted or (pick.sampling.temperature and not kernels.static):
            (adjust if kernels.static else process)(scores[index], *pick)
    if kernels.static:
        temper_and_filter(scores, [pick.sampling for pick in picks])
    return kernels.pick(scores, noise_keys(picks).to(scores.device, non_blocking=True))


def describe_logprobs(logprobs: Tensor, tokens: list[int], count: int) -> list[TokenLogprobs]:
    """For each token and its row of `logprobs`: the token itself, then the `count` likeliest."""
    described = []
    for row, token in zip(logprobs, tokens, strict=False):
        entry = TokenLogprobs([token], [row[token].item()], [int((row > row[token]).sum()) + 1])
        values, ids = row.topk(min(count, len(row)))
        for rank, (value, id_) in enumerate(zip(values.tolist(), ids.tolist(), strict=True), 1):
            if id_ != token:
                entry.ids.append(id_)
                entry.logprobs.append(value)
                entry.ranks.append(rank)
        described.append(entry)
    return described
