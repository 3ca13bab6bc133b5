"""Min-p, top-k and top-p in plain torch: what a CPU runs, and the reference for the GPU kernels."""

import torch
from torch import Tensor

_FIRST_CANDIDATES = 128  # usually enough for top-p, and far cheaper than a sort


def apply_filters(scores: Tensor, params: Tensor, num_candidates: int) -> Tensor:
    """Sets the scores that the filters drop to minus infinity, in place. `params` is [rows, 3]: log(min_p), k and p.

    Only each row's best `num_candidates` are examined. If that is too few, more tokens are kept than should be.
    """
    num_candidates = min(num_candidates, scores.shape[1])
    # A CPU tries a few candidates first. On a GPU, finding out whether they were enough would mean waiting for it.
    count = min(num_candidates, _FIRST_CANDIDATES) if scores.device.type == "cpu" else num_candidates
    thresholds, too_few = _thresholds(scores, params, count)
    while count < num_candidates and len(rows := too_few.nonzero()[:, 0]):
        count = min(16 * count, num_candidates)
        thresholds[rows], too_few[rows] = _thresholds(scores[rows], params[rows], count)
    return scores.masked_fill_(scores < thresholds, -torch.inf)


def _thresholds(scores: Tensor, params: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Returns the lowest score that each row keeps, [rows, 1], and the rows that need more than `count` candidates."""
    log_min_p, top_k, top_p = params[:, :, None].unbind(1)
    best = scores.topk(count).values
    kth = best.gather(1, (top_k - 1).clamp(0, count - 1).long()).masked_fill((top_k < 1) | (top_k > count), -torch.inf)
    threshold = torch.maximum(best[:, :1] + log_min_p, kth)
    # Top-p keeps the fewest tokens whose probabilities reach p, among those that min-p and top-k kept.
    log_total = scores.masked_fill(scores < threshold, -torch.inf).logsumexp(1, keepdim=True)
    last = ((best - log_total).exp().cumsum(1) < top_p).sum(1, keepdim=True)
    nucleus = best.gather(1, last.clamp(max=count - 1)).masked_fill((top_p >= 1) | (last == count), -torch.inf)
    too_few = ((top_k > count) & (top_k < scores.shape[1])) | ((top_p < 1) & (last == count))
    return torch.maximum(threshold, nucleus), too_few[:, 0]
