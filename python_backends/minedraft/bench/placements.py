"""Enumerates the ways to place a target and a drafter on some GPUs, and simulates each at its best mode and k."""

from collections.abc import Iterator
from dataclasses import dataclass

import msgspec

from minedraft.bench.results import CaseResult, Profile, WorkerProfile
from minedraft.bench.simulation import SimulatedWorker, Simulation, Traffic
from minedraft.scheduling.planner.costs import CostProfile
from minedraft.settings import EngineSettings, ModeName, parse_settings

_MAX_KV_TOKENS = 1 << 22


@dataclass(frozen=True)
class Hardware:
    gpus: int
    usable_bytes: float  # of each GPU
    tensor_parallel_efficiency: float  # the speed that each extra rank adds, as a fraction of one GPU


@dataclass(frozen=True)
class Placement:
    """One way to divide the GPUs between replicas, tensor-parallel ranks and drafters."""

    replicas: int
    ranks: int  # the tensor-parallel size of each replica's verifier
    drafter: str  # "none", "shared" (on the first rank's GPU) or "dedicated"

    @property
    def gpus(self) -> int:
        return self.replicas * (self.ranks + (self.drafter == "dedicated"))


@dataclass(frozen=True)
class Estimate:
    """A placement's best mode and k, and its simulated output tokens per second over all replicas."""

    placement: Placement
    kv_tokens: int  # the capacity of each replica's verifier KV cache
    mode: str = ""  # empty if the placement cannot hold one request
    k: int = 0
    throughput: float = 0.0


def placements(gpus: int, with_drafter: bool) -> Iterator[Placement]:
    """Yields the placements with a power-of-two tensor-parallel size and as many replicas as fit."""
    for ranks in (2**power for power in range(gpus.bit_length())):
        for drafter in ("none", "shared", "dedicated") if with_drafter else ("none",):
            if replicas := gpus // (ranks + (drafter == "dedicated")):
                yield Placement(replicas, ranks, drafter)


def estimate(placement: Placement, profile: Profile, hardware: Hardware, traffic: Traffic, max_k: int) -> Estimate:
    """Simulates a placement in each mode and with each k up to `max_k`, and returns the fastest."""
    target, draft = profile.verifier, profile.drafter if placement.drafter != "none" else None
    kv_tokens, draft_kv_tokens = _kv_capacity(placement, target, draft, hardware.usable_bytes)
    if min(kv_tokens, draft_kv_tokens) < traffic.prompt_tokens + traffic.output_tokens + 16:
        return Estimate(placement, kv_tokens)
    shared = placement.drafter == "shared"
    speed = 1 + (placement.ranks - 1) * hardware.tensor_parallel_efficiency
    verifier = SimulatedWorker(_scaled_costs(target, speed, shared), "cuda:0", kv_tokens)
    drafter = (
        SimulatedWorker(_scaled_costs(draft, 1, shared), f"cuda:{int(not shared)}", draft_kv_tokens) if draft else None
    )

    # Replicas beyond the number of requests are idle.
    busy = min(placement.replicas, traffic.concurrency)
    concurrency = round(traffic.concurrency / busy)
    per_replica = Traffic(
        concurrency, max(2 * concurrency, 8), traffic.prompt_tokens, traffic.output_tokens, traffic.acceptance
    )

    def throughput(mode: ModeName, k: int) -> float:
        settings = EngineSettings(mode=mode, num_speculative_tokens=k, max_num_seqs=concurrency)
        return Simulation(settings, verifier, drafter).run(per_replica).throughput * busy

    if drafter is None:
        return Estimate(placement, kv_tokens, "plain", 0, throughput("plain", 0))
    modes: tuple[ModeName, ...] = ("sequential",) if shared else ("sequential", "parallel", "ahead")
    best, mode, k = max((throughput(mode, k), mode, k) for mode in modes for k in range(1, max_k + 1))
    return Estimate(placement, kv_tokens, mode, k, best)


def replay(profile: Profile, result: CaseResult) -> float:
    """The simulated throughput of a closed-loop case that was also measured."""
    case, run = result.case, result.runs[0]
    settings = parse_settings(
        EngineSettings, {"mode": case.mode, "num_speculative_tokens": case.k, "max_num_seqs": max(64, case.concurrency)}
    )
    verifier = SimulatedWorker(profile.verifier.costs, profile.verifier.device)
    drafter = SimulatedWorker(profile.drafter.costs, profile.drafter.device) if profile.drafter else None
    traffic = Traffic(
        case.concurrency,
        run.requests,
        run.prompt_tokens // run.requests,
        run.output_tokens // run.requests,
        profile.acceptance,
    )
    simulation = Simulation(settings, verifier, drafter)
    outcomes = [simulation.run(traffic, seed) for seed in range(max(1, 64 // run.requests))]
    return sum(each.tokens for each in outcomes) / sum(each.seconds for each in outcomes)


def _kv_capacity(
    placement: Placement, target: WorkerProfile, draft: WorkerProfile | None, usable: float
) -> tuple[int, int]:
    """The tokens that the verifier's and the drafter's KV caches can hold.

    The fullest GPU sets the limit: a shared drafter's weights and KV cache are all on one rank's GPU.
    """

    def tokens(weights: float, per_token: float) -> int:
        return 0 if weights >= usable else int(min(_MAX_KV_TOKENS, (usable - weights) / max(per_token, 1)))

    weights, per_token = target.weight_bytes / placement.ranks, target.kv_bytes_per_token / placement.ranks
    if draft and placement.drafter == "shared":
        weights, per_token = weights + draft.weight_bytes, per_token + draft.kv_bytes_per_token
    target_tokens = tokens(weights, per_token)
    if draft and placement.drafter == "dedicated":
        return target_tokens, tokens(draft.weight_bytes, draft.kv_bytes_per_token)
    return target_tokens, target_tokens


def _scaled_costs(worker: WorkerProfile, speed: float, shared: bool) -> CostProfile:
    """A worker's costs at `speed` times one GPU's. Workers that share a GPU run at half speed while both are busy."""
    costs = worker.costs
    return msgspec.structs.replace(
        costs,
        pass_seconds=[(tokens, seconds / speed) for tokens, seconds in costs.pass_seconds],
        read_seconds=costs.read_seconds / speed,
        pair_seconds=costs.pair_seconds / speed,
        slowdown=2.0 if shared else 1.0,
    )
