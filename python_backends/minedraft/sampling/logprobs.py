"""Computes logprobs on the device. unpacking.py reads them on the host."""

import torch
from torch import Tensor


def pack_logprobs(logprobs: Tensor, tokens: Tensor, num_top: int) -> Tensor:
    """Returns an int32 row for each token: its rank, the bits of its logprob, then the top logprobs and their ids."""
    chosen = logprobs.gather(1, tokens[:, None])
    ranks = (logprobs > chosen).sum(1, keepdim=True, dtype=torch.int32) + 1
    values, ids = logprobs.topk(min(num_top, logprobs.shape[1]))
    return torch.cat([ranks, chosen.view(torch.int32), values.view(torch.int32), ids.int()], dim=1)
