"""The scheduler: admission, preemption, and which sequences each mode drafts and verifies.

A step calls `admit` and `schedule_verify`, while the previous pass may still be in flight. When the oldest pass
returns, the caller appends its tokens to the sequences and calls `update_from_output`. Then come `schedule_draft` and
`update_from_draft`. `add` and `finish` may be called at any time.
"""

from bisect import insort_left, insort_right
from collections import deque
from collections.abc import Container, Iterator
from dataclasses import dataclass
from itertools import compress
from operator import add, attrgetter

from minedraft.protocol import DraftOutput, Forwarded, VerifyBatch, VerifyRow, WorkerInfo
from minedraft.scheduling.batch_manager import BatchManager
from minedraft.scheduling.bisector import FailureBisector
from minedraft.scheduling.cache.manager import KVCacheManager
from minedraft.scheduling.draft_scheduler import DraftRequest, DraftScheduler
from minedraft.scheduling.grammar_queue import GrammarQueue
from minedraft.scheduling.head_scheduler import HeadDraftScheduler
from minedraft.scheduling.inline_drafts import InlineDrafter
from minedraft.scheduling.pass_builder import PassBuilder
from minedraft.scheduling.sequence import Sequence
from minedraft.scheduling.step import DraftCall, Mode, Plan, VerifyCall
from minedraft.scheduling.suspects import Suspects
from minedraft.settings import EngineSettings, max_batched_tokens

_PRIORITY = attrgetter("priority")


@dataclass
class SchedulerStats:
    preemptions: int = 0
    cache_queries: int = 0  # in prompt tokens
    cache_hits: int = 0


class Scheduler:
    def __init__(self, settings: EngineSettings, verifier: WorkerInfo, drafter: WorkerInfo | None) -> None:
        self.max_tokens = max_batched_tokens(settings, verifier.device)
        self.max_running = settings.max_num_seqs
        caching = settings.enable_prefix_caching
        self.cache = KVCacheManager(verifier, self.max_tokens, prefix_caching=caching)
        self.drafter: DraftScheduler | None = None
        if drafter:
            is_head = bool(drafter.hidden_state_spec)
            cache = KVCacheManager(drafter, self.max_tokens, prefix_caching=caching, hash_shift=int(is_head))
            self.drafter = (HeadDraftScheduler if is_head else DraftScheduler)(cache, drafter, verifier.vocab_size)
        self.inline = InlineDrafter(self.cache.max_drafts)
        self.batches = BatchManager()
        self.waiting: deque[Sequence] = deque()  # by priority, and then oldest first
        self.grammar_queue = GrammarQueue()
        self.running: list[Sequence] = []  # in the same order; the last is preempted first
        self.in_flight: deque[VerifyCall] = deque()  # oldest first; at most two
        self.stats = SchedulerStats()
        self.bisector = FailureBisector()
        # The verifier must get past the two passes that were in flight. The drafter's one call redoes all of its work.
        self.suspects = {"verifier": Suspects(trial_calls=4), "drafter": Suspects(trial_calls=1)}
        self._builder = PassBuilder(
            self.cache,
            self.inline,
            self.max_tokens,
            self.in_flight,
            self._preempt_youngest,
            self._reuse_prefix_and_count,
        )
        self._skipped: set[Sequence] = set()  # by the last `parallel` pass

    @property
    def idle(self) -> bool:
        return not (self.running or self.waiting or self.in_flight)

    def add(self, sequence: Sequence) -> None:
        insort_right(self.waiting, sequence, key=_PRIORITY)
        self.grammar_queue.add(sequence)

    def finish(self, sequence: Sequence) -> None:
        """Ends or aborts a sequence. If a pass in flight has a row for it, that row's output is ignored."""
        if sequence.finished:
            return
        sequence.finished = True
        self.grammar_queue.discard(sequence)
        for suspects in self.suspects.values():
            suspects.discard(sequence)
        if sequence.batch is None:
            self.waiting.remove(sequence)
        else:
            self._stop_running(sequence)

    def admit(self) -> None:
        """Starts waiting sequences in their order, while the cache can hold all running ones as they are now."""
        if self.waiting and len(self.running) < self.max_running:
            reserved = [0] * len(self.cache.pools)
            for sequence in self.running:
                if len(sequence.tokens) > sequence.target.capacity:
                    reserved = self._reserve(reserved, sequence)
            compiling = []
            while self.waiting and len(self.running) < self.max_running:
                sequence = self.waiting[0]
                # With nothing running, there is no pass to send its grammar with, and nobody to delay.
                if self.running and sequence in self.grammar_queue:
                    compiling.append(self.waiting.popleft())
                    continue
                self.grammar_queue.discard(sequence)
                self._reuse_prefix(sequence)
                reserved = self._reserve(reserved, sequence)
                if not self.cache.can_allocate(reserved):
                    self._free(sequence)
                    break
                insort_right(self.running, self.waiting.popleft(), key=_PRIORITY)
                self.batches.join(sequence)
                if not sequence.preemptions:
                    self.stats.cache_queries += sequence.prompt_length
                    self._count_hit(sequence, sequence.target.num_computed)
            self.waiting.extendleft(reversed(compiling))
        self.batches.rebalance(self.running)

    def mode_of(self, plan: Plan) -> Mode:
        """Returns the plan's mode, or the mode that it falls back to."""
        if not (self.drafter and plan.k) or (self.running and not any(map(self.drafter.can_draft, self.running))):
            return Mode.PLAIN
        return Mode.SEQUENTIAL if plan.mode is Mode.PARALLEL and len(self.running) < 2 else plan.mode

    def schedule_draft(self, plan: Plan) -> DraftCall | None:
        """Builds the drafter's call. It runs during the pass in flight, if there is one."""
        beside = self.in_flight[0] if self.in_flight else None
        if self.drafter is None or (beside and beside.drafted_beside):
            return None
        if beside:
            beside.drafted_beside = True
        mode, requests = self.mode_of(plan), []
        undrafted = [each for each in self.running if not (each.drafts or each.prediction)]
        if mode is not Mode.PLAIN:
            requests = [
                DraftRequest(each)
                for each in undrafted
                if _can_be_drafted(each) and not (each.forced and self.inline.replaces_drafter(each, plan))
            ]
        if mode is Mode.AHEAD and beside:
            requests += [
                DraftRequest(sequence, True, row.num_drafts)
                for sequence, row in zip(beside.sequences, beside.batch.rows, strict=True)
                if row.sample and not (sequence.finished or sequence.prediction or row.siblings)
                if sequence.drafts or not row.num_drafts
                if len(sequence.forced) <= row.num_drafts + 1 + plan.k  # else the forced text makes a longer round
            ]
        # Prefill alone is worth a call only if the verifier is busy meanwhile.
        may_prefill = requests or (beside and mode is not Mode.PLAIN)
        if not (may_prefill or self.drafter.info.hidden_state_spec):
            return None
        max_prefill = self.max_tokens
        if (mode is Mode.SEQUENTIAL and beside) or any(each.awaits_first_token for each in self.running):
            # The verifier's next pass must not wait for the drafter's prefill.
            max_prefill = int(plan.prefill_ratio * beside.num_tokens) if beside else 0
        requested = {request.sequence for request in requests}
        others = [sequence for sequence in undrafted if sequence not in requested]
        if left_out := self.suspects["drafter"].left_out(requested, others):
            for sequence in left_out:
                if sequence.hidden_states:  # a head cannot skip a position
                    self.drafter.forget(sequence)
            requests = [request for request in requests if request.sequence not in left_out]
            others = [sequence for sequence in others if sequence not in left_out]
        return self.drafter.schedule(plan, requests, others, self.max_tokens, max_prefill)

    def update_from_draft(self, call: DraftCall, output: DraftOutput, tensor: Forwarded) -> None:
        assert self.drafter is not None
        self.drafter.update_from_output(call, output, tensor)
        if suspects := self.suspects["drafter"]:
            suspects.record_success(list(compress(call.sequences, output.confidences)))

    def schedule_verify(self, plan: Plan) -> VerifyCall | None:
        """Builds the verifier's next pass. Returns None if that needs the output of the pass in flight."""
        mode = self.mode_of(plan)
        call = self._retry_after_failure(plan)
        if call is None and mode is Mode.PARALLEL:
            call = self._next_batch(plan)
        elif call is None and self.in_flight:
            call = self._after_pass_in_flight(plan, mode)
        # With nothing in flight some sequence must advance, even if that takes a preemption.
        while call is None and self.running and not self.in_flight:
            if (call := self._builder.build(plan, self.running)) is None and self.running:
                self._preempt_youngest()
        if call is None:
            return None
        if self.drafter:
            self.drafter.request_hidden_states(plan, call)
            if mode is Mode.SEQUENTIAL and call.samples:
                behind = (self.drafter.is_behind(each, plan) for each in self.running if not each.prediction)
                call.synchronous |= not (plan.prefill_ratio and any(behind))
        if mode is Mode.PLAIN and (call.batch.inline_drafts or self.inline.worth_waiting(call)):
            call.synchronous = True
        call.batch.update, call.batch.grammars = self.cache.tracker.take_update(), self.grammar_queue.take_unsent()
        self.in_flight.append(call)
        return call

    def update_from_output(self, hidden_states: Forwarded | None = None, sibling_rows: Container[int] = ()) -> None:
        """Retires the oldest pass in flight, whose tokens the caller has appended to the sequences."""
        call, cache, size = self.in_flight.popleft(), self.cache, self.cache.block_size
        for index, (sequence, row) in enumerate(zip(call.sequences, call.batch.rows, strict=True)):
            if sequence.finished:
                continue
            state, end, length = sequence.target, row.end, len(sequence.tokens)
            sequence.num_unscored -= row.num_scored
            if row.num_drafts:
                sequence.num_drafts_in_flight -= row.num_drafts
                if length <= end:  # a draft was rejected
                    cache.truncate(state, end := length - 1)
            if end // size > state.num_cached_blocks:
                cache.commit(sequence, state, end)
            else:  # the same, without a call for every row
                state.num_computed = end
            if (drafts := sequence.drafts) and self.drafter:
                if drafts.position != length or drafts.guess != sequence.tokens[-1]:
                    sequence.drafts = None
                self.drafter.on_verified(sequence, sibling=index in sibling_rows)
        if (suspects := self.suspects["verifier"]) and call.samples:
            suspects.record_success(call.sequences)
        if hidden_states is not None and self.drafter:
            self.drafter.receive_hidden_states(call, hidden_states)

    def discard_in_flight(self) -> list[Sequence]:
        """Undoes the passes in flight, which the verifier did not run. Returns their unfinished sequences."""
        sequences = {each: None for call in self.in_flight for each in call.sequences if not each.finished}
        self.in_flight.clear()
        for sequence in sequences:
            self.cache.truncate(sequence.target, sequence.target.num_computed)
            sequence.num_drafts_in_flight = 0
        return list(sequences)

    def verifier_failed(self) -> list[Sequence]:
        """Undoes the passes in flight after an error. Returns their sequences, which go on without their drafts."""
        sequences = self.discard_in_flight()
        # The pass may have advanced the states of some recurrent layers, so those sequences are recomputed.
        for sequence in sequences if self.cache.recurrent else ():
            self._free(sequence)
            sequence.preemptions += 1
        self.cache.tracker.reset()
        for sequence in sequences:
            if sequence.drafts and self.drafter:
                sequence.drafts = None
                self.drafter.on_verified(sequence)
        return sequences

    def drafter_failed(self, call: DraftCall) -> None:
        """Drops the drafter's KV of the sequences in a failed call."""
        assert self.drafter is not None
        for sequence in call.sequences:
            self.drafter.forget(sequence)
        self.drafter.cache.tracker.reset()

    def reset_verifier(self, info: WorkerInfo) -> None:
        """Preempts every sequence and empties the prefix cache, because the verifier has lost its state."""
        self.discard_in_flight()
        self.bisector = FailureBisector()
        while self.running:
            self._preempt_youngest()
        self.cache.reset(info)

    def reset_drafter(self, info: WorkerInfo) -> None:
        """Drops all drafts and empties the drafter's cache, because the drafter has lost its state."""
        assert self.drafter is not None
        for sequence in self.running:
            sequence.drafts = None
            self.drafter.forget(sequence)
        self.drafter.cache.reset(info)
        self.drafter.info = info

    def probe_batch(self) -> VerifyBatch:
        """Builds a pass of one token that belongs to no request, for a health check while idle."""
        sequence = Sequence([0], 2)
        self.cache.allocate(sequence.target, 1)
        row = VerifyRow(self.cache.tracker.send_blocks(sequence, sequence.target), 0, 1)
        batch = VerifyBatch([row], self.cache.tracker.take_update())
        self.cache.free(sequence.target)
        return batch

    def audit(self) -> None:
        """Raises if a block of either worker is leaked or wrongly shared."""
        self.cache.audit([sequence.target for sequence in self.running])
        if self.drafter:
            self.drafter.cache.audit([sequence.draft for sequence in self.running])

    def _retry_after_failure(self, plan: Plan) -> VerifyCall | None:
        """Builds a pass over one group of a bisection or one isolated request, or between those, over the others."""
        if not (self.bisector or self.suspects["verifier"]):
            return None
        for group, bisecting in self._groups_to_retry():
            if call := self._builder.build(plan, group):
                call.synchronous = True  # so that a failure can only come from this group
                if bisecting and self.cache.recurrent:  # a recomputed sequence must get back to where it failed
                    self.bisector.retry([each for each in group if each.target.num_scheduled < len(each.tokens)])
                return call
        return None

    def _groups_to_retry(self) -> Iterator[tuple[list[Sequence], bool]]:
        """Yields each group, and whether it is the bisector's."""
        while self.bisector:
            yield self.bisector.next_group(), True
        while self.suspects["verifier"] and self.running:
            yield from ((group, False) for group in self.suspects["verifier"].groups(self.running))
            if self.running:  # no group has the blocks to advance
                self._preempt_youngest()

    def _next_batch(self, plan: Plan) -> VerifyCall | None:
        """Builds a pass over the batch that was just drafted. Prefill joins every pass, whichever its batch."""
        batch, candidates, skipped = self.batches.next_batch, [], set()
        for sequence in self.running:
            if sequence.num_drafts_in_flight:
                continue
            # Rebalancing could keep a sequence in the other batch, so never skip one for two passes in a row.
            if sequence.batch == batch or sequence in self._skipped or not sequence.decoding:
                candidates.append(sequence)
            else:
                skipped.add(sequence)
        if call := self._builder.build(plan, candidates):
            call.batch_index, self._skipped = batch, skipped
            self.batches.swap()
        return call

    def _after_pass_in_flight(self, plan: Plan, mode: Mode) -> VerifyCall | None:
        """Builds a pass over all sequences, unless a draft has to wait for the pass in flight."""
        previous = self.in_flight[0]
        if mode is Mode.PLAIN:
            # Without drafts each row yields exactly one token, so the next positions are known.
            return None if previous.num_drafts or previous.synchronous else self._builder.build(plan, self.running)
        guesses = []
        for sequence, row in zip(previous.sequences, previous.batch.rows, strict=True):
            if row.sample and not sequence.finished and row.end + 1 < sequence.max_length:
                if mode is not Mode.AHEAD or not sequence.drafts or sequence.drafts.position != row.end + 1:
                    return None
                assert sequence.drafts.guess is not None
                guesses.append((row.slot, row.end, sequence.drafts.guess))
        if call := self._builder.build(plan, self.running):
            call.batch.guesses = guesses
        return call

    def _reserve(self, reserved: list[int], sequence: Sequence) -> list[int]:
        return list(map(add, reserved, self.cache.num_missing_blocks(sequence.target, len(sequence.tokens))))

    def _reuse_prefix(self, sequence: Sequence) -> int:
        if sequence.num_unscored:  # a cached block yields no logits
            return 0
        if self.drafter and not sequence.prediction:
            return self.drafter.reuse_target_prefix(sequence, self.cache)
        return self.cache.reuse_prefix(sequence, sequence.target)

    def _reuse_prefix_and_count(self, sequence: Sequence) -> None:
        self._count_hit(sequence, self._reuse_prefix(sequence))

    def _count_hit(self, sequence: Sequence, num_tokens: int) -> None:
        if not sequence.preemptions:
            sequence.cached_tokens += num_tokens
            self.stats.cache_hits += num_tokens

    def _preempt_youngest(self) -> None:
        sequence = self.running[-1]
        self._stop_running(sequence)
        insort_left(self.waiting, sequence, key=_PRIORITY)
        sequence.preemptions += 1
        self.stats.preemptions += 1

    def _stop_running(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.batches.leave(sequence)
        self._free(sequence)

    def _free(self, sequence: Sequence) -> None:
        sequence.drafts, sequence.hidden_states, sequence.num_hidden_states = None, None, 0
        self.cache.free(sequence.target)
        if self.drafter:
            self.drafter.cache.free(sequence.draft)


def _can_be_drafted(sequence: Sequence) -> bool:
    """Returns whether it has its first token, and only its last token is neither computed nor in flight."""
    state = sequence.target
    return sequence.prompt_length <= state.num_computed == state.num_scheduled == len(sequence.tokens) - 1
