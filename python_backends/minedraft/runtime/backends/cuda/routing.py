"""Triton kernels that choose each token's experts, and sort the choices by expert."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from minedraft.runtime.backends.cuda.rowwise import aligned

_SORTED_PAIRS = 1024  # in one step of `sort_kernel`


@triton.jit
def _first_largest(values, indices, last):
    """The lowest index of the largest value. It is `last` if the values are NaN."""
    return tl.min(tl.where(values == tl.max(values), indices, last))


@triton.jit
def route_kernel(
    logits, bias, weights, indices, scale,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, SIGMOID: tl.constexpr, NORMALIZE: tl.constexpr, GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, CHOICES: tl.constexpr,
):  # fmt: skip
    """Routes one token. Its scores are [groups, the experts of a group], padded to [ROWS, COLUMNS]."""
    token, groups, columns = tl.program_id(0).to(tl.int64), tl.arange(0, ROWS), tl.arange(0, COLUMNS)[None, :]
    exists = (groups[:, None] < GROUPS) & (columns < EXPERTS // GROUPS)
    experts = tl.where(exists, groups[:, None] * (EXPERTS // GROUPS) + columns, EXPERTS - 1)
    x = tl.load(logits + token * EXPERTS + experts, exists, float("-inf")).to(tl.float32)
    if SIGMOID:
        scores = tl.sigmoid(x)
    else:
        scores = tl.exp(x - tl.max(x))
        scores /= tl.sum(scores)
    ranked = tl.where(exists, scores if bias is None else scores + tl.load(bias + experts), float("-inf"))
    if TOP_GROUPS < GROUPS:
        best = tl.max(ranked, 1)
        place = tl.min(tl.where(ranked == best[:, None], columns, COLUMNS), 1)
        sums = best + tl.max(tl.where(columns == place[:, None], float("-inf"), ranked), 1)
        for _ in range(TOP_GROUPS):
            sums = tl.where(groups == _first_largest(sums, groups, GROUPS - 1), float("-inf"), sums)
        ranked = tl.where(sums[:, None] == float("-inf"), ranked, float("-inf"))
    choices = tl.arange(0, CHOICES)
    chosen, chosen_scores = tl.zeros([CHOICES], tl.int32), tl.zeros([CHOICES], tl.float32)
    for choice in range(TOP_K):
        expert = _first_largest(ranked, experts, EXPERTS - 1)
        chosen = tl.where(choices == choice, expert, chosen)
        chosen_scores = tl.where(choices == choice, tl.sum(tl.where(experts == expert, scores, 0.0)), chosen_scores)
        ranked = tl.where(experts == expert, float("-inf"), ranked)
    if NORMALIZE:
        chosen_scores /= tl.sum(chosen_scores) + 1e-20
    tl.store(weights + token * TOP_K + choices, chosen_scores * scale, choices < TOP_K)
    tl.store(indices + token * TOP_K + choices, chosen, choices < TOP_K)


@triton.jit(do_not_specialize=["num_pairs"])
def sort_kernel(indices, order, starts, num_pairs, PAIRS: tl.constexpr):
    """Lists the pairs that chose one expert in `order`, after those of all earlier experts."""
    expert, num_experts, place = tl.program_id(0), tl.num_programs(0), 0
    for first in range(0, num_pairs, PAIRS):
        pairs = first + tl.arange(0, PAIRS)
        place += tl.sum((tl.load(indices + pairs, pairs < num_pairs, num_experts) < expert).to(tl.int32))
    tl.store(starts + expert, place)
    for first in range(0, num_pairs, PAIRS):
        pairs = first + tl.arange(0, PAIRS)
        own = tl.load(indices + pairs, pairs < num_pairs, num_experts) == expert
        tl.store(order + place + tl.cumsum(own.to(tl.int32), 0) - 1, pairs, own)
        place += tl.sum(own.to(tl.int32))
    if expert == num_experts - 1:
        tl.store(starts + num_experts, place)


def _empty_choices(logits: Tensor, _bias: Tensor | None, top_k: int, *_: object) -> tuple[Tensor, Tensor]:
    shape = len(logits), top_k
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int32)


@torch.library.custom_op("minedraft::route", mutates_args=())
def route(
    logits: Tensor,
    bias: Tensor | None,
    top_k: int,
    sigmoid: bool,
    normalize: bool,
    scale: float,
    groups: int,
    top_groups: int,
) -> tuple[Tensor, Tensor]:
    """Implements `ExpertsBackend.route`. The arguments after `bias` are the fields of `Routing`."""
    (weights, indices), (tokens, experts) = _empty_choices(logits, bias, top_k), logits.shape
    groups = groups if top_groups < groups else 1
    route_kernel[(tokens,)](
        *(aligned(logits), bias, weights, indices, scale, experts, top_k, sigmoid, normalize, groups, top_groups),
        *map(triton.next_power_of_2, (groups, experts // groups, top_k)),
        num_warps=1,
    )
    return weights, indices


def _empty_order(indices: Tensor, num_experts: int) -> tuple[Tensor, Tensor]:
    return indices.new_empty(indices.numel(), dtype=torch.int32), indices.new_empty(num_experts + 1, dtype=torch.int32)


@torch.library.custom_op("minedraft::sort_by_expert", mutates_args=())
def sort_by_expert(indices: Tensor, num_experts: int) -> tuple[Tensor, Tensor]:
    """Sorts the pairs of a token and a choice, numbered token * top_k + choice, by the expert in `indices`.

    Returns them in order, and where each expert's pairs start, followed by the number of pairs.
    """
    order, starts = _empty_order(indices, num_experts)
    sort_kernel[(num_experts,)](indices.contiguous(), order, starts, len(order), _SORTED_PAIRS)
    return order, starts


route.register_fake(_empty_choices)
sort_by_expert.register_fake(_empty_order)
