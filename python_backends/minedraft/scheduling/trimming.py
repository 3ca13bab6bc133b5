"""Chooses which drafts to verify: the most likely ones across the batch, within one budget (as in TETRIS)."""

from collections.abc import Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from minedraft.protocol import acceptance_probability
from minedraft.scheduling.sequence import Drafts, Sibling
from minedraft.scheduling.step import Plan

# Costs are not known well enough to tell whether a less likely sibling repays its time.
_MIN_SIBLING_SURVIVAL = 0.02


class Trimmed(NamedTuple):
    counts: list[int]  # for each row: how many of its drafts to verify
    siblings: list[list[Sibling]]  # for each row: those to verify, by depth
    best_left_out: float = 0.0  # the survival of the best draft that the budget left out


def trim(rows: Sequence[Drafts], plan: Plan, other_tokens: int, max_tokens: int, max_depth: int) -> Trimmed:
    """Chooses up to `max_tokens` drafts and siblings, and for no row more than `max_depth` drafts."""
    counts, siblings = [min(len(row.confidences), max_depth) for row in rows], [list[Sibling]() for _ in rows]
    if plan.budget is None and sum(counts) <= max_tokens:
        return Trimmed(counts, siblings)
    ranked = sorted(entry for index, row in enumerate(rows) for entry in _candidates(row, index, plan, max_depth))
    del ranked[max_tokens:]
    survivals = [-entry[0] for entry in ranked]
    num_kept = plan.budget(other_tokens, sum(map(bool, counts)), survivals) if plan.budget else len(ranked)
    counts = [0] * len(rows)
    for _, _, index, sibling in ranked[:num_kept]:
        counts[index] += not sibling
        siblings[index] += sibling
    best_left_out = next((-entry[0] for entry in ranked[num_kept:] if not entry[3]), 0.0)
    return Trimmed(counts, list(map(sorted, siblings)), best_left_out)


def _candidates(
    drafts: Drafts, index: int, plan: Plan, max_depth: int
) -> list[tuple[float, int, int, tuple[Sibling, ...]]]:
    """Returns (minus the survival, depth, `index`, the sibling if it is one) for a row's drafts and siblings.

    Each sorts after those that it needs: a draft after the drafts before it, and a sibling after its draft.
    """
    rates = [acceptance_probability(each, plan.early_stop.calibration) for each in drafts.confidences[:max_depth]]
    reached = list(accumulate(rates, mul, initial=1.0))
    entries: list[tuple[float, int, int, tuple[Sibling, ...]]]
    entries = [(-survival, depth, index, ()) for depth, survival in enumerate(reached[1:])]
    for sibling in drafts.siblings if plan.num_siblings else ():
        if (depth := sibling.depth) < len(rates):
            rejected = reached[depth] - reached[depth + 1]
            survival = min(rejected * min(1.0, plan.sibling_scale * sibling.probability), reached[depth + 1])
            if survival >= _MIN_SIBLING_SURVIVAL:
                entries.append((-survival, depth, index, (sibling,)))
    return entries
