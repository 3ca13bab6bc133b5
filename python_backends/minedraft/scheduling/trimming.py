"""Chooses which drafts to verify: the most likely ones across the batch, within one budget (as in TETRIS)."""

from itertools import accumulate
from operator import mul

from minedraft.protocol import acceptance_probability
from minedraft.scheduling.step import Plan


def trim(confidences: list[list[float]], plan: Plan, other_tokens: int, max_drafts: int) -> tuple[list[int], float]:
    """Returns how many of each row's drafts to verify, and the survival of the best draft that the budget left out."""
    counts = [len(row) for row in confidences]
    if plan.budget is None and sum(counts) <= max_drafts:
        return counts, 0.0
    # A draft survives only if all before it do, so survival falls along a row and each row keeps a prefix.
    calibration = plan.early_stop.calibration
    ranked = sorted(
        (-survival, depth, index)
        for index, row in enumerate(confidences)
        for depth, survival in enumerate(accumulate([acceptance_probability(each, calibration) for each in row], mul))
    )[:max_drafts]
    survivals = [-entry[0] for entry in ranked]
    num_kept = plan.budget(other_tokens, sum(map(bool, counts)), survivals) if plan.budget else len(ranked)
    counts = [0] * len(counts)
    for _, _, index in ranked[:num_kept]:
        counts[index] += 1
    return counts, survivals[num_kept] if num_kept < len(ranked) else 0.0
