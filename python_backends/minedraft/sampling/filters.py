"""Temperature, min-p, top-k and top-p for a whole batch at once, since a GPU pays for each operation."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from minedraft.protocol import Sampling

_CANDIDATES = 1024  # nearly always enough, and far cheaper than a sort


def filters(sampling: Sampling) -> bool:
    return bool(sampling.temperature) and bool(sampling.min_p or sampling.top_k or sampling.top_p < 1)


def filter_settings(sampling: Sampling) -> tuple[float, float, float, float]:
    """The temperature, the logarithm of min-p, top-k and top-p."""
    if not sampling.temperature:
        return 1.0, -math.inf, 0.0, 1.0
    return (
        sampling.temperature,
        math.log(sampling.min_p) if sampling.min_p else -math.inf,
        sampling.top_k,
        sampling.top_p,
    )


def floors(scores: Tensor, settings: Tensor, candidates: int = _CANDIDATES) -> tuple[Tensor, Tensor]:
    """The lowest tempered score that each row keeps, [rows, 1], and whether its best `candidates` settled that.

    If they did not, the floor is too low. Nothing is read back to the host.
    """
    _, log_min_p, top_k, top_p = settings[:, :, None].unbind(1)
    size = scores.shape[1]
    count = min(candidates, size)
    best = scores.topk(count).values
    kth = best.gather(1, (top_k - 1).clamp(0, count - 1).long())
    floor = torch.maximum(best[:, :1] + log_min_p, kth.masked_fill((top_k < 1) | (top_k > count), -torch.inf))
    total = scores.masked_fill(scores < floor, -torch.inf).logsumexp(1, keepdim=True)
    short = ((best - total).exp().cumsum(1) < top_p).sum(1, keepdim=True)
    nucleus = best.gather(1, short.clamp(max=count - 1)).masked_fill((top_p >= 1) | (short == count), -torch.inf)
    unsettled = ((top_k > count) & (top_k < size)) | ((top_p < 1) & (short == count) & (count < size))
    return torch.maximum(floor, nucleus), ~unsettled[:, 0]


def temper_and_filter(scores: Tensor, samplings: Sequence[Sampling]) -> None:
    """In place, and exactly."""
    if not any(sampling.temperature for sampling in samplings):
        return
    settings = torch.tensor([filter_settings(each) for each in samplings]).to(scores.device, non_blocking=True)
    scores /= settings[:, :1]
    if any(map(filters, samplings)):
        floor, settled = floors(scores, settings)
        if len(rest := (~settled).nonzero()[:, 0]):
            floor[rest] = floors(scores[rest], settings[rest], scores.shape[1])[0]
        scores.masked_fill_(scores < floor, -torch.inf)
