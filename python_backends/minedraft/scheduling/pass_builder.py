"""Fills one verifier pass: shares out its tokens, and allocates its blocks."""

from collections import deque
from collections.abc import Callable

from minedraft.protocol import MAX_EXTRA_LOGITS, VerifyRow
from minedraft.scheduling.cache.manager import KVCacheManager
from minedraft.scheduling.inline_drafts import InlineDrafter
from minedraft.scheduling.sequence import Drafts, Sequence
from minedraft.scheduling.step import Plan, VerifyCall
from minedraft.scheduling.trimming import trim


class PassBuilder:
    """Gives tokens and blocks to decoding first, then to chunks of prefill, and last to drafts."""

    def __init__(
        self,
        cache: KVCacheManager,
        inline: InlineDrafter,
        max_tokens: int,
        in_flight: deque[VerifyCall],
        preempt_youngest: Callable[[], None],
        reuse_prefix: Callable[[Sequence], None],
    ) -> None:
        self._cache, self._inline, self._max_tokens, self._in_flight = cache, inline, max_tokens, in_flight
        self._preempt_youngest, self._reuse_prefix = preempt_youngest, reuse_prefix

    def build(self, plan: Plan, candidates: list[Sequence]) -> VerifyCall | None:
        """Returns a pass over as many of `candidates` as fit, or None if none can run now."""
        decoding, prefilling, full = [], [], []
        for sequence in candidates:
            start = (state := sequence.target).num_scheduled
            if start < len(sequence.tokens) - 1:
                prefilling.append(sequence)
            elif start + 1 < sequence.max_length:  # otherwise its last token is in flight
                decoding.append(sequence)
                if start == state.capacity:
                    full.append(sequence)
        must_preempt = len(full) > self._cache.num_available
        if must_preempt and self._in_flight:
            return None  # the pass in flight may free blocks, and its rows must not be preempted
        for sequence in full:
            self._allocate_or_preempt(sequence)
        if must_preempt:
            decoding = [sequence for sequence in decoding if sequence.batch is not None]
        call = VerifyCall(samples=bool(decoding), num_tokens=len(decoding))
        call.drafts = [
            self._drafts_of(each) if each.drafts or each.prediction or each.forced else None for each in decoding
        ]
        spare = self._max_tokens - len(decoding)
        chunks = []
        if prefilling:  # drafts may take up to half of the spare tokens from prefill
            num_drafts = sum([len(drafts.confidences) for drafts in call.drafts if drafts])
            chunks = self._prefill_chunks(prefilling, spare - min(spare // 2, num_drafts))
            call.num_tokens += sum(end - sequence.target.num_scheduled for sequence, end in chunks)
        self._add_decode_rows(call, decoding, self._trim(call, plan, chunks) if any(call.drafts) else [])
        for sequence, end in chunks:
            state, sample = sequence.target, end == len(sequence.tokens)
            slot = self._cache.tracker.send_blocks(sequence, state)
            num_scored = _num_scored(sequence, end)
            call.batch.rows.append(VerifyRow(slot, state.num_scheduled, end, sample=sample, num_scored=num_scored))
            call.sequences.append(sequence)
            call.drafts.append(None)
            state.num_scheduled, call.has_prefill, call.samples = end, True, call.samples or sample
        return call if call.sequences else None

    def _drafts_of(self, sequence: Sequence) -> Drafts | None:
        """Returns the drafter's drafts, unless a pass in flight has already taken them. Otherwise drafts inline."""
        if (drafts := sequence.drafts) is None:
            return self._inline.propose(sequence)
        return drafts if drafts.position == sequence.target.num_scheduled + 1 else None

    def _trim(self, call: VerifyCall, plan: Plan, chunks: list[tuple[Sequence, int]]) -> list[int]:
        """Returns how many drafts to verify, for each row that has any. Inline drafts get what the drafter's leave."""
        offered = [drafts for drafts in call.drafts if drafts]
        counts: list[int] = []
        if made := [drafts for drafts in offered if not drafts.tokens]:
            limits = self._max_tokens - call.num_tokens, self._cache.max_drafts
            counts, siblings, call.best_trimmed = trim(made, plan, call.num_tokens, *limits)
            for drafts, kept in zip(made, siblings, strict=True):
                drafts.siblings = kept
        if len(counts) == len(offered):
            return counts
        num_tokens = call.num_tokens + sum(counts) + sum([len(drafts.siblings) for drafts in made])
        inline = [drafts for drafts in offered if drafts.tokens]
        room = min(self._max_tokens - num_tokens, MAX_EXTRA_LOGITS - sum(_num_scored(*chunk) for chunk in chunks))
        drafter_counts, inline_counts = (
            iter(counts),
            iter(self._inline.trim(inline, len(call.drafts), num_tokens, room)),
        )
        return [next(inline_counts if drafts.tokens else drafter_counts) for drafts in offered]

    def _add_decode_rows(self, call: VerifyCall, sequences: list[Sequence], draft_counts: list[int]) -> None:
        """`draft_counts` has an entry for each sequence with drafts. Their blocks are allocated only now."""
        cache, rows, counts = self._cache, call.batch.rows, iter(draft_counts)
        for sequence, drafts in zip(sequences, call.drafts, strict=True):
            state = sequence.target
            start = state.num_scheduled
            num_drafts = offset = 0
            if drafts and (count := next(counts)) and (drafts.tokens or call.tensors.can_take(drafts)):
                num_drafts = cache.allocate_up_to(state, start + 1 + count) - start - 1
            if drafts and num_drafts:
                offset = 0 if drafts.tokens else call.tensors.offset_of(drafts)
                sequence.num_drafts_in_flight += num_drafts
                call.num_drafts += num_drafts
            slot = state.slot
            if slot is None or state.sent_capacity < state.capacity:
                slot = cache.tracker.send_blocks(sequence, state)
            end = state.num_scheduled = start + 1 + num_drafts
            rows.append(VerifyRow(slot, start, end, num_drafts, offset))
            if drafts and drafts.siblings:
                drafts.siblings = [each for each in drafts.siblings if each.depth < num_drafts]
                rows[-1].siblings = tuple((each.depth, offset + each.offset) for each in drafts.siblings)
                call.num_tokens += len(drafts.siblings)
        for row, drafts in zip(rows, call.drafts, strict=True) if draft_counts else ():
            if drafts and drafts.tokens and row.num_drafts:  # only now are all the tensors known
                row.draft_offset = sum(map(len, call.tensors)) + len(call.batch.inline_drafts)
                call.batch.inline_drafts += drafts.tokens[: row.num_drafts]
        call.sequences += sequences
        call.num_tokens += call.num_drafts

    def _prefill_chunks(self, sequences: list[Sequence], max_tokens: int) -> list[tuple[Sequence, int]]:
        """Allocates each sequence's next chunk. Returns the sequences that got one, and where it ends."""
        chunks: list[tuple[Sequence, int]] = []
        max_scored = MAX_EXTRA_LOGITS
        # A sequence waits for a block that another is about to compute. That is how choices share a prompt.
        pending_hashes: set[bytes] = set()
        for other in self._in_flight[0].sequences if self._in_flight else ():
            if not other.finished:
                pending_hashes.update(self._cache.pending_hashes(other, other.target))
        for sequence in sequences:
            if sequence.batch is None:  # just preempted
                continue
            state = sequence.target
            self._reuse_prefix(sequence)
            end = min(len(sequence.tokens), state.num_scheduled + max_tokens, self._cache.max_capacity(state))
            if sequence.num_unscored:  # it reuses no blocks, so it waits for none
                end = min(end, _first_unscored(sequence) + max_scored)
                max_scored -= _num_scored(sequence, end)
            elif self._cache.must_wait(sequence, state, pending_hashes):
                continue
            if end > state.num_scheduled:
                pending_hashes.update(self._cache.pending_hashes(sequence, state))
                self._cache.allocate(state, end)
                max_tokens -= end - state.num_scheduled
                chunks.append((sequence, end))
        return chunks

    def _allocate_or_preempt(self, sequence: Sequence) -> None:
        """Allocates a block for its next token, preempting the youngest sequences as needed, perhaps itself."""
        while sequence.batch is not None and not self._cache.num_available:
            self._preempt_youngest()
        if sequence.batch is not None:
            self._cache.allocate(sequence.target, sequence.target.num_scheduled + 1)


def _first_unscored(sequence: Sequence) -> int:
    """Returns the first position whose logits are still needed to score the prompt. Preemption keeps the scores."""
    return max(sequence.target.num_scheduled, sequence.prompt_length - 1 - sequence.num_unscored)


def _num_scored(sequence: Sequence, end: int) -> int:
    """Returns how many prompt tokens a chunk that ends at `end` scores."""
    return max(0, min(end, sequence.prompt_length - 1) - _first_unscored(sequence))
