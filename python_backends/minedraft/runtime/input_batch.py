"""Builds the inputs of one forward pass from its rows and the request state on the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, repeat
from operator import add, sub
from typing import NamedTuple

import torch
from torch import Tensor

from minedraft.errors import WorkerError
from minedraft.protocol import Row
from minedraft.runtime.attention_metadata import AttentionMetadata
from minedraft.runtime.request_state import RequestStates
from minedraft.runtime.transfer import to_device, upload_lists

NO_DRAFT = -1  # pads a row of drafts; it equals no token


class LogitRows(NamedTuple):
    """Describes each row of a pass's logits. A sequence has logits for its last tokens."""

    input_ids: Tensor  # of the whole pass
    # int32 [logits]:
    indices: Tensor  # its token's index in `input_ids`
    slots: Tensor
    positions: Tensor  # of the token that is sampled from it
    depths: Tensor  # how many of the tokens up to its own are drafts; negative if nothing is to be committed
    max_drafts: int  # no depth is greater

    def drafts(self) -> Tensor | None:
        """Returns the drafts that each logit follows, int32 [logits, max_drafts], padded with NO_DRAFT."""
        if not self.max_drafts:
            return None
        offsets = torch.arange(1, self.max_drafts + 1, device=self.depths.device) - self.depths[:, None]
        drafts = self.input_ids[self.indices[:, None] + offsets.clamp(max=0)]
        return drafts.int().masked_fill_(offsets > 0, NO_DRAFT)


@dataclass(slots=True)
class InputBatch:
    """A packed batch, in new tensors. For a pass in a CUDA graph, `StaticInputs` builds the same in place."""

    input_ids: Tensor  # [tokens]
    metadata: AttentionMetadata
    logit_rows: LogitRows

    @classmethod
    def build(
        cls,
        states: RequestStates,
        rows: Sequence[Row],
        num_logits: list[int],
        drafts: Sequence[Tensor],
        *,
        max_end: int = 0,
        token_shift: int = 0,
    ) -> "InputBatch":
        """Reads nothing back from the device, so a row's last token may come from a pass that is still running.

        `drafts` are the forwarded tensors. The block tables cover `max_end` positions, if that is more than any
        row's end. `token_shift` is 1 for a draft head, which takes the token after each position.
        """
        check_rows(states, rows, num_logits, drafts, max_end)
        states.flush()
        # Plain lists are faster here than numpy, whose many small calls would each run with cold CPU caches.
        slots, ends = [row.slot for row in rows], [row.end for row in rows]
        lengths, num_drafts = [row.end - row.start for row in rows], [row.num_drafts for row in rows]
        query_start_loc, max_drafts = [0, *accumulate(lengths)], max(num_drafts)
        bases = [slot * states.row_width + token_shift for slot in slots]
        *parts, token_indices, row_slots, logit_slots, logit_positions, depths, sources, targets = upload_lists(
            states.device,
            ranges_ending_at(ends, lengths),
            repeat_each(list(range(len(rows))), lengths),
            query_start_loc,
            ranges_ending_at(query_start_loc[1:], num_logits),
            list(map(sub, ends, num_drafts)) if max_drafts else ends,
            ranges_ending_at(list(map(add, bases, ends)), lengths),
            slots,
            repeat_each(slots, num_logits),
            ranges_ending_at([end + 1 + token_shift for end in ends], num_logits),
            ranges_ending_at([count + 1 for count in num_drafts], num_logits) if max_drafts else [0] * sum(num_logits),
            ranges_ending_at([row.draft_offset + row.num_drafts for row in rows], num_drafts) if max_drafts else [],
            ranges_ending_at(query_start_loc[1:], num_drafts) if max_drafts else [],
        )
        width = -(-max(max_end, *ends) // states.info.block_size)
        block_tables = states.block_tables.narrow(2, 0, width).index_select(1, row_slots)
        metadata = AttentionMetadata(parts[0], parts[1], parts[2], block_tables, parts[3], parts[4])
        input_ids = states.flat.index_select(0, token_indices)
        if max_drafts:
            sent = [to_device(tensor, states.device) for tensor in drafts]
            chosen = (torch.cat(sent) if len(sent) > 1 else sent[0]).index_select(0, sources)
            # An id outside the embedding table would crash the worker. In its place is one more draft to verify.
            input_ids.index_put_((targets,), chosen.clamp_(0, states.info.vocab_size - 1))
        input_ids = input_ids.long()
        return cls(
            input_ids, metadata, LogitRows(input_ids, parts[3], logit_slots, logit_positions, depths, max_drafts)
        )


def check_rows(
    states: RequestStates, rows: Sequence[Row], num_logits: list[int], drafts: Sequence[Tensor], max_end: int
) -> None:
    """Raises if a row would index outside the request state or the drafts."""
    if not states.has_slots([row.slot for row in rows]):
        raise WorkerError("a row names a request that does not exist")
    context, num_sent = states.info.max_model_len, sum(tensor.shape[0] for tensor in drafts)
    for row, count in zip(rows, num_logits, strict=True):
        length = row.end - row.start
        if not (0 <= row.start < row.end <= context and count <= length and max_end <= context):
            raise WorkerError("a row's positions do not fit the context")
        if row.num_drafts and not (0 < row.num_drafts <= length and 0 <= row.draft_offset <= num_sent - row.num_drafts):
            raise WorkerError("a row names drafts that do not exist")
        if row.num_drafts > states.max_drafts:
            raise WorkerError(f"a row has more than the {states.max_drafts} drafts that a recurrent layer can undo")


def ranges_ending_at(ends: list[int], lengths: list[int]) -> list[int]:
    """Concatenates the ranges with these ends and lengths."""
    starts = map(sub, ends, lengths)
    return list(starts if lengths.count(1) == len(lengths) else chain.from_iterable(map(range, starts, ends)))


def repeat_each(values: list[int], counts: list[int]) -> list[int]:
    return values if counts.count(1) == len(counts) else list(chain.from_iterable(map(repeat, values, counts)))
