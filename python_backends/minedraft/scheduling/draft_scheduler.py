"""Schedules a draft model or the n-gram drafter: its calls, its KV cache and the drafts that it returns."""

from typing import NamedTuple

from minedraft.protocol import DraftCommand, DraftOutput, DraftRow, Forwarded, WorkerInfo
from minedraft.scheduling.cache.manager import KVCacheManager
from minedraft.scheduling.draft_truncation import drafter_view, omitted_positions, truncated
from minedraft.scheduling.sequence import Drafts, KVState, Sequence, Sibling
from minedraft.scheduling.step import DraftCall, Plan, VerifyCall

# When every draft is accepted, the drafter lacks the KV of its last draft and of the verifier's token.
# A sequence that lags by more needs a prefill in the drafter.
_DECODE_LAG = 2


class DraftRequest(NamedTuple):
    """Asks for drafts for `sequence`. A lookahead request continues after the `num_drafts` now being verified."""

    sequence: Sequence
    lookahead: bool = False
    num_drafts: int = 0


class DraftScheduler:
    """The drafter's half of the scheduler. When its cache is full a sequence gets no drafts; none is preempted."""

    def __init__(self, cache: KVCacheManager, info: WorkerInfo, target_vocab_size: int) -> None:
        self.cache = cache
        self.info = info
        self._target_vocab_size = target_vocab_size

    def schedule(
        self, plan: Plan, requests: list[DraftRequest], others: list[Sequence], max_tokens: int, max_prefill: int
    ) -> DraftCall | None:
        """Drafts for `requests` and prefills `others`, in a first pass of at most `max_tokens`."""
        call, behind = self._new_call(plan), []
        for sequence in (*(request.sequence for request in requests), *others):
            if sequence.truncated or _lag(sequence) > _DECODE_LAG:
                self._update_truncation(sequence, plan)
        # Sequences that need no prefill go first, so that one long prompt cannot crowd them out.
        for request in requests:
            lag = _lag(request.sequence)
            if lag > _DECODE_LAG:
                behind.append(request)
            elif lag + request.num_drafts <= max_tokens and self._add_drafting_row(call, plan, request):
                max_tokens -= lag + request.num_drafts
        num_requests = len(behind)
        behind += [DraftRequest(sequence) for sequence in others if self.is_behind(sequence, plan)]
        pending_hashes: set[bytes] = set()
        for index, request in enumerate(behind):
            sequence, view, state = request.sequence, drafter_view(request.sequence), request.sequence.draft
            if not self._prepare_prefill(sequence, plan) or self.cache.must_wait(view, state, pending_hashes):
                continue
            lag = _lag(sequence)  # a cached prefix may have shortened it
            allowed = max_tokens if lag <= _DECODE_LAG else min(max_tokens, max_prefill)
            can_draft = index < num_requests and lag + request.num_drafts <= allowed
            if can_draft and self._add_drafting_row(call, plan, request):
                num_tokens = lag + request.num_drafts
            else:
                num_tokens = self._add_prefill_row(call, sequence, min(lag - 1, allowed)) if lag > _DECODE_LAG else 0
            max_tokens -= num_tokens
            if num_tokens and lag > _DECODE_LAG:
                max_prefill -= num_tokens
                pending_hashes.update(self.cache.pending_hashes(view, state))
        return self._finish_call(call)

    def can_draft(self, sequence: Sequence) -> bool:
        """Returns whether a running sequence may still get drafts from this drafter."""
        return not sequence.prediction

    def is_behind(self, sequence: Sequence, plan: Plan) -> bool:
        """Returns whether it is worth a prefill in the drafter before it asks for drafts."""
        return _lag(sequence) > _DECODE_LAG + plan.k

    def update_from_output(self, call: DraftCall, output: DraftOutput, tensor: Forwarded) -> None:
        for index, (sequence, row) in enumerate(zip(call.sequences, call.command.rows, strict=True)):
            if sequence.finished:
                continue
            confidences, offset = output.confidences[index], index * output.width
            view, position = drafter_view(sequence), row.end + sequence.num_omitted
            self.cache.commit(view, sequence.draft, min(row.end, len(view.tokens) - 1))
            if confidences and sequence.in_flight:
                # The first lookahead draft is a guess at the verifier's own token. `on_verified` checks it.
                sequence.draft.num_scheduled = row.end
                sequence.drafts = Drafts(tensor, offset + 1, confidences[1:], position + 1, output.first_drafts[index])
            elif confidences:
                sequence.drafts = Drafts(tensor, offset, confidences, position)
                sequence.drafts.siblings = siblings_of(call, output, index)
                self.cache.truncate(sequence.draft, row.end + len(confidences) - 1)
            else:
                self.cache.truncate(sequence.draft, row.end if sequence.drafts else sequence.draft.num_computed)

    def on_verified(self, sequence: Sequence, *, sibling: bool = False) -> None:
        """Keeps the KV of the accepted drafts, and of the lookahead drafts if their guess was right.

        With `sibling`, the last accepted token is one whose KV the drafter has not computed.
        """
        state, drafts = sequence.draft, sequence.drafts
        if state.capacity:
            view = drafter_view(sequence)
            self.cache.commit(view, state, min(state.num_scheduled, len(view.tokens) - 1 - sibling))
            end = drafts.position - sequence.num_omitted + len(drafts.confidences) - 1 if drafts else state.num_computed
            self.cache.truncate(state, end)

    def forget(self, sequence: Sequence) -> None:
        """Frees what the drafter holds of a sequence that goes on running."""
        self.cache.free(sequence.draft)

    def reuse_target_prefix(self, sequence: Sequence, target: KVCacheManager) -> int:
        """Lets the target reuse a cached prefix, as far as suits this drafter. Returns the tokens gained."""
        return target.reuse_prefix(sequence, sequence.target)

    def request_hidden_states(self, plan: Plan, call: VerifyCall) -> None:
        """Marks the rows whose hidden states the drafter needs. Only a draft head needs any."""

    def receive_hidden_states(self, call: VerifyCall, tensor: Forwarded) -> None:
        """Takes the hidden states of a pass whose tokens are committed."""

    def _new_call(self, plan: Plan) -> DraftCall:
        command = DraftCommand([], target_vocab_size=self._target_vocab_size, early_stop=plan.early_stop)
        command.num_siblings = plan.num_siblings
        return DraftCall(command)

    def _finish_call(self, call: DraftCall) -> DraftCall | None:
        if not call.sequences:
            return None
        if call.command.num_siblings and not any(each.takes_siblings for each in call.sequences):
            call.command.num_siblings = 0
        call.command.update = self.cache.tracker.take_update()
        return call

    def _update_truncation(self, sequence: Sequence, plan: Plan) -> None:
        """Truncates its prompt if that is too long, and restores it once the output is long enough to repay that."""
        if sequence.drafts:  # they continue the KV that it has
            return
        state, limits = sequence.draft, (plan.prefill_per_token, self.info.max_model_len)
        omitted = omitted_positions(sequence, *limits, 0 if sequence.truncated else state.num_computed)
        if sequence.truncated:
            if omitted or len(sequence.tokens) > self.info.max_model_len:
                return
            if not self.cache.can_allocate(self.cache.num_missing_blocks(KVState(), len(sequence.tokens))):
                return
        # A prompt that is mostly cached is cheap. That takes hashing to find, so it is asked last.
        elif not (omitted and omitted_positions(sequence, *limits, self.cache.match_prefix(sequence, state))):
            return
        self.cache.free(state)
        state.block_hashes.clear()
        sequence.truncated = truncated(sequence, omitted) if omitted else None

    def _add_drafting_row(self, call: DraftCall, plan: Plan, request: DraftRequest) -> bool:
        """Adds a row that computes the sequence to its end, and drafts. Returns False if no draft fits."""
        sequence, lookahead, num_forwarded = request
        view, state = drafter_view(sequence), sequence.draft
        end = len(view.tokens) + num_forwarded
        # A sequence's last token needs no draft, and a lookahead round spends its first draft on the guess.
        count = min(plan.k + lookahead, view.max_length - end - 1, self.info.max_model_len - end + 1)
        if self.cache.recurrent:  # the next round may start again at the last committed token
            count = min(count, self.cache.max_drafts - num_forwarded)
        if end + count - 1 > state.capacity:  # the last draft is never an input, so it needs no KV
            count = min(count, self.cache.max_capacity(state) - end + 1)
        if count <= lookahead:
            if len(view.tokens) > min(self.info.max_model_len, self.cache.max_capacity(state)):
                self.cache.free(state)  # it has outgrown the drafter, so its blocks go to the others
            return False
        self.cache.allocate(state, end + count - 1)
        row = DraftRow(self.cache.tracker.send_tokens(view, state), state.num_computed, end, 0, 0, count)
        if lookahead:
            call.command.return_first_drafts = True
            if num_forwarded and sequence.drafts:
                row.num_drafts, row.draft_offset = num_forwarded, call.tensors.offset_of(sequence.drafts)
        call.command.rows.append(row)
        call.sequences.append(sequence)
        return True

    def _prepare_prefill(self, sequence: Sequence, plan: Plan) -> bool:
        """Reuses its cached prefix. Returns whether the rest fits the drafter, and is worth computing."""
        view, state = drafter_view(sequence), sequence.draft
        length = len(view.tokens)
        if length <= self.info.max_model_len:
            self.cache.reuse_prefix(view, state)
            if self.cache.can_allocate(self.cache.num_missing_blocks(state, length)):
                # Tokens that the target found cached are not counted: later requests are likely to reuse them too.
                num_left = view.max_length - length
                lag = _lag(sequence) - max(0, sequence.cached_tokens - sequence.num_omitted)
                return num_left > 1 and lag <= max(_DECODE_LAG + plan.k, plan.max_lag * num_left)
        self.cache.free(state)
        return False

    def _add_prefill_row(self, call: DraftCall, sequence: Sequence, num_tokens: int) -> int:
        """Adds a row that only computes KV, for up to `num_tokens`. Returns how many."""
        state = sequence.draft
        start, end = state.num_computed, self.cache.allocate_up_to(state, state.num_computed + num_tokens)
        if end <= start:
            return 0
        call.command.rows.append(DraftRow(self.cache.tracker.send_tokens(drafter_view(sequence), state), start, end))
        call.sequences.append(sequence)
        return end - start


def siblings_of(call: DraftCall, output: DraftOutput, index: int) -> list[Sibling]:
    """Returns the siblings that the drafter offers for one row."""
    if not (output.sibling_probabilities and call.sequences[index].takes_siblings):
        return []
    count = call.command.num_siblings
    first = output.width // (1 + count)
    return [
        Sibling(depth, first + depth * count + rank, probability)
        for depth, probabilities in enumerate(output.sibling_probabilities[index])
        for rank, probability in enumerate(probabilities)
    ]


def _lag(sequence: Sequence) -> int:
    return len(sequence.tokens) - sequence.num_omitted - sequence.draft.num_computed
