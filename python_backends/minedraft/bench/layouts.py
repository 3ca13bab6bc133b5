"""Ways to spend some GPUs on a pair of models, each simulated at its best mode and k."""

from collections.abc import Iterator
from dataclasses import dataclass

import msgspec

from minedraft.bench.results import CaseResult, Profile, WorkerProfile
from minedraft.bench.simulation import SimulatedWorker, Simulation, Traffic
from minedraft.scheduling.costs import CostProfile
from minedraft.settings import EngineSettings, ModeName, validated

_MOST_KV_TOKENS = 1 << 22


@dataclass(frozen=True)
class Hardware:
    gpus: int
    usable_bytes: float  # of each
    tensor_parallel_efficiency: float  # what each further rank adds, as a share of one


@dataclass(frozen=True)
class Layout:
    replicas: int
    ranks: int  # of each replica's verifier
    drafter: str  # "none", "shared" (on the first rank's GPU) or "own"

    @property
    def gpus(self) -> int:
        return self.replicas * (self.ranks + (self.drafter == "own"))


@dataclass(frozen=True)
class Estimate:
    layout: Layout
    kv_tokens: int  # of each replica
    mode: str = ""  # empty if the layout cannot hold one request
    k: int = 0
    throughput: float = 0.0


def layouts(gpus: int, with_drafter: bool) -> Iterator[Layout]:
    for ranks in (2**power for power in range(gpus.bit_length())):
        for drafter in ("none", "shared", "own") if with_drafter else ("none",):
            if replicas := gpus // (ranks + (drafter == "own")):
                yield Layout(replicas, ranks, drafter)


def estimate(layout: Layout, profile: Profile, hardware: Hardware, traffic: Traffic, most_k: int) -> Estimate:
    target, draft = profile.verifier, profile.drafter if layout.drafter != "none" else None
    kv_tokens, draft_kv_tokens = _capacity(layout, target, draft, hardware.usable_bytes)
    if min(kv_tokens, draft_kv_tokens) < traffic.prompt_tokens + traffic.output_tokens + 16:
        return Estimate(layout, kv_tokens)
    shared = layout.drafter == "shared"
    speed = 1 + (layout.ranks - 1) * hardware.tensor_parallel_efficiency
    verifier = SimulatedWorker(_scaled(target, speed, shared), "cuda:0", kv_tokens)
    drafter = SimulatedWorker(_scaled(draft, 1, shared), f"cuda:{int(not shared)}", draft_kv_tokens) if draft else None

    # Replicas beyond the number of requests stand idle.
    busy = min(layout.replicas, traffic.concurrency)
    each = round(traffic.concurrency / busy)
    share = Traffic(each, max(2 * each, 8), traffic.prompt_tokens, traffic.output_tokens, traffic.acceptance)

    def throughput(mode: ModeName, k: int) -> float:
        settings = EngineSettings(mode=mode, num_speculative_tokens=k, max_num_seqs=each)
        return Simulation(settings, verifier, drafter).run(share).throughput * busy

    if drafter is None:
        return Estimate(layout, kv_tokens, "plain", 0, throughput("plain", 0))
    modes: tuple[ModeName, ...] = ("sequential",) if shared else ("sequential", "parallel", "ahead")
    best, mode, k = max((throughput(mode, k), mode, k) for mode in modes for k in range(1, most_k + 1))
    return Estimate(layout, kv_tokens, mode, k, best)


def replay(profile: Profile, result: CaseResult) -> float:
    """The simulated throughput of a closed-loop case that was also measured."""
    case, run = result.case, result.runs[0]
    settings = validated(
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


def _capacity(layout: Layout, target: WorkerProfile, draft: WorkerProfile | None, usable: float) -> tuple[int, int]:
    """Tokens in the two pools. The fullest GPU decides: a shared drafter's weights and KV are on one rank."""

    def tokens(weights: float, per_token: float) -> int:
        return 0 if weights >= usable else int(min(_MOST_KV_TOKENS, (usable - weights) / max(per_token, 1)))

    weights, per_token = target.weight_bytes / layout.ranks, target.kv_bytes_per_token / layout.ranks
    if draft and layout.drafter == "shared":
        weights, per_token = weights + draft.weight_bytes, per_token + draft.kv_bytes_per_token
    own = tokens(weights, per_token)
    return own, tokens(draft.weight_bytes, draft.kv_bytes_per_token) if draft and layout.drafter == "own" else own


def _scaled(worker: WorkerProfile, speed: float, shared: bool) -> CostProfile:
    costs = worker.costs
    return msgspec.structs.replace(
        costs,
        pass_seconds=[(tokens, seconds / speed) for tokens, seconds in costs.pass_seconds],
        read_seconds=costs.read_seconds / speed,
        pair_seconds=costs.pair_seconds / speed,
        slowdown=2.0 if shared else 1.0,
    )
