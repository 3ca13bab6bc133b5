"""Captures a drafter's whole loop, sampling included, as one CUDA graph for each bucket of rows and of steps."""

from collections.abc import Sequence
from functools import partial
from itertools import product

import torch
from torch import Tensor

from minedraft.drafters.draft_loop import DraftLoop, kv_end
from minedraft.drafters.proposer import DraftStep
from minedraft.protocol import DraftRow, Row
from minedraft.runtime.cuda_graphs.capture import CudaGraphs, bucket_for, buckets
from minedraft.runtime.cuda_graphs.static_inputs import StaticInputs
from minedraft.runtime.model_runner import ModelRunner
from minedraft.sampling.sampler import Sampler

_ROW_BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_STEP_BUCKETS = (1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 33)


class DraftLoopGraphs:
    """A round is `first_pass`, or `start_from` after an eager pass, and then `run`.

    Every row runs all the steps of its bucket. Past its own blocks it writes to the spare block, as padding does.
    """

    def __init__(
        self,
        model: ModelRunner,
        graphs: CudaGraphs,
        inputs: StaticInputs,
        step: DraftStep,
        sampler: Sampler,
        state: Tensor,
        max_drafts: int,
    ) -> None:
        """`state` is one row of the output of a round's first pass."""
        self._model, self._graphs, self.inputs, self._step, self._sampler = model, graphs, inputs, step, sampler
        info, device = model.info, model.device
        self._row_buckets = buckets(_ROW_BUCKETS, min(model.max_num_seqs, inputs.padded.buckets[-1]))
        self._step_buckets = buckets(_STEP_BUCKETS, min(max_drafts, info.max_model_len))
        rows, steps = self._row_buckets[-1], self._step_buckets[-1]
        self._state = state.new_zeros(rows, state.shape[1])  # a head that drafts a block has no columns
        self._vocab_mask = torch.zeros(info.vocab_size, device=device)  # minus infinity for ids that the target lacks
        self._num_unmasked = info.vocab_size
        self._drafts = torch.zeros(rows, steps, dtype=torch.int32, device=device)
        self._confidences = torch.zeros(rows, steps, device=device)
        if info.max_model_len <= info.draft_block_size:  # no row can draft
            return
        graphs.check(partial(self._take_state, rows))
        graphs.check(partial(self._work, rows, min(2, steps), True))
        # The largest is captured first, so that the others can reuse its memory.
        for key in reversed(list(product(self._row_buckets, self._step_buckets, (False, True)))):
            graphs.capture(key, partial(self._work, *key))
        for size in self._row_buckets if self._state.numel() else ():
            graphs.capture((self, size), partial(self._take_state, size))

    def fits(self, rows: list[DraftRow], drafts: Sequence[Tensor]) -> bool:
        """Returns whether a graph can run the loop of these rows, which all draft."""
        if not rows:
            return True
        steps = max([row.max_new_drafts for row in rows])
        if len(rows) > self._row_buckets[-1] or steps > self._step_buckets[-1]:
            return False
        info = self._model.info
        num_written = max(bucket_for(self._step_buckets, steps) - 1, info.draft_block_size)
        return max([row.end for row in rows]) + num_written <= info.max_model_len and self.inputs.fits(
            _last_tokens(rows), drafts
        )

    def first_pass(
        self, rows: list[DraftRow], num_logits: list[int], drafts: Sequence[Tensor], hidden_states: Tensor | None
    ) -> None:
        """Computes each row's new tokens, which must fit `inputs`."""
        self.inputs.build(rows, num_logits, drafts, [kv_end(row, self._model.info) for row in rows])
        self.inputs.forward(hidden_states)
        if (count := sum(num_logits)) and self._state.numel():
            self._graphs.replay((self, bucket_for(self._row_buckets, count)))

    def start_from(self, rows: list[DraftRow], drafts: Sequence[Tensor], state: Tensor) -> None:
        """Takes over from a first pass that was too large for a graph. `state` is its output for `rows`."""
        self.inputs.build(_last_tokens(rows), [1] * len(rows), drafts, [kv_end(row, self._model.info) for row in rows])
        self._state[: len(rows)] = state

    def run(self, rows: list[DraftRow], target_vocab_size: int) -> tuple[Tensor, Tensor]:
        """Replays the loop of the rows that draft. Returns the drafts and their confidences."""
        count, steps = len(rows), bucket_for(self._step_buckets, max([row.max_new_drafts for row in rows]))
        if target_vocab_size < self._num_unmasked:
            self._vocab_mask[target_vocab_size:].fill_(-torch.inf)
            self._num_unmasked = target_vocab_size
        masked = self._num_unmasked < self._model.info.vocab_size
        processed = masked or self._sampler.states.any_processed([row.slot for row in rows])
        self._graphs.replay((bucket_for(self._row_buckets, count), steps, processed))
        drafts = self._drafts[:count, :steps].clone(memory_format=torch.contiguous_format)
        return drafts, self._confidences[:count, :steps]

    def _take_state(self, size: int) -> None:
        self._state[:size].copy_(self.inputs.padded.logits(self.inputs.logit_rows(size).indices))

    def _work(self, size: int, steps: int, processed: bool) -> None:
        """Without `processed`, the sampler applies only the temperature."""
        inputs, rows = self.inputs, self.inputs.logit_rows(size)
        loop = DraftLoop(
            self._model,
            self._step,
            self._sampler,
            self._sampler.states.any_batch(rows.slots, processed=processed),
            steps,
            (self._state[:size],),
            rows.input_ids.index_select(0, rows.indices),
            rows.positions - (1 + inputs.token_shift),
            rows.positions,
            inputs.padded.inputs.block_tables.index_select(1, inputs.logit_sequences[:size]),
            rows.drafts() if processed else None,
        )
        made = [loop.step(self._vocab_mask.add if processed else lambda scores: scores) for _ in range(steps)]
        for buffer, columns in zip((self._drafts, self._confidences), zip(*made, strict=True), strict=True):
            buffer[:size, :steps].copy_(torch.stack(columns, dim=1))


def _last_tokens(rows: list[DraftRow]) -> list[Row]:
    """Returns the part of each row that the loop reads: its forwarded drafts, or else its last token."""
    return [Row(row.slot, row.end - max(1, row.num_drafts), row.end, row.num_drafts, row.draft_offset) for row in rows]
