"""Turns a plan into a step: admission, chunked prefill, preemption, and whose turn it is.

Steps do not overlap. After `schedule`, the caller commits the verifier's tokens to the sequences and
calls `verified`, then `drafted`. It may `add` and `finish` at any moment.
"""

from collections import deque
from dataclasses import dataclass

from minedraft.protocol import Forwarded, Proposal, WorkerInfo
from minedraft.scheduling.batch_manager import BatchManager
from minedraft.scheduling.block_pool import BlockPool
from minedraft.scheduling.drafting import Drafting, Wish
from minedraft.scheduling.feeding import Feeding
from minedraft.scheduling.sequence import Sequence
from minedraft.scheduling.step import Call, Mode, Plan, Step
from minedraft.scheduling.suspects import Suspects
from minedraft.scheduling.trimming import trim
from minedraft.settings import EngineSettings, pass_tokens


@dataclass
class Totals:
    preemptions: int = 0
    cache_queries: int = 0  # prompt tokens
    cache_hits: int = 0


class Scheduler:
    def __init__(self, settings: EngineSettings, verifier: WorkerInfo, drafter: WorkerInfo | None) -> None:
        def pool(info: WorkerInfo, shift: int = 0) -> BlockPool:
            return BlockPool(info.num_blocks, info.block_size, keep_cached=settings.enable_prefix_caching, shift=shift)

        self.max_tokens = pass_tokens(settings, verifier.device)
        self.max_running = settings.max_num_seqs
        self.pool = pool(verifier)
        self.drafting: Drafting | None = None
        if drafter and drafter.needs:
            limits = drafter.max_model_len, verifier.vocab_size, drafter.most_drafts, drafter.block
            self.drafting = Feeding(pool(drafter, shift=1), *limits)
        elif drafter:
            self.drafting = Drafting(pool(drafter), drafter.max_model_len, verifier.vocab_size)
        self.batches = BatchManager()
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first; the last is preempted first
        self.totals = Totals()
        self.suspects = Suspects()
        self._drafters_turn = True
        self._rested: set[Sequence] = set()  # not verified in the last step

    @property
    def idle(self) -> bool:
        return not self.running and not self.waiting

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def finish(self, sequence: Sequence) -> None:
        """Ends or aborts it. Blocks named in an outstanding call are freed when that call returns."""
        if sequence.finished:
            return
        sequence.finished = True
        if sequence.batch is None:
            self.waiting.remove(sequence)
        else:
            self._evict(sequence)

    def admit(self) -> None:
        """In order of arrival, while the pool can hold every running sequence as it stands."""
        if not self.waiting or len(self.running) >= self.max_running:
            return
        promised = sum(self.pool.missing(each.target, len(each.tokens)) for each in self.running)
        while self.waiting and len(self.running) < self.max_running:
            sequence = self.waiting[0]
            self._adopt(sequence)
            promised += self.pool.missing(sequence.target, len(sequence.tokens))
            if promised > self.pool.available:
                self._release(sequence)
                return
            self.running.append(self.waiting.popleft())
            self.batches.join(sequence)
            if not sequence.preemptions:
                self.totals.cache_queries += sequence.prompt_length
                self._count_hit(sequence, sequence.target.computed)

    def schedule(self, plan: Plan) -> Step:
        """Call `admit` first. The step has at least one call unless nothing is running."""
        mode = plan.mode if self.drafting and plan.k else Mode.PLAIN
        if mode is Mode.PARALLEL and len(self.running) < 2:
            mode = Mode.SEQUENTIAL
        self.batches.rebalance(self.running)
        step = self._trial(plan) or (self._overlapped(plan) if mode is Mode.PARALLEL else self._in_turn(mode, plan))
        if self.drafting:
            self.drafting.complete(plan, step, self.running)
        self._drafters_turn = step.verify is not None
        return step

    def verified(self, call: Call, feature_counts: list[int] | None = None, features: Forwarded | None = None) -> None:
        if self.drafting and feature_counts:
            self.drafting.take_features(call, feature_counts, features)
        for sequence, row in zip(call.sequences, call.batch.rows, strict=True):
            progress = sequence.target
            progress.in_flight = False
            progress.computed = min(row.end, len(sequence.tokens) - 1)
            self.pool.publish(sequence, progress)
            self.pool.shrink(progress, progress.computed)
            drafts, sequence.drafts = sequence.drafts, None
            if sequence.finished:
                self._release(sequence)
            elif self.drafting and drafts and not sequence.draft.in_flight:
                self.drafting.verified(sequence, drafts)

    def drafted(self, call: Call, proposal: Proposal, tensor: Forwarded) -> None:
        assert self.drafting is not None
        self.drafting.drafted(call, proposal, tensor)
        for sequence in call.sequences:
            sequence.draft.in_flight = False
            if sequence.finished:
                self._release(sequence)

    def verifier_failed(self, call: Call) -> None:
        """Its sequences go on from where they were, without their drafts."""
        for sequence in call.sequences:
            sequence.target.in_flight = False
            self.pool.shrink(sequence.target, sequence.target.computed)
            drafts, sequence.drafts = sequence.drafts, None
            if sequence.finished:
                self._release(sequence)
            elif self.drafting and drafts and not sequence.draft.in_flight:
                self.drafting.verified(sequence, drafts)

    def drafter_failed(self, call: Call) -> None:
        """Its sequences go on; what the drafter held of them is not trusted."""
        assert self.drafting is not None
        for sequence in call.sequences:
            sequence.draft.in_flight = False
            self.drafting.lose(sequence)

    def reset_verifier(self, info: WorkerInfo) -> None:
        """Between steps: its KV is gone, the prefix cache's too, so every sequence waits to be recomputed."""
        while self.running:
            self._preempt_youngest()
        self.pool.reset(info.num_blocks)

    def reset_drafter(self, info: WorkerInfo) -> None:
        assert self.drafting is not None
        for sequence in self.running:
            sequence.drafts = None
            self.drafting.lose(sequence)
        self.drafting.pool.reset(info.num_blocks)
        self.drafting.context = info.max_model_len

    def audit(self) -> None:
        """Between steps: raises if a block of either pool is leaked or owned twice."""
        self.pool.audit(sequence.target for sequence in self.running)
        if self.drafting:
            self.drafting.pool.audit(sequence.draft for sequence in self.running)

    def _trial(self, plan: Plan) -> Step | None:
        while self.suspects:
            if call := self._verify_call(plan, self.suspects.next_group()):
                return Step(Mode.PLAIN, call)
        return None

    def _overlapped(self, plan: Plan) -> Step:
        """Prefill joins every pass, whichever batch it is in."""
        resting = {
            sequence
            for sequence in self.running
            if sequence.batch == self.batches.skip_batch and _needs_drafts(sequence)
        }
        # Never twice running: rebalancing could otherwise keep one that gets no drafts in the skipped batch.
        self._rested = resting = resting - self._rested
        verify = self._verify_call(plan, [sequence for sequence in self.running if sequence not in resting])
        wishes = [Wish(sequence) for sequence in self.running if sequence in resting]
        self.batches.swap()
        step = Step(Mode.PARALLEL, verify, self._draft_call(plan, wishes, verify))
        if (
            step.verify is None and step.draft is None
        ):  # the other batch waits for blocks, and this one cannot be drafted
            step.verify = self._verify_call(plan, self.running)
        return step

    def _in_turn(self, mode: Mode, plan: Plan) -> Step:
        self.batches.skip_the_smaller()
        if mode is not Mode.PLAIN and self._drafters_turn:
            wishes = [Wish(sequence) for sequence in self.running if _needs_drafts(sequence)]
            if wishes and (draft := self._draft_call(plan, wishes, None)):
                self._rested = set(self.running)
                return Step(mode, draft=draft)
        self._rested = set()
        step = Step(mode, self._verify_call(plan, self.running))
        if step.verify and mode is Mode.AHEAD:
            rows = zip(step.verify.sequences, step.verify.batch.rows, step.verify.drafts, strict=True)
            wishes = [Wish(sequence, True, drafts, row.num_drafts) for sequence, row, drafts in rows if row.picks]
            step.draft = self._draft_call(plan, wishes, step.verify)
        elif mode is Mode.SEQUENTIAL and plan.prefill_ratio:
            step.draft = self._draft_call(plan, [], step.verify)
        return step

    def _draft_call(self, plan: Plan, wishes: list[Wish], beside: Call | None) -> Call | None:
        assert self.drafting is not None
        prefill = self.max_tokens
        if any(sequence.awaits_first_token for sequence in self.running):
            prefill = int(plan.prefill_ratio * beside.tokens) if beside else 0
        wished = {wish.sequence for wish in wishes}
        others = [sequence for sequence in self.running if sequence not in wished and not sequence.drafts]
        return self.drafting.call(plan, wishes, others, self.max_tokens, prefill)

    def _verify_call(self, plan: Plan, candidates: list[Sequence]) -> Call | None:
        """Tokens and blocks go to decoding first, then to prefill, and last to drafts."""
        decoding = [sequence for sequence in list(candidates) if sequence.decoding and self._make_room(sequence)]
        confidences = [sequence.drafts.confidences if sequence.drafts else [] for sequence in decoding]
        spare = self.max_tokens - len(decoding)
        prefilling = [sequence for sequence in candidates if sequence.batch is not None and not sequence.decoding]
        chunks = self._prefill_chunks(prefilling, spare - min(spare // 2, sum(map(len, confidences))))
        prefill_tokens = sum(end - sequence.target.computed for sequence, end in chunks)

        call = Call()
        counts = trim(confidences, plan, len(decoding) + prefill_tokens, spare - prefill_tokens)
        for sequence, count in zip(decoding, counts, strict=True):
            length = len(sequence.tokens)
            count = min(count, self.pool.room(sequence.target) - length)
            self.pool.grow(sequence.target, length + count)
            call.add(sequence, sequence.target, length, 1, sequence.drafts, count)
        for sequence, end in chunks:
            call.add(sequence, sequence.target, end, int(end == len(sequence.tokens)))
        return call if call.sequences else None

    def _prefill_chunks(self, sequences: list[Sequence], tokens: int) -> list[tuple[Sequence, int]]:
        chunks = []
        # A block that another is about to compute is worth waiting for.
        claimed = self.drafting.awaited_hashes(self.running, self.pool) if self.drafting and sequences else set()
        for sequence in sequences:
            progress = sequence.target
            self._count_hit(sequence, self._adopt(sequence))
            end = min(len(sequence.tokens), progress.computed + tokens, self.pool.room(progress))
            if end > progress.computed and self.pool.next_hash(sequence, progress) not in claimed:
                claimed.update(self.pool.coming_hashes(sequence, progress))
                self.pool.grow(progress, end)
                tokens -= end - progress.computed
                chunks.append((sequence, end))
        return chunks

    def _adopt(self, sequence: Sequence) -> int:
        return (
            self.drafting.adopt_target(sequence, self.pool)
            if self.drafting
            else self.pool.adopt(sequence, sequence.target)
        )

    def _count_hit(self, sequence: Sequence, tokens: int) -> None:
        if not sequence.preemptions:
            sequence.cached_tokens += tokens
            self.totals.cache_hits += tokens

    def _make_room(self, sequence: Sequence) -> bool:
        """For its last token, at the cost of younger sequences. False if it is preempted itself."""
        while sequence.batch is not None and self.pool.room(sequence.target) < len(sequence.tokens):
            self._preempt_youngest()
        if sequence.batch is not None:
            self.pool.grow(sequence.target, len(sequence.tokens))
        return sequence.batch is not None

    def _preempt_youngest(self) -> None:
        victim = self.running[-1]
        self._evict(victim)
        self.waiting.appendleft(victim)
        victim.preemptions += 1
        self.totals.preemptions += 1

    def _evict(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.batches.leave(sequence)
        sequence.drafts = None
        self._release(sequence)

    def _release(self, sequence: Sequence) -> None:
        sequence.features, sequence.fed = None, 0
        if not sequence.target.in_flight:
            self.pool.release(sequence.target)
        if self.drafting and not sequence.draft.in_flight:
            self.drafting.pool.release(sequence.draft)


def _needs_drafts(sequence: Sequence) -> bool:
    return sequence.decoding and not sequence.drafts and not sequence.awaits_first_token
