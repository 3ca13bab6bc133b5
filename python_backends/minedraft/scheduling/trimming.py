"""TETRIS: one verification budget, spent on the drafts most likely to pass across the batch."""

from itertools import accumulate
from operator import mul

from minedraft.protocol import chance
from minedraft.scheduling.step import Plan


def trim(confidences: list[list[float]], plan: Plan, other_tokens: int, most: int) -> list[int]:
    """How many of each row's drafts to verify, `most` in all."""
    counts = [len(row) for row in confidences]
    if plan.budget is None and sum(counts) <= most:
        return counts
    # A draft counts only if all before it pass, so chances fall along a row and each row keeps a prefix.
    ranked = sorted(
        (-survival, depth, index)
        for index, row in enumerate(confidences)
        for depth, survival in enumerate(accumulate((chance(value, plan.calibration) for value in row), mul))
    )[:most]
    if plan.budget is not None:
        ranked = ranked[: plan.budget(other_tokens, sum(map(bool, counts)), [-entry[0] for entry in ranked])]
    counts = [0] * len(counts)
    for _, _, index in ranked:
        counts[index] += 1
    return counts
