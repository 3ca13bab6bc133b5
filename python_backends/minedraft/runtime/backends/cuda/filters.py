"""Triton kernels that find the lowest score that min-p, top-k and top-p keep, without a sort.

The first kernel reduces each group of adjacent tokens to its highest score and its probability mass. From those, the
second bounds the threshold from below, and lists the groups that reach the bound, which are usually a few dozen. It
then bisects for the threshold over only those groups. Equal scores are kept or dropped together, as in the reference.

A row's sums are taken by its own programs, in an order that depends on nothing but the row.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_GROUP = 64  # tokens
_TILE = 64  # groups that a program reads at a time


@triton.jit
def _key(score):
    """Maps floats to integers in the same order. A bisection over those is exact, and ends within 32 steps."""
    bits = score.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _score(key):
    magnitude = tl.abs(key).to(tl.float32, bitcast=True)
    return tl.where(key < 0, -magnitude, magnitude)


@triton.jit
def _middle(low, high):
    """The mean, rounded up, without overflow."""
    return (low >> 1) + (high >> 1) + ((low | high) & 1)


@triton.jit
def _load_filters(param_rows, count):
    """Returns log(min_p), k and p, and whether each is in use."""
    log_min_p, top_k, top_p = tl.load(param_rows + 1), tl.load(param_rows + 2), tl.load(param_rows + 3)
    return log_min_p, top_k, top_p, log_min_p > float("-inf"), (top_k >= 1) & (top_k < count), top_p < 1


@triton.jit(do_not_specialize=["slots"])
def group_kernel(
    scores, stride, count, slots, param_rows, param_stride, maxima, sums, num_groups,
    GROUP: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """For each group: its highest score, and its softmax's sum relative to that."""
    row = tl.program_id(0).to(tl.int64)
    _, _, _, has_min_p, has_k, has_p = _load_filters(param_rows + tl.load(slots + row) * param_stride, count)
    if has_min_p | has_k | has_p:
        groups = tl.program_id(1) * TILE + tl.arange(0, TILE)
        tokens = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
        values = tl.load(scores + row * stride + tokens, tokens < count, float("-inf"))
        best = tl.max(values, 1)
        total = tl.sum(tl.exp(values - tl.maximum(best, -3e38)[:, None]), 1)
        tl.store(maxima + row * num_groups + groups, best, groups < num_groups)
        tl.store(sums + row * num_groups + groups, total, groups < num_groups)


@triton.jit
def _lower_bound(keys, of_best, of_group, top, goal, GROUP: tl.constexpr):
    """Returns a key at or above which the row weighs at least `goal`, or else the key of minus infinity.

    `keys` are the groups' highest scores. `of_best` is the weight of that token, and `of_group` the group's.
    """
    low, high = _key(tl.full([], float("-inf"), tl.float32)), _key(top)
    for _ in range(16):
        pivot = _middle(low, high)
        # Each of a group's other tokens that is below the pivot weighs less than the pivot does.
        at_least = tl.maximum(of_best, of_group - (GROUP - 1) * tl.exp(_score(pivot) - top))
        enough = tl.sum(tl.where(keys >= pivot, at_least, 0.0)) >= goal
        low, high = tl.where(enough, pivot, low), tl.where(enough, high, pivot)
    return low


@triton.jit
def _weigh(scores, count, groups, num_groups, top, pivot, MASS: tl.constexpr, GROUP: tl.constexpr, TILE: tl.constexpr):
    """Returns the number or the mass of the listed groups' tokens at or above `pivot`.

    It also returns the lowest of their keys, and the highest key below the pivot.
    """
    weight = tl.zeros([TILE, GROUP], tl.float32)
    above, below = tl.full([TILE, GROUP], 0x7FFFFFFF, tl.int32), tl.full([TILE, GROUP], -0x7FFFFFFF, tl.int32)
    first = 0
    while first < num_groups:
        each = first + tl.arange(0, TILE)
        tokens = tl.load(groups + each, each < num_groups, 0)[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
        values = tl.load(scores + tokens, (each < num_groups)[:, None] & (tokens < count), float("-inf"))
        keys = _key(values)
        kept = keys >= pivot
        weight += tl.where(kept, tl.exp(values - top) if MASS else 1.0, 0.0)
        above, below = tl.where(kept, tl.minimum(above, keys), above), tl.where(kept, below, tl.maximum(below, keys))
        first += TILE
    return tl.sum(weight), tl.min(above), tl.max(below)


@triton.jit
def _search(
    scores, count, groups, num_groups, top, low, goal, MASS: tl.constexpr, GROUP: tl.constexpr, TILE: tl.constexpr
):  # fmt: skip
    """Returns the highest key at or above which the row weighs at least `goal`, and no less than `low`."""
    high = _key(top)
    while low < high:
        weight, above, below = _weigh(scores, count, groups, num_groups, top, _middle(low, high), MASS, GROUP, TILE)
        # Each end moves on to a score that occurs, which saves most of the steps.
        low, high = tl.where(weight >= goal, above, low), tl.where(weight >= goal, high, below)
    return low


@triton.jit(do_not_specialize=["slots"])
def threshold_kernel(
    scores, stride, count, slots, param_rows, param_stride, maxima, sums, num_groups, listed, thresholds,
    GROUP: tl.constexpr, TILE: tl.constexpr, GROUPS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    own = param_rows + tl.load(slots + row) * param_stride
    log_min_p, top_k, top_p, has_min_p, has_k, has_p = _load_filters(own, count)
    low = _key(tl.full([], float("-inf"), tl.float32))
    if has_min_p | has_k | has_p:
        groups = tl.arange(0, GROUPS)
        best = tl.load(maxima + row * num_groups + groups, groups < num_groups, float("-inf"))
        top, keys = tl.max(best), _key(best)
        low, goal = _key(top + log_min_p), top_p
        if has_k:
            ones = tl.full([GROUPS], 1.0, tl.float32)
            low = tl.maximum(low, _lower_bound(keys, ones, ones, top, top_k, GROUP))
        elif log_min_p == float("-inf"):
            of_best = tl.exp(best - top)
            of_group = of_best * tl.load(sums + row * num_groups + groups, groups < num_groups, 0.0)
            goal = top_p * tl.sum(of_group)
            low = _lower_bound(keys, of_best, of_group, top, goal, GROUP)
        if has_k | has_p:
            row_scores, row_list = scores + row * stride, listed + row * num_groups
            wanted = ((keys >= low) & (best > float("-inf"))).to(tl.int32)
            tl.store(row_list + tl.cumsum(wanted, 0) - 1, groups, wanted != 0)
            num_listed = tl.sum(wanted)
            tl.debug_barrier()  # other threads read the list
            if has_k:
                low = _search(row_scores, count, row_list, num_listed, top, low, top_k, False, GROUP, TILE)
            if has_p:
                if has_k | has_min_p:  # p is a share of what those have kept
                    mass, _, _ = _weigh(row_scores, count, row_list, num_listed, top, low, True, GROUP, TILE)
                    goal = top_p * mass
                low = _search(row_scores, count, row_list, num_listed, top, low, goal, True, GROUP, TILE)
    tl.store(thresholds + row, _score(low))


@torch.library.custom_op("minedraft::find_thresholds", mutates_args=())
def find_thresholds(scores: Tensor, slots: Tensor, param_rows: Tensor) -> Tensor:
    """Returns the lowest score that each row keeps. Row i has the filters of `param_rows[slots[i]]`."""
    rows, count = scores.shape
    num_groups = triton.cdiv(count, _GROUP)
    maxima, sums = scores.new_empty((rows, num_groups)), scores.new_empty((rows, num_groups))
    listed, thresholds = scores.new_empty((rows, num_groups), dtype=torch.int32), scores.new_empty(rows)
    shared = scores, scores.stride(0), count, slots, param_rows, param_rows.stride(0), maxima, sums, num_groups
    group_kernel[rows, triton.cdiv(num_groups, _TILE)](*shared, _GROUP, _TILE, num_warps=8)
    threshold_kernel[(rows,)](
        *shared, listed, thresholds, _GROUP, _TILE, triton.next_power_of_2(num_groups), num_warps=8
    )
    return thresholds


@find_thresholds.register_fake
def _thresholds_shape(scores: Tensor, *_: object) -> Tensor:
    return scores.new_empty(len(scores))
