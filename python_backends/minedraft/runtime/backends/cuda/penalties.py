"""Triton kernels that apply logit biases, min_tokens, the penalties and the temperature in place.

The tables are those of `SamplingTables`. Its `params` are `param_rows` here, because Triton reserves that name.
A row that needs none of this is not read.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BIAS_BLOCK = 256
_BLOCK = 2048  # tokens for each program
_MIN_DRAFTS = 256  # more than a row ever has, so that one compiled kernel serves every width


@triton.jit(do_not_specialize=["slots", "positions"])
def bias_kernel(
    logits, stride, count, slots, positions, param_rows, param_stride, ids, ends, values, bias_stride,
    BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    slot, position = tl.load(slots + row).to(tl.int64), tl.load(positions + row)
    first, num_biases = 0, tl.load(param_rows + slot * param_stride + 7).to(tl.int32)
    while first < num_biases:
        each = first + tl.arange(0, BLOCK)
        entries, real = slot * bias_stride + each, each < num_biases
        tokens = tl.load(ids + entries, real, 0)
        applies = real & (position < tl.load(ends + entries, real, 0)) & (tokens < count)
        # A token has at most one finite bias, and minus infinity absorbs it, so the order does not matter.
        tl.atomic_add(logits + row * stride + tokens, tl.load(values + entries, real, 0.0), applies, sem="relaxed")
        first += BLOCK


@triton.jit
def _count_drafts(counts, tokens, drafts, width, chunk, BLOCK: tl.constexpr, DRAFTS: tl.constexpr):
    """Adds a row's drafts to one chunk of its counts. Most chunks have none."""
    each = tl.arange(0, DRAFTS)
    ids = tl.load(drafts + each, each < width, -1)
    pending = tl.where((ids >= chunk * BLOCK) & (ids < (chunk + 1) * BLOCK), each, DRAFTS)
    index = tl.min(pending)
    while index < DRAFTS:
        counts += tl.where(tokens == tl.load(drafts + index), 2, 0)
        index = tl.min(tl.where(pending > index, pending, DRAFTS))
    return counts


@triton.jit(do_not_specialize=["slots", "drafts", "width"])
def scale_kernel(
    logits, stride, count, slots, param_rows, param_stride, token_counts, counts_stride, drafts, width,
    BLOCK: tl.constexpr, DRAFTS: tl.constexpr,
):  # fmt: skip
    """`penalize` and then the temperature, with the same bits as torch."""
    row, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    slot = tl.load(slots + row).to(tl.int64)
    own = param_rows + slot * param_stride
    temperature, repetition, frequency, presence = tl.load(own), tl.load(own + 4), tl.load(own + 5), tl.load(own + 6)
    penalized = (repetition != 1) | (frequency != 0) | (presence != 0)
    if penalized | (temperature != 1):
        tokens = chunk * BLOCK + tl.arange(0, BLOCK)
        values = tl.load(logits + row * stride + tokens, tokens < count, 0.0)
        if penalized:
            counts = tl.load(token_counts + slot * counts_stride + tokens, tokens < count, 0)
            counts = _count_drafts(counts, tokens, drafts + row * width, width, chunk, BLOCK, DRAFTS)
            repeated = tl.where(values > 0, tl.div_rn(values, repetition), values * repetition)
            values = tl.where(counts > 0, repeated, values)
            values = tl.where(counts > 1, values - ((counts >> 1).to(tl.float32) * frequency + presence), values)
        tl.store(logits + row * stride + tokens, tl.div_rn(values, temperature), tokens < count)


@torch.library.custom_op("minedraft::add_biases", mutates_args=("logits",))
def add_biases(
    logits: Tensor, slots: Tensor, positions: Tensor, param_rows: Tensor, ids: Tensor, ends: Tensor, values: Tensor
) -> None:
    bias_kernel[(len(logits),)](
        *(logits, logits.stride(0), logits.shape[1], slots, positions, param_rows, param_rows.stride(0)),
        *(ids, ends, values, ids.stride(0), _BIAS_BLOCK),
    )


@torch.library.custom_op("minedraft::penalize_and_scale", mutates_args=("logits",))
def penalize_and_scale(
    logits: Tensor, slots: Tensor, param_rows: Tensor, token_counts: Tensor, drafts: Tensor | None
) -> None:
    """`drafts`, int32 [rows, any] and padded with negative values, count as output."""
    rows, count = logits.shape
    width = 0 if drafts is None else drafts.shape[1]
    scale_kernel[rows, triton.cdiv(count, _BLOCK)](
        *(
            logits,
            logits.stride(0),
            count,
            slots,
            param_rows,
            param_rows.stride(0),
            token_counts,
            token_counts.stride(0),
        ),
        *(slots if drafts is None else drafts.contiguous(), width),
        *(_BLOCK, triton.next_power_of_2(max(width, _MIN_DRAFTS))),
        enable_fp_fusion=False,
    )
