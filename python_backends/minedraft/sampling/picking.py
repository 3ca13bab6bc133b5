"""Picks tokens: the argmax of the processed logits plus the shared noise."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from minedraft.protocol import Row, Sampling, TokenLogprobs
from minedraft.runtime.native.kernels import Kernels
from minedraft.sampling.noise import gumbel_noise
from minedraft.sampling.processors import process


class Pick(NamedTuple):
    """What one row of logits is for; see `process`."""

    sampling: Sampling
    position: int
    context: Tensor | None = None


def penalty_context(row: Row, *computed: Tensor) -> Tensor | None:
    """The row's whole sequence, given the tokens from its start on; None if nothing needs it."""
    if not row.sampling.penalised:
        return None
    return torch.cat([computed[0].new_tensor(row.history), *computed])


def pick_tokens(kernels: Kernels | None, scores: Tensor, picks: Sequence[Pick]) -> tuple[Tensor, Tensor]:
    """The token for each row of `scores`, which it overwrites, and that token's share of the noisy softmax."""
    keys = np.zeros((len(picks), 5), np.uint32)  # noisy, then the key of `gumbel_noise`
    for index, (sampling, position, context) in enumerate(picks):
        if sampling.temperature:
            keys[index] = (1, sampling.seed & 0xFFFFFFFF, sampling.seed >> 32, position, sampling.choice)
        if sampling.temperature or sampling.logit_bias or position < sampling.min_length or context is not None:
            process(scores[index], sampling, position, context)
    if kernels is None:
        for index in np.flatnonzero(keys[:, 0]):
            key = torch.from_numpy(keys[index : index + 1, 1:].astype(np.int64)).to(scores.device)
            scores[index] += gumbel_noise(key, scores.shape[1])[0]
        best, tokens = scores.max(dim=1)
        return tokens, (best - scores.logsumexp(dim=1)).exp()
    tokens, confidence = torch.empty(len(picks), dtype=torch.int32), torch.empty(len(picks), dtype=torch.float32)
    shape = (len(picks), scores.stride(0), scores.shape[1])
    kernels.library.md_pick(
        kernels.team, scores.data_ptr(), *shape, keys.ctypes.data, tokens.data_ptr(), confidence.data_ptr()
    )
    return tokens.long(), confidence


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
