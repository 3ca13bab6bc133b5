"""Fills a padded pass's static buffers from one staged message: the format, and the reference for the GPU kernels.

The message is int32: the number of rows, the number of writes, a `StagedRow` for each row and one for the padding,
then the writes' indices into the flat request state, and then their values.
"""

from typing import NamedTuple

import torch
from torch import Tensor

HEADER = 2


class StagedRow(NamedTuple):
    slot: int
    start: int
    end: int
    num_drafts: int
    draft_offset: int
    first_token: int  # in the pass
    first_logit: int
    num_logits: int
    kv_end: int  # the table's blocks from this position on are stale, and become the spare block


class InputBuffers(NamedTuple):
    """The static inputs of a forward pass: its token ids, and the fields of its `AttentionMetadata`."""

    input_ids: Tensor
    positions: Tensor
    request_indices: Tensor
    query_start_loc: Tensor
    block_tables: Tensor
    committed_ends: Tensor


def build_inputs(
    staged: Tensor,
    state: Tensor,
    drafts: Tensor,
    spare_blocks: Tensor,
    input_ids: Tensor,
    positions: Tensor,
    request_indices: Tensor,
    query_start_loc: Tensor,
    block_tables: Tensor,
    committed_ends: Tensor,
    logit_rows: Tensor,
    block_size: int,
    vocab_size: int,
    token_shift: int,
) -> None:
    """Applies the writes to `state`, which is `RequestStates.array`, and fills the buffers.

    `logit_rows` is [5, logits]: the four columns of `LogitRows`, and each logit's sequence. The padding's tokens are
    all at position 0. Its logits are those of token 0, and commit nothing.
    """
    message, width = staged.tolist(), len(StagedRow._fields)
    num_rows, num_writes = message[:HEADER]
    indices, values = staged[HEADER + (num_rows + 1) * width :][: 2 * num_writes].view(2, num_writes)
    state.view(-1).index_put_((indices,), values)
    num_groups, _, num_blocks = block_tables.shape
    counting = torch.arange(max(len(input_ids), num_blocks), device=state.device)
    for index in range(num_rows + 1):
        row, real = StagedRow(*message[HEADER + index * width :][:width]), index < num_rows
        length = row.end - row.start
        tokens = slice(row.first_token, row.first_token + length)
        positions[tokens] = (row.start + counting[:length]) * real
        request_indices[tokens] = index
        query_start_loc[index + 1 :] = tokens.stop
        committed_ends[index] = row.end - row.num_drafts
        input_ids[tokens] = state[row.slot, positions[tokens] + token_shift]
        own_drafts = drafts[row.draft_offset :][: row.num_drafts]
        input_ids[tokens.stop - row.num_drafts : tokens.stop] = own_drafts.clamp(0, vocab_size - 1)
        tables = state[row.slot, -num_groups * num_blocks :].view(num_groups, num_blocks)
        block_tables[:, index] = tables.where(counting[:num_blocks] * block_size < row.kv_end, spare_blocks[:, None])
        back = counting[: row.num_logits] - row.num_logits + 1  # from the row's last token
        columns = logit_rows[:, row.first_logit : row.first_logit + row.num_logits]
        columns[0], columns[1], columns[4] = (tokens.stop - 1 + back) * real, row.slot, index
        columns[2] = (row.end - 1 + back) * real + 1 + token_shift
        columns[3] = row.num_drafts + back if real else -1
