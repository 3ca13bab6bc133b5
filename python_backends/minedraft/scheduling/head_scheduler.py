"""Schedules a draft head, which takes the target's hidden states as input.

Only the target can compute hidden states, and the orchestrator holds those of one pass at most. So each step passes
all of them on to the head, whether it drafts or not. A sequence whose hidden states were dropped gets no more drafts,
unless it is preempted and recomputed.
"""

from minedraft.protocol import DraftOutput, DraftRow, Forwarded
from minedraft.scheduling.cache.manager import KVCacheManager
from minedraft.scheduling.draft_scheduler import DraftRequest, DraftScheduler, siblings_of
from minedraft.scheduling.sequence import Drafts, HiddenStates, Sequence
from minedraft.scheduling.step import DraftCall, Plan, VerifyCall

_DROPPED = -1  # as `Sequence.num_hidden_states`


class HeadDraftScheduler(DraftScheduler):
    _drafter_off = False  # in the latest plan

    def schedule(
        self, plan: Plan, requests: list[DraftRequest], others: list[Sequence], max_tokens: int, max_prefill: int
    ) -> DraftCall | None:
        """Passes on the last pass's hidden states, which bounds the call's size, and drafts for `requests`."""
        self._drafter_off = plan.drafter_off
        call, block_size = self._new_call(plan), self.info.draft_block_size
        for index, sequence in enumerate([request.sequence for request in requests] + others):
            if (hidden_states := sequence.hidden_states) is None:
                continue
            state, end = sequence.draft, sequence.num_hidden_states
            room = min(self.info.max_model_len, self.cache.max_capacity(state)) - end
            if room < 0 or plan.drafter_off or len(sequence.tokens) > self.info.max_model_len + 1:
                self.forget(sequence)
                continue
            num_new = 0
            if index < len(requests) and room >= block_size:  # a sequence's last token needs no draft
                num_new = min(plan.k, self.info.max_drafts, sequence.max_length - len(sequence.tokens) - 1, room + 1)
            self.cache.allocate(state, end + (max(num_new - 1, block_size) if num_new else 0))
            slot = self.cache.tracker.send_tokens(sequence, state)
            row = DraftRow(slot, state.num_computed, end, 0, 0, num_new, hidden_states.offset, hidden_states.row)
            call.command.rows.append(row)
            call.sequences.append(sequence)
            call.tensors[:], call.command.num_hidden_states = [hidden_states.tensor], hidden_states.total
            sequence.hidden_states = None
        return self._finish_call(call)

    def can_draft(self, sequence: Sequence) -> bool:
        return super().can_draft(sequence) and sequence.num_hidden_states == sequence.target.num_computed

    def is_behind(self, sequence: Sequence, plan: Plan) -> bool:
        return False  # it cannot run ahead of the target

    def update_from_output(self, call: DraftCall, output: DraftOutput, tensor: Forwarded) -> None:
        for index, (sequence, row) in enumerate(zip(call.sequences, call.command.rows, strict=True)):
            if sequence.finished:
                continue
            if output.confidences[index]:
                sequence.drafts = Drafts(tensor, index * output.width, output.confidences[index], row.end + 1)
                sequence.drafts.siblings = siblings_of(call, output, index)
            # The KV of its drafts came from its own hidden states, not the target's, so none of it is kept.
            self.cache.commit(sequence, sequence.draft, row.end)
            self.cache.truncate(sequence.draft, row.end)

    def on_verified(self, sequence: Sequence, *, sibling: bool = False) -> None:
        """Does nothing: `update_from_output` has kept no KV that could be rejected."""

    def forget(self, sequence: Sequence) -> None:
        super().forget(sequence)
        sequence.hidden_states, sequence.num_hidden_states = None, _DROPPED

    def reuse_target_prefix(self, sequence: Sequence, target: KVCacheManager) -> int:
        """Limits the target to the prefix that the head has cached too: a reused block yields no hidden states."""
        if self._drafter_off or sequence.num_hidden_states != sequence.target.num_computed:
            return target.reuse_prefix(sequence, sequence.target)
        if sequence.draft.num_computed != sequence.num_hidden_states:
            return 0
        gained = target.reuse_prefix(sequence, sequence.target, self.cache.match_prefix(sequence, sequence.draft))
        sequence.num_hidden_states = sequence.target.num_computed
        self.cache.reuse_prefix(sequence, sequence.draft, sequence.num_hidden_states)
        return gained

    def request_hidden_states(self, plan: Plan, call: VerifyCall) -> None:
        if not plan.drafter_off:
            for sequence, row in zip(call.sequences, call.batch.rows, strict=True):
                row.return_hidden_states = self.can_draft(sequence)

    def receive_hidden_states(self, call: VerifyCall, tensor: Forwarded) -> None:
        rows = [pair for pair in zip(call.sequences, call.batch.rows, strict=True) if pair[1].return_hidden_states]
        total, offset = sum(row.end - row.start for _, row in rows), 0
        for index, (sequence, row) in enumerate(rows):
            if not sequence.finished and sequence.num_hidden_states == row.start:
                sequence.hidden_states = HiddenStates(tensor, total, offset, index)
                sequence.num_hidden_states = sequence.target.num_computed  # without the rejected drafts
            offset += row.end - row.start
