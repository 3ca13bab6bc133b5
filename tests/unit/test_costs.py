"""The cost learner, on recorded and on simulated calls.

tests/fixtures/timings has the calls of two servers on two AMD EPYC cores, with a SmolLM2-135M drafter: SmolLM2-1.7B
on shared cores, and SmolLM2-360M with a core for each worker. The machine was busy part of the time. Each file is one
worker: the learner's arguments, then [passes, reads, pairs, seconds, overlap] for each call.
"""

import hashlib
import json
import math
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean
from types import SimpleNamespace

import pytest

from minedraft import machine
from minedraft.runtime import model_runner
from minedraft.runtime.model_runner import time_passes
from minedraft.scheduling.planner.costs import CostLearner, CostProfile, Work, overlapped
from minedraft.scheduling.planner.forecast import Forecast
from minedraft.scheduling.step import Mode

TIMINGS = Path(__file__).parents[1] / "fixtures" / "timings"
# Bounds on the mean relative error: for the next call, and for a size that the learner never sees.
BOUNDS = {
    "own-core-verifier": (0.12, 0.14),
    "own-core-drafter": (0.14, 0.23),
    "shared-cores-verifier": (0.09, 0.16),
    "shared-cores-drafter": (0.18, 0.23),
}
GPU = CostProfile([(1, 0.005), (96, 0.0055), (1024, 0.04)], call_seconds=0.001, read_seconds=4e-8, pair_seconds=2e-9)


def recording(name):
    """A new learner, and the arguments of each call to `observe`."""
    arguments, *calls = map(json.loads, (TIMINGS / f"{name}.jsonl").read_text().splitlines())
    learner = CostLearner([*map(tuple, arguments.pop("pass_seconds"))], **arguments)
    return learner, [(Work(*call[:3]), *call[3:]) for call in calls]


def relative_error(profile, work, seconds, overlap=0):
    return abs(profile.seconds(work) / (1 - overlap + overlap / profile.slowdown) / seconds - 1)


def decode(rows, tokens_per_row, context):
    return Work([rows * tokens_per_row], rows * context, rows * tokens_per_row * context)


@pytest.mark.parametrize("name", BOUNDS)
def test_the_next_recorded_call_is_predicted(name):
    learner, calls = recording(name)
    errors = []
    for call in calls:
        errors.append(relative_error(learner.profile, *call))
        learner.observe(*call)
    assert mean(errors) < BOUNDS[name][0]


@pytest.mark.parametrize("name", BOUNDS)
def test_recorded_sizes_that_are_hidden_from_the_learner_are_predicted(name):
    errors = []
    for low, high in ((2, 4), (4, 8), (8, 64), (64, math.inf)):
        learner, calls = recording(name)
        for call in calls:
            if low <= call[0].passes[0] < high:
                errors.append(relative_error(learner.profile, *call))
            else:
                learner.observe(*call)
    assert mean(errors) < BOUNDS[name][1]


@pytest.mark.parametrize("name", BOUNDS)
def test_a_call_stalled_a_hundredfold_has_a_small_and_short_effect(name):
    (steady, calls), (stalled, _) = recording(name), recording(name)
    for index, (work, seconds, overlap) in enumerate(calls[:100]):
        steady.observe(work, seconds, overlap)
        stalled.observe(work, seconds * (100 if index == 60 else 1), overlap)
        if index >= 60:
            tolerance = 0.3 if index < 80 else 0.03
            assert stalled.profile.seconds(work) == pytest.approx(steady.profile.seconds(work), rel=tolerance)


def test_sizes_never_seen_do_not_drift_in_a_long_run():
    learner, calls = recording("shared-cores-drafter")
    estimates = []
    for _ in range(200):
        for call in calls:
            learner.observe(*call)
        estimates.append(learner.profile.one_pass(1024))
    assert estimates[-1] == pytest.approx(estimates[10], rel=0.15)


@pytest.mark.parametrize(("rows", "drafts", "change"), [(16, 0, 1.4), (16, 5, 0.7), (32, 0, 1.4), (64, 0, 1.4)])
def test_a_change_in_the_machines_speed_does_not_make_drafting_seem_to_pay(rows, drafts, change):
    """The machine is compute-bound, and runs passes of only one size while its speed changes."""
    machine, drafter = CostProfile([(1, 0.09), (6, 0.1), (16, 0.22)]), CostProfile([(1, 0.01), (128, 0.1)])

    def gain(verifier):
        forecast = Forecast(verifier, drafter, acceptance=0.7, requests=rows, context=0, prefill_overhead=0.001)
        return forecast.trimmed_throughput(1, share=0.3, acceptance=0.9) / forecast.throughput(Mode.PLAIN, 0)

    learner, work = CostLearner(machine.pass_seconds, 2.0), Work([rows + drafts], 0, 0)
    for _ in range(60):
        learner.observe(work, change * machine.seconds(work), overlap=0)
    assert gain(machine) < 1 and gain(learner.profile) < 1


def test_the_cost_of_long_contexts_is_learnt_and_carries_over_to_other_batch_shapes():
    learner, noise, errors = CostLearner(GPU.pass_seconds, 1.05), random.Random(0), []
    for rows, context in ((4, 200), (64, 4000), (16, 8000), (64, 200), (1, 4000), (16, 1000)):
        for step in range(150):
            work = decode(rows, 2, context + step)
            learner.observe(work, GPU.seconds(work) * noise.lognormvariate(0, 0.05), overlap=0)
        others = decode(rows, 1, context), decode(rows, 4, context), decode(-(-rows // 2), 4, context)
        errors += (relative_error(learner.profile, work, GPU.seconds(work)) for work in others)
    assert mean(errors) < 0.035


def test_a_profile_is_rebuilt_only_now_and_then_and_keeps_its_token_counts():
    learner = CostLearner(GPU.pass_seconds, 1.05, block=8)
    profiles = [learner.profile]
    for tokens in range(1, 1001):
        learner.observe(Work([tokens], 0, 0), 0.002, overlap=0)
        if learner.profile is not profiles[-1]:
            profiles.append(learner.profile)
    assert 10 < len(profiles) < 100
    assert len({tuple(tokens for tokens, _ in profile.pass_seconds) for profile in profiles}) == 1
    assert profiles[-1].block == 8


@pytest.mark.parametrize("tokens", [0, 1, 8192, 100_000])
@pytest.mark.parametrize("seconds", [1e-6, 1e3])
def test_extreme_calls_leave_the_predictions_positive_and_finite(tokens, seconds):
    learner, work = CostLearner((), 2.0), Work([tokens], tokens, tokens**2 / 2)
    for _ in range(500):
        learner.observe(work, seconds, overlap=1)
    assert 0 < learner.profile.seconds(work) < math.inf


def test_overlapping_calls_are_slowed_only_until_the_shorter_one_returns():
    profile = CostProfile([(1, 1.0)], slowdown=2.0)
    assert overlapped(profile, 3.0, profile, 1.0) == (4.0, 2.0)


def warm_up(curve):
    sizes = []
    return time_passes(sizes.append, 4096, lambda _: CostProfile(curve).one_pass(sizes[-1]))


@pytest.mark.parametrize(
    ("curve", "largest"),
    [
        ([(1, 0.12), (6, 0.15), (128, 2.9)], 12),  # two cores with AVX2
        ([(1, 0.085), (12, 0.1), (18, 0.12), (128, 0.7)], 32),  # two cores with AVX-512
        ([(1, 0.06), (96, 0.063), (1024, 0.67)], 256),  # a large model on a GPU
    ],
)
def test_warm_up_times_passes_until_they_predict_a_large_one(curve, largest):
    timings = warm_up(curve)
    assert timings[-1][0] == largest
    assert CostLearner(timings, 1.0).profile.one_pass(512) == pytest.approx(CostProfile(curve).one_pass(512), rel=0.05)


def test_warm_up_ends_early_if_passes_are_very_slow():
    assert warm_up([(1, 2.0), (1024, 3.0)])[-1][0] == 12


@pytest.mark.parametrize("free_cores", [2, 1, 0.5])
def test_warm_up_leaves_out_the_time_spent_waiting_for_cores(monkeypatch, free_cores):
    """Two threads run each pass. Reading the weights always takes 5 ms, and a token takes 2 ms of one core."""
    clocks = {"elapsed": 0.0, "ran": 0.0, "waited": 0.0}

    def run(tokens):
        seconds = max(0.005, tokens * 0.002 / free_cores)
        clocks["elapsed"] += seconds
        clocks["ran"] += seconds * free_cores
        clocks["waited"] += seconds * (2 - free_cores)

    fake_time = SimpleNamespace(perf_counter=lambda: clocks["elapsed"], process_time=lambda: clocks["ran"])
    monkeypatch.setattr(model_runner, "time", fake_time)
    monkeypatch.setattr(machine, "run_queue_seconds", lambda: clocks["waited"])
    expected = {tokens: max(0.005, tokens * 0.001) for tokens in (1, 4, 6, 12, 16, 32, 64)}
    assert dict(time_passes(run, 4096)) == pytest.approx(expected)


@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="this kernel keeps no scheduler statistics")
def test_more_busy_threads_than_cores_wait_in_the_run_queue():
    data, before = bytes(20_000_000), machine.run_queue_seconds()
    threads = 2 * len(machine.allowed_cores())
    with ThreadPoolExecutor(threads) as pool:  # hashing releases the GIL
        list(pool.map(hashlib.sha256, [data] * 2 * threads))
        assert machine.run_queue_seconds() > before
