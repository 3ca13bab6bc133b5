"""A stateful property test of the scheduler, over workers whose KV is the tokens themselves."""

from collections import Counter
from dataclasses import replace
from types import MappingProxyType

from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from minedraft.protocol import MAX_DRAFT_TENSORS, Needs, Proposal, WorkerInfo
from minedraft.scheduling.scheduler import Scheduler
from minedraft.scheduling.sequence import Sequence
from minedraft.scheduling.step import Mode, Plan
from minedraft.settings import EngineSettings

CONTEXT = 24
MOST_RUNNING = 6
SEEN = Counter()


def next_token(prefix):
    return hash(tuple(prefix)) % 3


class SymbolicWorker:
    """Each slot holds the whole prefix that was computed into it, so a stale or shared slot shows."""

    def __init__(self, block_size):
        self.block_size = block_size
        self.slots = {}

    def slot(self, row, position):
        return row.blocks[position // self.block_size], position % self.block_size

    def compute(self, row, tensors):
        drafts = [token for tensor in tensors for token in tensor][row.draft_offset : row.draft_offset + row.num_drafts]
        prefix = ()
        for position in range(row.start):
            stored = self.slots[self.slot(row, position)]
            assert stored[:-1] == prefix, "the KV of another prefix"
            prefix = stored
        for token in row.tokens + drafts:
            prefix = self.write(row, prefix, token)
        return prefix

    def write(self, row, prefix, token):
        self.slots[self.slot(row, len(prefix))] = (*prefix, token)
        return (*prefix, token)


plans = st.builds(
    Plan,
    mode=st.sampled_from([*Mode, Mode.PARALLEL]),
    k=st.integers(1, 4),
    budget=st.sampled_from([None, None, lambda _tokens, rows, _chances: rows]),
    prefill_ratio=st.sampled_from([0.0, 4.0]),
)


class SchedulerMachine(RuleBasedStateMachine):
    traits = MappingProxyType({})

    @initialize(
        block_size=st.sampled_from([1, 2, 4]),
        target_tokens=st.sampled_from([CONTEXT, 40, 200]),
        draft_tokens=st.sampled_from([8, 40, 200]),
        draft_context=st.sampled_from([10, CONTEXT]),
        pass_tokens=st.sampled_from([MOST_RUNNING, 16, 64]),
        caching=st.booleans(),
        plan=plans,
    )
    def start(self, block_size, target_tokens, draft_tokens, draft_context, pass_tokens, caching, plan):
        def info(tokens, context):
            return WorkerInfo(
                **self.traits,
                name="",
                folder="",
                device="cpu",
                vocab_size=3,
                max_model_len=context,
                block_size=block_size,
                num_blocks=tokens // block_size,
            )

        limits = EngineSettings(
            max_num_seqs=MOST_RUNNING, max_num_batched_tokens=pass_tokens, enable_prefix_caching=caching
        )
        self.scheduler = Scheduler(limits, info(target_tokens, CONTEXT), info(draft_tokens, draft_context))
        self.verifier, self.drafter = SymbolicWorker(block_size), SymbolicWorker(block_size)
        self.plan, self.mistakes = plan, 0
        self.verify = self.draft = None  # outstanding calls
        self.members, self.calm_steps = [], 0
        self.stalled, self.steps_as_oldest = Counter(), Counter()
        self.arrivals = []

    @rule(
        requests=st.lists(st.tuples(st.integers(1, 12), st.integers(0, 2), st.integers(1, 12)), min_size=1, max_size=5)
    )
    def arrive(self, requests):
        for length, token, output in requests:
            self.arrivals.append(Sequence([token] * length, length + output))
            self.scheduler.add(self.arrivals[-1])

    @rule(plan=plans)
    def change_plan(self, plan):
        self.plan = plan

    @rule(mistakes=st.sampled_from([0, 0, -1, 0b01001, 0b10]))
    def change_acceptance(self, mistakes):
        self.mistakes = mistakes

    @precondition(lambda self: not self.scheduler.idle)
    @rule(index=st.integers(0, 10))
    def abort(self, index):
        alive = [*self.scheduler.running, *self.scheduler.waiting]
        sequence = alive[index % len(alive)]
        SEEN["late result"] += sequence.target.in_flight or sequence.draft.in_flight
        self.scheduler.finish(sequence)

    @rule(events=st.integers(1, 12))
    def advance(self, events):
        for _ in range(events):
            if self.verify:
                self.deliver_verdict()
            elif self.draft:
                self.deliver_proposal()
            elif not self.scheduler.idle:
                self.schedule()
            self.blocks_are_accounted_for()

    @precondition(lambda self: self.draft and not self.verify)
    @rule()
    def drafter_fails(self):
        self.scheduler.drafter_failed(self.draft)
        self.draft = None

    def schedule(self):
        scheduler = self.scheduler
        scheduler.admit()
        admitted = list(scheduler.running)
        step = scheduler.schedule(self.plan)
        self.verify, self.draft = step.verify, step.draft
        assert step.verify or step.draft
        for call in filter(None, (step.verify, step.draft)):
            assert call.tokens <= scheduler.max_tokens and len(call.tensors) <= MAX_DRAFT_TENSORS
            SEEN["two draft tensors"] += len(call.tensors) == 2
        SEEN["preemption"] += admitted != scheduler.running
        SEEN["overlap"] += step.mode is Mode.PARALLEL and bool(step.verify and step.draft)
        SEEN["fallback"] += self.plan.mode is Mode.PARALLEL and step.mode is Mode.SEQUENTIAL

        # Under `ahead` a request may hold drafts for ever, and the batches play no part.
        calm = self.members == admitted == scheduler.running and step.mode is not Mode.AHEAD
        self.members, self.calm_steps = list(scheduler.running), self.calm_steps + 1 if calm else 0
        if admitted != scheduler.running:  # a preemption is an exit within this step, so the two steps follow it
            self.calm_steps = -1
        sizes = Counter(sequence.batch for sequence in scheduler.running)
        assert scheduler.batches.balance == sizes[1] - sizes[0]
        if self.calm_steps >= 1:  # the second step since the last arrival or exit
            assert abs(scheduler.batches.balance) <= 1
        self.nobody_starves()

    def nobody_starves(self):
        running = self.scheduler.running
        assert [*running, *self.scheduler.waiting] == [each for each in self.arrivals if not each.finished]
        for sequence in running:
            self.stalled[sequence] = self.stalled[sequence] + 1 if sequence.decoding else 0
            assert self.stalled[sequence] <= 3
        self.steps_as_oldest[running[0]] += 1
        assert self.steps_as_oldest[running[0]] <= 4 * CONTEXT

    def deliver_verdict(self):
        call, self.verify = self.verify, None
        counts, features = [], []
        for sequence, row in zip(call.sequences, call.batch.rows, strict=True):
            fed = self.verifier.compute(row, call.tensors)
            assert list(fed[: row.end - row.num_drafts]) == sequence.tokens[: row.end - row.num_drafts]
            assert len(fed) < sequence.max_length
            if row.picks and not sequence.finished:
                self.stalled[sequence] = 0
                while tuple(sequence.tokens) == fed[: len(sequence.tokens)]:
                    sequence.tokens.append(next_token(sequence.tokens))
                if len(sequence.tokens) == sequence.max_length:
                    self.scheduler.finish(sequence)
            confirmed = range(row.start, min(row.end, len(sequence.tokens) - 1) * row.keep_features)
            counts.append(len(confirmed))
            features += (fed[: position + 1] for position in confirmed)
        self.scheduler.verified(call, counts, features)

    def deliver_proposal(self):
        call, self.draft = self.draft, None
        proposal, tensor = Proposal([], max(1, *(row.picks for row in call.batch.rows))), []
        for sequence, row in zip(call.sequences, call.batch.rows, strict=True):
            prefix, made = self.drafter.compute(row, call.tensors), []
            assert list(prefix[: row.end - row.num_drafts]) == sequence.tokens[: row.end - row.num_drafts]
            for index in range(row.picks):
                prefix = self.drafter.write(row, prefix, made[-1]) if index else prefix
                made.append((next_token(prefix) + (self.mistakes >> len(prefix) % 5 & 1)) % 3)
            assert len(prefix) <= self.scheduler.drafting.context
            tensor += made + [-1] * (proposal.width - len(made))
            proposal.confidences.append([0.5] * len(made))
            proposal.guesses.append(tensor[-proposal.width])
        self.scheduler.drafted(call, proposal, tensor)
        SEEN["right guess"] += call.batch.report_guesses and any(sequence.drafts for sequence in call.sequences)

    @invariant()
    def blocks_are_accounted_for(self):
        scheduler = self.scheduler
        for pool, call, side in (
            (scheduler.pool, self.verify, "target"),
            (scheduler.drafting.pool, self.draft, "draft"),
        ):
            outstanding = dict(zip(call.sequences, call.batch.rows, strict=True)) if call else {}
            pool.audit(getattr(sequence, side) for sequence in {*scheduler.running, *outstanding})
            for sequence, row in outstanding.items():
                assert getattr(sequence, side).blocks == row.blocks, "freed while its call is outstanding"
            if side == "target":  # no block for a draft that is not being verified
                for sequence in scheduler.running:
                    held = outstanding[sequence].end if sequence in outstanding else sequence.target.computed
                    assert len(sequence.target.blocks) == -(-held // pool.block_size)
        assert all(sequence.drafts.length == len(sequence.tokens) for sequence in scheduler.running if sequence.drafts)

    def teardown(self):
        if hasattr(self, "scheduler"):
            while not self.scheduler.idle or self.verify or self.draft:
                self.advance(1)
            for pool in (self.scheduler.pool, self.scheduler.drafting.pool):
                assert pool.available == pool.num_blocks
            SEEN["prefix hit"] += self.scheduler.totals.cache_hits


class FeedingMachine(SchedulerMachine):
    """For a head. A position's feature is the prefix up to it, and its slot holds that with the next token."""

    traits = MappingProxyType({"needs": Needs(final="all"), "most_drafts": 3, "block": 2})

    def schedule(self):
        if self.plan.mode is Mode.AHEAD:  # which a head never gets; it stands for a drafter that is switched off
            self.plan = (
                Plan(Mode.PLAIN, drafter_off=True) if self.plan.k == 1 else replace(self.plan, mode=Mode.PARALLEL)
            )
        super().schedule()
        assert not any(sequence.features for sequence in self.scheduler.running), "features were held for two steps"

    def deliver_proposal(self):
        call, self.draft = self.draft, None
        (features,), slots, slot = call.tensors, self.drafter.slots, self.drafter.slot
        proposal, tensor = Proposal([], 3), []
        for sequence, row in zip(call.sequences, call.batch.rows, strict=True):
            for index, token in enumerate(row.tokens):
                slots[slot(row, row.start + index)] = (*features[row.feature_offset + index], token)
            assert [slots[slot(row, position)] for position in range(row.end)] == [
                tuple(sequence.tokens[: position + 2]) for position in range(row.end)
            ]
            prefix = list(slots[slot(row, row.end - 1)])
            for index in range(max(row.picks - 1, 2) if row.picks else 0):
                assert row.end + index < self.scheduler.drafting.context
                slots[slot(row, row.end + index)] = "scratch"
            for _ in range(row.picks):
                prefix.append((next_token(prefix) + (self.mistakes >> len(prefix) % 5 & 1)) % 3)
            tensor += [*prefix[row.end + 1 :], -1, -1, -1][:3]
            proposal.confidences.append([0.5] * row.picks)
            SEEN["fed after a hit"] += bool(row.picks and sequence.cached_tokens)
            SEEN["fed after preemption"] += bool(row.picks and sequence.preemptions)
        self.scheduler.drafted(call, proposal, tensor)


def test_a_head_is_fed_every_position_once_and_in_order():
    run_state_machine_as_test(
        FeedingMachine, settings=settings(max_examples=150, stateful_step_count=30, phases=[Phase.generate])
    )
    assert SEEN["fed after a hit"] and SEEN["fed after preemption"], SEEN


def test_the_scheduler_keeps_its_invariants():
    SEEN.clear()
    # No shrinking: it takes many minutes here.
    run_state_machine_as_test(
        SchedulerMachine, settings=settings(max_examples=250, stateful_step_count=30, phases=[Phase.generate])
    )
    rare = ("late result", "preemption", "overlap", "fallback", "right guess", "two draft tensors", "prefix hit")
    assert all(SEEN[event] for event in rare), SEEN
