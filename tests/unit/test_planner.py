"""Tests `auto`, `ahead` and trimming on simulated costs. No real clock is involved, so they are deterministic."""

import random

import msgspec
import pytest

from minedraft.bench.simulation import SimulatedWorker, Simulation, Traffic
from minedraft.protocol import EarlyStop, HiddenStateSpec, Row
from minedraft.scheduling.planner.acceptance import SiblingModel
from minedraft.scheduling.planner.costs import CostLearner, CostProfile, Work
from minedraft.scheduling.planner.planner import Planner
from minedraft.scheduling.scheduler import Scheduler
from minedraft.scheduling.sequence import Drafts, Sequence, Sibling
from minedraft.scheduling.step import Mode, Plan
from minedraft.scheduling.trimming import trim
from minedraft.settings import EngineSettings

# Like GPUs: flat while reading the weights dominates, then linear in the tokens.
VERIFIER = CostProfile([(1, 0.020), (96, 0.021), (1024, 0.200)], read_seconds=2e-8)
DRAFTER = CostProfile([(1, 0.003), (256, 0.0032), (1024, 0.012)], read_seconds=3e-9)
MOST_K = 5


def simulation(mode, k=MOST_K, shared=False, **settings):
    costs = [
        CostProfile(each.pass_seconds, read_seconds=each.read_seconds, slowdown=1.0 + shared)
        for each in (VERIFIER, DRAFTER)
    ]
    workers = SimulatedWorker(costs[0], "cuda:0"), SimulatedWorker(costs[1], f"cuda:{int(not shared)}")
    return Simulation(EngineSettings(mode=mode, num_speculative_tokens=k, max_num_seqs=256, **settings), *workers)


def traffic(concurrency, acceptance=0.75, **changes):
    return Traffic(concurrency, max(12, concurrency * 3 // 2), 32, 64, acceptance, **changes)


def best_fixed(load, shared=False):
    plans = [("plain", 0), *((mode, k) for mode in ("sequential", "parallel", "ahead") for k in range(1, MOST_K + 1))]
    return max(simulation(mode, k, shared).run(load).throughput for mode, k in plans)


@pytest.mark.parametrize("concurrency", [1, 2, 4, 8, 16, 32, 64, 128, 256])
def test_auto_keeps_up_with_the_best_fixed_plan(concurrency):
    load = traffic(concurrency)
    assert simulation("auto").run(load).throughput >= 0.95 * best_fixed(load)


@pytest.mark.parametrize("concurrency", [1, 8, 64])
def test_auto_keeps_up_on_one_device_and_with_a_confidence_that_says_nothing(concurrency):
    load = traffic(concurrency, honest_confidence=False)
    assert simulation("auto", shared=True).run(load).throughput >= 0.95 * best_fixed(load, shared=True)


@pytest.mark.parametrize("concurrency", [4, 8, 16])
def test_auto_learns_costs_that_rise_in_steps_of_a_tile(concurrency):
    # Like AMX: each 16 rows cost the same, however few of them are used.
    steps = [(rows, 0.05 + 0.06 * tiles) for tiles in range(1, 17) for rows in (16 * tiles - 15, 16 * tiles)]
    curves = steps, [(1, 0.003), (8, 0.0035), (128, 0.03)]
    workers = [SimulatedWorker(CostProfile(curve, slowdown=2.0), "cpu:0-1") for curve in curves]
    load = Traffic(concurrency, 3 * concurrency, 32, 64, 0.7)

    def served(mode, k):
        return Simulation(EngineSettings(mode=mode, num_speculative_tokens=k, max_num_batched_tokens=128), *workers)

    auto = served("auto", MOST_K)
    auto.run(load, seed=1)
    assert auto.run(load).throughput >= 0.98 * max(served("sequential", k).run(load).throughput for k in (1, 2, 3))


@pytest.mark.parametrize("concurrency", [2, 4])
def test_auto_keeps_up_where_a_pass_turns_compute_bound_after_a_few_tokens(concurrency):
    # A 1.7B target and a 135M drafter on two cores with AVX2.
    curves = [(1, 0.123), (4, 0.135), (6, 0.149), (8, 0.18), (128, 2.29)], [(1, 0.0115), (4, 0.013), (128, 0.21)]
    workers = [SimulatedWorker(CostProfile(curve, slowdown=2.0), "cpu:0-1") for curve in curves]

    def seconds(mode, k):
        served = Simulation(EngineSettings(mode=mode, num_speculative_tokens=k), *workers)
        return sum(served.run(Traffic(concurrency, concurrency, 64, 64, 0.75), seed).seconds for seed in range(12))

    assert min(seconds("sequential", k) for k in (1, 2, 3)) >= 0.995 * seconds("auto", MOST_K)


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("concurrency", [1, 4, 16, 64, 256])
def test_a_useless_drafter_costs_little(concurrency, shared):
    load = traffic(concurrency, acceptance=0, honest_confidence=False)
    assert simulation("auto", shared=shared).run(load).throughput >= 0.95 * simulation("plain").run(load).throughput


@pytest.mark.parametrize("shared", [False, True])
def test_a_useless_head_gets_hidden_states_only_where_that_costs_the_verifier_nothing(shared):
    head = msgspec.structs.replace(
        SimulatedWorker(DRAFTER, f"cuda:{int(not shared)}").info(), hidden_state_spec=HiddenStateSpec(final="all")
    )
    infos = SimulatedWorker(VERIFIER, "cuda:0").info(), head
    scheduler = Scheduler(EngineSettings(), *infos)
    planner = Planner(EngineSettings(), scheduler, *infos)
    planner.acceptance.observe([([0.5], 1, 0)] * 400)
    scheduler.add(Sequence([1], 100))
    scheduler.admit()
    assert planner.plan() == Plan(Mode.PLAIN, drafter_off=shared)


def test_passes_are_queued_early_once_a_head_can_draft_for_no_running_request():
    infos = SimulatedWorker(VERIFIER, "cuda:0").info(), SimulatedWorker(DRAFTER, "cuda:0").info()
    head = msgspec.structs.replace(infos[1], hidden_state_spec=HiddenStateSpec(final="all"))
    scheduler, plan, modes = Scheduler(EngineSettings(), infos[0], head), Plan(Mode.SEQUENTIAL, 3), []
    for sequence in (sequences := [Sequence([1], 100), Sequence([2], 100)]):
        scheduler.add(sequence)
    scheduler.admit()
    for sequence in sequences:
        scheduler.drafter.forget(sequence)
        modes.append(scheduler.mode_of(plan))
    assert modes == [Mode.SEQUENTIAL, Mode.PLAIN]


@pytest.mark.parametrize("takes_turns", [False, True])
def test_auto_does_not_overlap_workers_that_take_turns_on_one_gpu(takes_turns):
    verifier, drafter = (SimulatedWorker(costs, "cuda:0").info() for costs in (VERIFIER, DRAFTER))
    infos = msgspec.structs.replace(verifier, takes_turns=takes_turns), drafter
    scheduler = Scheduler(EngineSettings(), *infos)
    planner = Planner(EngineSettings(), scheduler, *infos)
    for learner, costs in ((planner.verifier, VERIFIER), (planner.drafter, DRAFTER)):
        learner.profile = costs  # with no slowdown, so that an overlap looks free
    for token in range(32):
        scheduler.add(Sequence([token], 100))
    scheduler.admit()
    assert (planner.plan().mode is Mode.SEQUENTIAL) == takes_turns


@pytest.mark.parametrize(("left", "drafted"), [(4, False), (400, True)])
def test_on_shared_cores_the_drafter_catches_up_only_where_that_pays(left, drafted):
    slow = CostProfile([(1, 0.003), (128, 0.06)])
    infos = SimulatedWorker(VERIFIER, "cuda:0").info(), SimulatedWorker(slow, "cuda:0").info()
    scheduler = Scheduler(EngineSettings(), *infos)
    planner = Planner(EngineSettings(), scheduler, *infos)
    fresh, behind = Sequence([1], 400), Sequence([2], 200 + left)
    scheduler.add(fresh)
    scheduler.add(behind)
    scheduler.admit()
    for sequence, length in ((fresh, 2), (behind, 200)):
        sequence.tokens += [3] * (length - 1)
        sequence.target.num_computed = sequence.target.num_scheduled = length - 1
    call = scheduler.schedule_draft(planner.plan())
    assert fresh in call.sequences and (behind in call.sequences) == drafted


def test_speculation_returns_when_the_drafter_becomes_useful():
    auto = simulation("auto", shared=True)
    steps = auto.run(Traffic(4, 40, 32, 64, 0, honest_confidence=False)).steps
    assert steps["plain"] > 0.8 * steps.total()
    steps = auto.run(Traffic(4, 200, 32, 64, 0.8)).steps
    assert steps["plain"] < 0.3 * steps.total()


@pytest.mark.parametrize("factor", [5, 20])
def test_speculation_returns_after_a_period_in_which_the_drafter_was_slow(factor):
    costs = msgspec.structs.replace(DRAFTER)
    workers = SimulatedWorker(VERIFIER, "cuda:0"), SimulatedWorker(costs, "cuda:1")
    auto, load = Simulation(EngineSettings(), *workers), Traffic(1, 40, 32, 64, 0.6)
    before = auto.run(load).throughput
    costs.pass_seconds = [(tokens, factor * seconds) for tokens, seconds in DRAFTER.pass_seconds]
    auto.run(load)
    assert auto.run(load).throughput >= 0.97 * simulation("plain").run(load).throughput
    costs.pass_seconds = DRAFTER.pass_seconds
    auto.run(load)
    assert auto.run(load).throughput >= 0.97 * before


@pytest.mark.parametrize("concurrency", [80, 96, 112])
def test_no_cliff_and_no_flapping_where_drafting_stops_paying(concurrency):
    load = Traffic(concurrency, 4 * concurrency, 32, 64, 0.75)
    outcome = simulation("auto", shared=True).run(load)
    assert outcome.throughput >= min(
        simulation(*plan, shared=True).run(load).throughput for plan in (("plain", 0), ("sequential", 1))
    )
    assert outcome.mode_changes <= 0.03 * outcome.steps.total()


@pytest.mark.parametrize("concurrency", [1, 3])
def test_a_wrong_guess_costs_no_more_than_sequential_and_a_right_one_gains(concurrency):
    def gain(acceptance):
        ahead, sequential = (
            simulation(mode, 3).run(traffic(concurrency, acceptance)).throughput for mode in ("ahead", "sequential")
        )
        return ahead / sequential

    assert gain(0) >= 1
    assert gain(0.99) > 1.25


def test_one_budget_goes_to_the_likeliest_drafts():
    rows = [Drafts(None, 0, each, 1) for each in ([0.9, 0.9, 0.9], [0.2, 0.99, 0.99], [], [0.8, 0.1])]
    assert trim(rows, Plan(Mode.PARALLEL, 3), 4, max_tokens=99, max_depth=3) == ([3, 3, 0, 2], [[]] * 4, 0)
    assert trim(rows, Plan(Mode.PARALLEL, 3), 4, max_tokens=4, max_depth=3) == ([3, 0, 0, 1], [[]] * 4, 0)
    two_each = Plan(Mode.PARALLEL, 3, budget=lambda _tokens, rows, _survivals: 2 * rows)
    assert trim(rows, two_each, 4, 99, 3) == ([3, 2, 0, 1], [[]] * 4, pytest.approx(0.2 * 0.99 * 0.99))


def test_siblings_share_the_budget_and_never_come_without_their_draft():
    first, second, late, hopeless = Sibling(0, 3, 0.8), Sibling(0, 4, 0.1), Sibling(2, 7, 1.0), Sibling(1, 5, 0.01)
    rows = [Drafts(None, 0, [0.6, 0.9, 0.1], 1, siblings=[first, second, hopeless, late])]

    def kept(count, max_depth=3, num_siblings=2):
        plan = Plan(Mode.SEQUENTIAL, 3, EarlyStop(), lambda *_: count, num_siblings=num_siblings)
        counts, siblings, _ = trim(rows, plan, 1, 99, max_depth)
        return counts[0], siblings[0]

    assert [kept(count) for count in (2, 3, 4, 5)] == [(2, []), (2, [first]), (3, [first]), (3, [first, late])]
    assert kept(6) == (3, [first, second, late]) and kept(4, max_depth=2) == (2, [first, second])
    assert kept(3, num_siblings=0) == (3, [])


def test_the_chance_of_a_sibling_is_learnt():
    for rate in (0.1, 0.6):
        model, rng = SiblingModel(), random.Random(0)
        for _ in range(1000):
            model.observe(0.4, rng.random() < rate)
        assert model.scale * 0.4 == pytest.approx(rate, abs=0.06)


@pytest.mark.parametrize(("requests", "verifies", "expected"), [(1, True, 3), (1, False, 0), (40, True, 0)])
def test_auto_asks_for_siblings_only_while_the_verifier_has_room_for_them(requests, verifies, expected):
    verifier = msgspec.structs.replace(SimulatedWorker(VERIFIER, "cuda:0").info(), verifies_siblings=verifies)
    infos = verifier, SimulatedWorker(DRAFTER, "cuda:0").info()
    scheduler = Scheduler(EngineSettings(), *infos)
    planner = Planner(EngineSettings(), scheduler, *infos)
    for _ in range(requests):
        scheduler.add(Sequence([1], 100))
    scheduler.admit()
    assert (planner.plan().mode, planner.plan().num_siblings) == (Mode.SEQUENTIAL, expected)


@pytest.mark.parametrize(
    ("requests", "stops_early", "unlimited"), [(1, True, True), (1, False, False), (4, True, False)]
)
def test_only_a_single_request_that_can_stop_early_may_draft_up_to_the_maximum(requests, stops_early, unlimited):
    settings = EngineSettings(num_speculative_tokens=16)
    drafter = msgspec.structs.replace(SimulatedWorker(DRAFTER, "cuda:0").info(), stops_early=stops_early)
    infos = msgspec.structs.replace(SimulatedWorker(VERIFIER, "cuda:0").info(), takes_turns=True), drafter
    scheduler = Scheduler(settings, *infos)
    for _ in range(requests):
        scheduler.add(Sequence([1], 100))
    scheduler.admit()
    plan = Planner(settings, scheduler, *infos).plan()
    assert plan.mode is Mode.SEQUENTIAL and (plan.k == 16) == unlimited


def test_extra_drafts_raise_the_tokens_that_one_budget_yields():
    load = Traffic(32, 96, 32, 64, 0.7)
    rounds = [simulation("sequential", 2, extra_draft_tokens=extra).run(load).steps.total() for extra in (0, 2)]
    assert rounds[1] < 0.95 * rounds[0]


def test_costs_are_learnt_from_a_wrong_start():
    truth = CostProfile([(1, 0.1), (8, 0.11), (64, 0.9)], call_seconds=0.001, read_seconds=1e-5, slowdown=1.4)
    learner = CostLearner([(1, 0.2), (64, 0.5)], slowdown=1.05)
    calls = [Work((tokens,), context, 0) for tokens in (1, 4, 8, 16, 48) for context in (100, 3000)]
    for _ in range(20):
        for work in calls:
            learner.observe(work, truth.seconds(work), overlap=0)
            learner.observe(work, truth.seconds(work) * truth.slowdown, overlap=1)
    assert [learner.profile.seconds(work) for work in calls] == pytest.approx(
        [truth.seconds(work) for work in calls], rel=0.1
    )
    assert learner.profile.slowdown == pytest.approx(truth.slowdown, rel=0.1)


def test_noisy_calls_with_one_request_do_not_make_a_full_batch_seem_dear():
    """An EAGLE-3 head on a GPU, whose calls are mostly overhead. `auto` would turn it off for the whole batch."""
    sizes = {"weight_bytes": 10**9, "kv_bytes_per_token": 4096}
    info = msgspec.structs.replace(SimulatedWorker(CostProfile([(1, 0.0006)]), "cuda:0").info(), **sizes)
    learner, noise, predicted = CostLearner.for_worker(info, slowdown=2), random.Random(0), []
    one, full = (Work.of([Row(0, 1997, 2000)] * rows, [3] * rows) for rows in (1, 64))
    for _ in range(1000):
        learner.observe(one, 0.0025 * noise.lognormvariate(0, 0.25), overlap=0)
        predicted.append(learner.profile.seconds(full))
    assert max(predicted) < 0.004


@pytest.mark.parametrize(
    ("mode", "device", "method", "truncates"),
    [
        ("auto", "cpu:0-1", "draft_model", True),
        ("auto", "cpu:2-3", "draft_model", False),
        ("auto", "cpu:0-1", "ngram", False),
        ("sequential", "cpu:0-1", "draft_model", False),
    ],
)
def test_auto_truncates_a_long_prompt_for_a_draft_model_on_shared_cores(mode, device, method, truncates):
    # A 1.7B target and a 135M drafter on two cores. Prefilling this whole prompt costs more than drafts save.
    verifier = SimulatedWorker(CostProfile([(1, 0.07), (4, 0.08), (128, 1.6)]), "cpu:0-1").info()
    drafter = SimulatedWorker(CostProfile([(1, 0.005), (128, 0.15)]), device).info()
    settings, infos = EngineSettings(mode=mode), (verifier, msgspec.structs.replace(drafter, method=method))
    scheduler = Scheduler(settings, *infos)
    planner = Planner(settings, scheduler, *infos)
    scheduler.add(sequence := Sequence(list(range(4000)), 4064))
    scheduler.admit()
    sequence.tokens.append(0)
    sequence.target.num_computed = sequence.target.num_scheduled = 4000
    call = scheduler.schedule_draft(planner.plan())
    assert sequence.num_omitted == (3456 if truncates else 0)
    assert not truncates or call.command.update.new_requests[0].tokens == [*range(256), *range(3712, 4000), 0]
