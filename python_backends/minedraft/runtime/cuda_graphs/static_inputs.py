"""Builds a padded pass's inputs on the device, with one upload and one graph."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from minedraft.protocol import MAX_DRAFT_TENSORS, MAX_DRAFTS, Row
from minedraft.runtime.backends import reference_inputs
from minedraft.runtime.backends.reference_inputs import HEADER, StagedRow
from minedraft.runtime.cuda_graphs.capture import bucket_for
from minedraft.runtime.input_batch import LogitRows, check_rows
from minedraft.runtime.model_runner import ModelRunner
from minedraft.runtime.request_state import RequestStates
from minedraft.runtime.transfer import copy_into, pack_lists

_MAX_WRITES = 4096  # a larger update, as for a long prompt, gets an upload of its own
_MAX_ROW_DRAFTS = MAX_DRAFTS + 1  # in `ahead` mode one more is a guess


class StaticInputs:
    """What `InputBatch.build` does, straight into `PaddedForward`'s buffers. The host sends a few integers a row."""

    def __init__(self, model: ModelRunner, requests: RequestStates, token_shift: int = 0) -> None:
        assert model.padded is not None and model.graphs is not None
        self.padded, self._graphs, self._requests, self.token_shift = model.padded, model.graphs, requests, token_shift
        self._captured_state = requests.array
        self._num_tokens = 0
        size, num_sequences = self.padded.buckets[-1], self.padded.inputs.block_tables.shape[1]
        zeros = partial(torch.zeros, dtype=torch.int32, device=model.device)
        self._staged = zeros(HEADER + num_sequences * len(StagedRow._fields) + 2 * _MAX_WRITES)
        self._drafts = zeros(MAX_DRAFT_TENSORS * model.max_num_seqs * _MAX_ROW_DRAFTS)
        self._logit_rows = zeros(5, size)
        self.logit_sequences = self._logit_rows[4]  # each logit's row in the block tables
        work = partial(
            _kernel(model),
            *(self._staged, requests.array, self._drafts, self.padded.spare_blocks, *self.padded.inputs),
            *(self._logit_rows, model.info.block_size, model.info.vocab_size, token_shift),
        )
        self._graphs.capture(self, work)
        # Graphs that read these buffers run once when they are captured, so leave them a batch of only padding.
        self._stage([0, 0, *StagedRow(0, 0, size, 0, 0, 0, 0, size, 0)])

    def fits(self, rows: Sequence[Row], drafts: Sequence[Tensor]) -> bool:
        return (
            self._requests.array is self._captured_state  # it moves when it grows
            and self.padded.fits(sum([row.end - row.start for row in rows]), len(rows))
            and sum([tensor.shape[0] for tensor in drafts]) <= self._drafts.shape[0]
            and max([row.num_drafts for row in rows]) <= _MAX_ROW_DRAFTS
        )

    def build(
        self, rows: Sequence[Row], num_logits: list[int], drafts: Sequence[Tensor], kv_ends: list[int] | None = None
    ) -> None:
        """Fills the buffers. `kv_ends` says how far each row has blocks, if that is past its end."""
        kv_ends = kv_ends or [row.end for row in rows]
        check_rows(self._requests, rows, num_logits, drafts, max(kv_ends))
        offset = 0
        for tensor in drafts:
            copy_into(self._drafts[offset : (offset := offset + tensor.shape[0])], tensor)
        indices, values = self._requests.take_writes(_MAX_WRITES)
        message, token, logit = [len(rows), len(indices)], 0, 0
        for row, count, kv_end in zip(rows, num_logits, kv_ends, strict=True):
            message += row.slot, row.start, row.end, row.num_drafts, row.draft_offset, token, logit, count, kv_end
            token, logit = token + row.end - row.start, logit + count
        sizes, self._num_tokens = self.padded.buckets, token
        # The padding only reads its slot.
        message += StagedRow(
            rows[0].slot, 0, bucket_for(sizes, token) - token, 0, 0, token, logit, sizes[-1] - logit, 0
        )
        self._stage(message, indices, values)

    def forward(self, hidden_states: Tensor | None = None) -> Tensor | None:
        """Runs the batch that was built. See `PaddedForward.replay`."""
        return self.padded.replay(self._num_tokens, hidden_states)

    def logit_rows(self, count: int) -> LogitRows:
        """Describes the first `count` logits. Those past the batch's own are padding."""
        indices, slots, positions, depths, _ = self._logit_rows[:, :count]
        return LogitRows(self.padded.inputs.input_ids, indices, slots, positions, depths, _MAX_ROW_DRAFTS)

    def _stage(self, *parts: list[int]) -> None:
        message = pack_lists(*parts)
        copy_into(self._staged[: message.shape[0]], message)
        self._graphs.replay(self)


def _kernel(model: ModelRunner) -> Callable[..., None]:
    if not model.backend.supports_graphs:  # then a replay only calls the function, and `triton` may be missing
        return reference_inputs.build_inputs
    from minedraft.runtime.backends.cuda.inputs import build_inputs

    return build_inputs
