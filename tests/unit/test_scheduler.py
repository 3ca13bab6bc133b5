"""A stateful property test of the engine over symbolic workers.

It interleaves arrivals, steps that submit and collect passes, cancellations, stops, preemption, changes of plan, and
workers that fail or are lost.
"""

import math
import re
from collections import Counter
from dataclasses import replace
from types import MappingProxyType, SimpleNamespace

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

from minedraft.engine import drafter_client
from minedraft.engine.core import Engine
from minedraft.engine.inputs.parameters import SamplingParameters
from minedraft.engine.outputs.request import Request, ServedModel
from minedraft.errors import CancelledError, WorkerError, WorkerLostError
from minedraft.protocol import MAX_DRAFT_TENSORS, HiddenStateSpec, KVCacheGroup, WorkerInfo
from minedraft.scheduling import draft_truncation
from minedraft.scheduling.cache.block_pool import NO_BLOCK
from minedraft.scheduling.prediction import Prediction
from minedraft.scheduling.step import Mode, Plan
from minedraft.settings import EngineSettings
from support.symbolic import VOCAB_SIZE, SymbolicDrafter, SymbolicVerifier, next_token

CONTEXT = 24
MAX_RUNNING = 6
WINDOW = 5
SEEN = Counter()

plans = st.builds(
    Plan,
    mode=st.sampled_from([*Mode, Mode.PARALLEL]),
    k=st.integers(1, 4),
    budget=st.sampled_from([None, None, lambda _tokens, rows, _survivals: rows]),
    prefill_ratio=st.sampled_from([0.0, 4.0]),
    prefill_per_token=st.sampled_from([math.inf, 0.5]),
)
windows = st.sampled_from([(), (), (0, WINDOW), (WINDOW,)])


def worker_info(num_tokens, context, block_size, windows, **traits):
    num_blocks = num_tokens // block_size
    # A second group is smaller, but holds at least one window and the next token.
    sizes = num_blocks, min(num_blocks, max(num_blocks // 2, WINDOW // block_size + 3))
    return WorkerInfo(
        **traits,
        name="",
        folder="",
        device="cpu",
        vocab_size=VOCAB_SIZE,
        max_model_len=context,
        block_size=block_size,
        num_blocks=num_blocks,
        cache_groups=tuple(map(KVCacheGroup, sizes, windows)),
    )


def expected_tokens(request):
    tokens = list(request.prompt)
    for _ in range(request.parameters.max_tokens):
        tokens.append(next_token(tokens))
        if tokens[-1] in request.end_ids:
            break
    return tokens


class EngineMachine(RuleBasedStateMachine):
    traits = MappingProxyType({})

    @initialize(
        block_size=st.sampled_from([1, 2, 4]),
        target_tokens=st.sampled_from([CONTEXT, 40, 200]),
        draft_tokens=st.sampled_from([8, 40, 200]),
        draft_context=st.sampled_from([10, CONTEXT]),
        pass_tokens=st.sampled_from([MAX_RUNNING, 16, 64]),
        caching=st.booleans(),
        target_windows=windows,
        draft_windows=windows,
        plan=plans,
    )
    def start(self, **drawn):
        drawn, traits = SimpleNamespace(**drawn), self.traits
        sizes = drawn.draft_tokens, drawn.draft_context, drawn.block_size, () if traits else drawn.draft_windows
        self.drafter = SymbolicDrafter(worker_info(*sizes, **traits))
        sizes = drawn.target_tokens, CONTEXT, drawn.block_size, drawn.target_windows
        self.verifier = SymbolicVerifier(worker_info(*sizes, **traits))
        limits = EngineSettings(
            max_num_seqs=MAX_RUNNING, max_num_batched_tokens=drawn.pass_tokens, enable_prefix_caching=drawn.caching
        )
        self.engine = Engine(limits, self.verifier, self.drafter)
        self.engine.on_loss = lambda *_: None
        self.engine.planner.plan = lambda: self.plan
        self.engine.timer.min_lead = math.inf
        self.scheduler = self.engine.scheduler
        self.model = ServedModel(None, VOCAB_SIZE, CONTEXT, frozenset(), drawn.caching)
        self.change_plan(drawn.plan)
        self.requests, self.endings, self.faults = [], Counter(), 0
        self.progress, self.steps_as_oldest = {}, Counter()

    @rule(
        requests=st.lists(
            st.tuples(st.integers(1, 12), st.integers(0, 2), st.integers(1, 12), st.booleans(), st.integers(-12, 6)),
            min_size=1,
            max_size=5,
        )
    )
    def arrive(self, requests):
        """With a positive `edit`, a request predicts its output, but with a token too many at that place."""
        for length, token, max_tokens, stops, edit in requests:
            parameters = SamplingParameters(max_tokens=max_tokens, stop_token_ids=(4,) * stops)
            arguments = self.model, [token] * length, parameters, False, self.on_output
            output = expected_tokens(Request(*arguments))[length:]
            prediction = Prediction([*output[:edit], 0, *output[edit:]]) if edit > 0 else None
            self.requests.append(Request(*arguments, prediction=prediction))
            self.engine.add(self.requests[-1])

    def on_output(self, request, _error):
        self.endings[request] += 1
        in_flight = any(request.choices[0].sequence in call.sequences for call in self.scheduler.in_flight)
        SEEN["cancelled in flight" if request.error else "stopped in flight"] += in_flight

    @rule(plan=plans)
    def change_plan(self, plan):
        if self.traits and plan.mode is Mode.AHEAD:  # which a head never gets
            plan = Plan(Mode.PLAIN, drafter_off=True) if plan.k == 1 else replace(plan, mode=Mode.PARALLEL)
        self.plan = plan

    @rule(mistakes=st.sampled_from([0, 0, -1, 0b01001, 0b10]))
    def change_acceptance(self, mistakes):
        self.drafter.mistakes = mistakes

    @rule(min_lead=st.sampled_from([math.inf, -60.0]), slow=st.booleans())
    def change_timing(self, min_lead, slow):
        """With a negative lead, the engine first waits for each pass, and schedules the next only if that times out."""
        self.engine.timer.min_lead, self.verifier.slow = min_lead, slow

    @precondition(lambda self: any(not request.done for request in self.requests))
    @rule(index=st.integers(0, 10))
    def cancel(self, index):
        alive = [request for request in self.requests if not request.done]
        self.engine.abort(alive[index % len(alive)], CancelledError("cancelled"))

    @precondition(lambda self: self.scheduler.running and self.faults < 4)
    @rule(name=st.sampled_from(["verifier", "drafter"]), error=st.sampled_from([WorkerError, WorkerLostError, None]))
    def break_worker(self, name, error):
        """Without an error, the loss is noticed between two steps."""
        self.faults += 1
        if error:
            getattr(self, name).error = error("planted")
        else:
            SEEN["lost with a pass in flight"] += bool(self.scheduler.in_flight)
            self.engine.lose(name, WorkerLostError("planted"))

    @rule(count=st.integers(1, 12))
    def step(self, count):
        for _ in range(count):
            for name, health in list(self.engine.workers.items()):
                if health.loss:
                    getattr(self, name).reload()
                    self.engine.restore(name, health.info)
                    self.steps_as_oldest.clear()
            if self.engine.has_work:
                before, preemptions = list(self.scheduler.in_flight), self.scheduler.stats.preemptions
                self.engine.step()
                SEEN["preemption"] += self.scheduler.stats.preemptions > preemptions
                self.count_events(before)
                self.check_calls_and_blocks()
                self.check_fairness()

    def count_events(self, before):
        for call in self.scheduler.in_flight:
            if before and call is not before[0]:
                SEEN[f"two in flight, {self.scheduler.mode_of(self.plan).value}"] += 1
                SEEN["right guess"] += bool(call.batch.guesses)
            SEEN["inline drafts after a tensor"] += bool(call.batch.inline_drafts and call.tensors)
            SEEN["two draft tensors"] += len(call.tensors) == 2
            for sequence, drafts in zip(call.sequences, call.drafts, strict=True):
                SEEN["drafts after a prefix hit"] += bool(drafts and sequence.cached_tokens)
                SEEN["drafts from a truncated prompt"] += bool(drafts and sequence.truncated)
                SEEN["drafts after preemption"] += bool(drafts and sequence.preemptions)
        SEEN["block left the window"] += any(
            NO_BLOCK in table for sequence in self.scheduler.running for table in sequence.target.block_tables
        )

    def check_calls_and_blocks(self):
        scheduler = self.scheduler
        scheduler.audit()
        assert len(scheduler.in_flight) <= 1
        for call in scheduler.in_flight:
            assert call.num_tokens == sum(row.end - row.start for row in call.batch.rows) <= scheduler.max_tokens
            assert len(call.tensors) <= MAX_DRAFT_TENSORS
        size = scheduler.cache.block_size
        for sequence in scheduler.running:
            state = sequence.target
            assert not (sequence.prediction and sequence.draft.capacity), "the drafter has a sequence with a prediction"
            assert state.capacity == -(-state.num_scheduled // size) * size, "a block for a draft that is not verified"
            assert state.num_computed < len(sequence.tokens) and state.num_scheduled < sequence.max_length
            for group, table in zip(self.verifier.info.groups, state.block_tables, strict=False):
                held = len(table) - table.count(NO_BLOCK)
                assert not group.window or held * size < WINDOW + 3 * size + state.num_scheduled - state.num_computed
        tensors = {id(each.hidden_states.tensor) for each in scheduler.running if each.hidden_states}
        assert len(tensors) <= 1, "the hidden states of two passes are held"

    def check_fairness(self):
        scheduler, running = self.scheduler, self.scheduler.running
        arrivals = [request.choices[0].sequence for request in self.requests if not request.done]
        assert [*running, *scheduler.waiting] == arrivals
        sizes = Counter(sequence.batch for sequence in running)
        assert scheduler.batches.balance == sizes[1] - sizes[0]
        scheduler.batches.rebalance(running)  # as the next step will
        assert abs(scheduler.batches.balance) <= 1
        for sequence in running:
            length, stalled = self.progress.get(sequence, (0, 0))
            retrying = scheduler.bisector or scheduler.suspects["verifier"]
            waits = sequence.decoding and length == len(sequence.tokens) and not retrying
            self.progress[sequence] = len(sequence.tokens), stalled + 1 if waits else 0
            # At worst it sits out the other batch's pass and a drain, and each pass takes a timed wait as well.
            assert stalled <= (10 if self.faults or self.verifier.slow else 5)
        for sequence in running[:1]:
            self.steps_as_oldest[sequence] += 1
            assert self.steps_as_oldest[sequence] <= 8 * CONTEXT

    def teardown(self):
        if not hasattr(self, "engine"):
            return
        while not self.scheduler.idle:
            self.step(1)
        assert self.scheduler.cache.usage == self.scheduler.drafter.cache.usage == 0
        for request in self.requests:
            tokens, expected = request.choices[0].sequence.tokens, expected_tokens(request)
            assert tokens == (expected[: len(tokens)] if request.error else expected)
            assert self.endings[request] == 1
            assert request.error is None or re.search("cancelled|planted|lost 3 times", str(request.error))
        SEEN["prefix hit"] += self.scheduler.stats.cache_hits


class HeadMachine(EngineMachine):
    traits = MappingProxyType(
        {"hidden_state_spec": HiddenStateSpec(final="all"), "max_drafts": 3, "draft_block_size": 2}
    )


EVENTS = [
    "two in flight, plain",
    "two in flight, parallel",
    "cancelled in flight",
    "stopped in flight",
    "lost with a pass in flight",
    "preemption",
    "prefix hit",
    "block left the window",
    "drafts after a prefix hit",
    "drafts after preemption",
    "inline drafts after a tensor",
]


@pytest.mark.parametrize(
    ("machine", "more_events"),
    [
        (EngineMachine, ["two in flight, ahead", "right guess", "two draft tensors", "drafts from a truncated prompt"]),
        (HeadMachine, []),
    ],
    ids=["draft model", "draft head"],
)
def test_any_interleaving_gives_the_targets_tokens_and_keeps_the_invariants(machine, more_events, monkeypatch):
    monkeypatch.setattr(drafter_client, "_BACKOFF_SECONDS", 0)
    monkeypatch.setattr(draft_truncation, "_MIN_KEPT_TOKENS", 4)
    SEEN.clear()
    # Shrinking would take many minutes here.
    run_state_machine_as_test(
        machine, settings=settings(max_examples=200, stateful_step_count=40, phases=[Phase.generate])
    )
    assert not [event for event in EVENTS + more_events if not SEEN[event]], SEEN
