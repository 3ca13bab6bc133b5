"""Triton kernels that fill a padded pass's static buffers. backends/reference_inputs.py defines the result."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from minedraft.runtime.backends.reference_inputs import HEADER, StagedRow

_BLOCK = 1024


@triton.jit
def write_kernel(staged, state, HEADER: tl.constexpr, FIELDS: tl.constexpr, BLOCK: tl.constexpr):
    writes, count = staged + HEADER + (tl.load(staged) + 1) * FIELDS, tl.load(staged + 1)
    each = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    real = each < count
    tl.store(state + tl.load(writes + each, real, 0), tl.load(writes + count + each, real, 0), real)


@triton.jit
def inputs_kernel(
    staged, state, state_stride, drafts, spare_blocks, input_ids, positions, request_indices, query_start_loc,
    tables, group_stride, committed_ends, logit_rows, logit_stride, block_size, vocab_size, token_shift,
    GROUPS: tl.constexpr, BLOCKS: tl.constexpr, HEADER: tl.constexpr, FIELDS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One program for each row. The one after the last row fills in the padding."""
    row, num_rows = tl.program_id(0), tl.load(staged)
    if row > num_rows:
        return
    fields, real = staged + HEADER + row * FIELDS, row < num_rows
    slot, start, end = tl.load(fields), tl.load(fields + 1), tl.load(fields + 2)
    num_drafts, draft_offset, first_token = tl.load(fields + 3), tl.load(fields + 4), tl.load(fields + 5)
    first_logit, num_logits, kv_end = tl.load(fields + 6), tl.load(fields + 7), tl.load(fields + 8)
    own, length, each = state + slot.to(tl.int64) * state_stride, end - start, tl.arange(0, BLOCK)

    inside, position = each < length, tl.where(real, start + each, 0)
    draft = each - (length - num_drafts)
    drafted = tl.load(drafts + draft_offset + draft, inside & (draft >= 0), 0)
    # An id outside the embedding table would end this process's CUDA context.
    drafted = tl.minimum(tl.maximum(drafted, 0), vocab_size - 1)
    token = tl.where(draft >= 0, drafted, tl.load(own + position + token_shift, inside, 0))
    tl.store(input_ids + first_token + each, token.to(tl.int64), inside)
    tl.store(positions + first_token + each, position, inside)
    tl.store(request_indices + first_token + each, row, inside)
    num_ends = tl.where(real, 1, tl.num_programs(0) - row)  # the sequences after the padding are empty
    tl.store(query_start_loc + row + 1 + each, first_token + length, each < num_ends)
    tl.store(committed_ends + row, end - num_drafts)

    back = each - num_logits + 1  # from the row's last token
    logit, wanted = logit_rows + first_logit + each, each < num_logits
    tl.store(logit, tl.where(real, first_token + length - 1 + back, 0), wanted)
    tl.store(logit + logit_stride, slot, wanted)
    tl.store(logit + 2 * logit_stride, tl.where(real, end - 1 + back, 0) + 1 + token_shift, wanted)
    tl.store(logit + 3 * logit_stride, tl.where(real, num_drafts + back, -1), wanted)
    tl.store(logit + 4 * logit_stride, row, wanted)

    for group in range(GROUPS):
        table, spare = own + state_stride - (GROUPS - group) * BLOCKS, tl.load(spare_blocks + group)
        for first in range(0, BLOCKS, BLOCK):
            column = first + each
            owned = (column < BLOCKS) & (column * block_size < kv_end)
            blocks = tl.where(owned, tl.load(table + column, owned, 0), spare)
            tl.store(tables + group * group_stride + row * BLOCKS + column, blocks, column < BLOCKS)


@torch.library.custom_op(
    "minedraft::build_inputs",
    mutates_args=(
        *("state", "input_ids", "positions", "request_indices", "query_start_loc", "tables"),
        *("committed_ends", "logit_rows"),
    ),
)
def build_inputs(
    staged: Tensor,
    state: Tensor,
    drafts: Tensor,
    spare_blocks: Tensor,
    input_ids: Tensor,
    positions: Tensor,
    request_indices: Tensor,
    query_start_loc: Tensor,
    tables: Tensor,
    committed_ends: Tensor,
    logit_rows: Tensor,
    block_size: int,
    vocab_size: int,
    token_shift: int,
) -> None:
    groups, sequences, blocks = tables.shape
    layout = HEADER, len(StagedRow._fields)
    write_kernel[(triton.cdiv(len(staged), 2 * _BLOCK),)](staged, state, *layout, _BLOCK)
    inputs_kernel[(sequences,)](
        *(staged, state, state.stride(0), drafts, spare_blocks, input_ids, positions, request_indices, query_start_loc),
        *(tables, tables.stride(0), committed_ends, logit_rows, logit_rows.stride(0)),
        *(block_size, vocab_size, token_shift),
        *(groups, blocks, *layout, triton.next_power_of_2(max(len(input_ids), sequences, _BLOCK))),
        num_warps=8,
    )
