"""Runs a benchmark's cases. Their repeats are interleaved, so that a slow period of the machine affects all alike."""

import asyncio
import platform
import re
import statistics
from bisect import bisect_left
from collections.abc import Callable, Mapping
from itertools import pairwise
from pathlib import Path

import aiohttp
import msgspec

from minedraft import machine
from minedraft.bench.load import Sender, Timing, minedraft_sender, peer_sender, run_load
from minedraft.bench.probe import Probe
from minedraft.bench.results import FORMAT_VERSION, CaseResult, Profile, Results, Run, WorkerProfile
from minedraft.bench.workload import Case, Prompt, Workload, load_prompts
from minedraft.checkpoints.vocabulary import load_tokenizer
from minedraft.engine.control import Report
from minedraft.engine.metrics import definitions as names
from minedraft.engine.metrics.recorder import StepTiming
from minedraft.launch.http import Scrape
from minedraft.launch.server import Server
from minedraft.protocol import WorkerInfo
from minedraft.scheduling.planner.costs import CostProfile
from minedraft_client import AsyncClient

_WARM_UP_TOKENS = 8


class Benchmark:
    def __init__(self, server: Server, workload: Workload, cases: list[Case], peers: Mapping[str, str]) -> None:
        self._server = server
        self._probe = Probe(server)
        self._workload = workload
        self._cases = cases
        self._peers = peers
        self._reports: list[Report] = []
        self.timelines: dict[Case, list[StepTiming]] = {}  # of each case's last run
        target = self._probe.control().verifier
        tokenizer = load_tokenizer(target.name, Path(target.folder))
        self._prompts = load_prompts(workload, tokenizer, max(map(workload.count, cases)), target.max_model_len)

    def run(self, repeats: int, report: Callable[[int, Case, Run], None]) -> Results:
        cases = asyncio.run(self._run(repeats, report))
        reports = self._reports or [self._probe.control()]
        last = reports[-1]
        profile = Profile(
            verifier=_worker_profile(last.verifier, [each.verifier_costs for each in reports]),
            drafter=_worker_profile(last.drafter, [each.drafter_costs for each in reports]) if last.drafter else None,
            acceptance=statistics.median(each.acceptance for each in reports),
        )
        return Results(
            format_version=FORMAT_VERSION,
            machine=describe_machine(),
            workload=self._workload,
            profile=profile,
            cases=cases,
        )

    async def _run(self, repeats: int, report: Callable[[int, Case, Run], None]) -> list[CaseResult]:
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True), timeout=aiohttp.ClientTimeout()
        )
        async with session, AsyncClient(self._server.addresses.url("grpc")) as client:

            async def senders(workload: Workload) -> dict[str, Sender]:
                peers = {name: await peer_sender(session, url, workload) for name, url in self._peers.items()}
                return {"": minedraft_sender(client, workload), **peers}

            warm_up = msgspec.structs.replace(self._workload, output_tokens=_WARM_UP_TOKENS)
            for name, send in (await senders(warm_up)).items():
                await run_load(send, Case("warm-up", concurrency=2, peer=bool(name)), (self._prompts * 2)[-2:], 0)
            self._probe.scrape(finished=2)
            by_name = await senders(self._workload)
            results = [CaseResult(case, []) for case in self._cases]
            for repeat in range(repeats):
                for result in results[:: -1 if repeat % 2 else 1]:
                    case = result.case
                    result.runs.append(await self._measure(by_name[case.mode if case.peer else ""], case))
                    report(repeat, case, result.runs[-1])
            return results

    async def _measure(self, send: Sender, case: Case) -> Run:
        prompts = self._prompts[: self._workload.count(case)]
        if case.peer:
            return _client_figures(await run_load(send, case, prompts, self._workload.seed), prompts)
        self._probe.control(mode=case.mode, num_speculative_tokens=case.k)
        self._probe.reset_peak_memory()
        before = self._probe.scrape()
        run = _client_figures(await run_load(send, case, prompts, self._workload.seed), prompts)
        _add_server_figures(run, before, self._probe.scrape(before.get(names.FINISHED) + len(prompts)))
        run.peak_memory = self._probe.peak_memory()
        self._reports.append(self._probe.control())
        timeline = self.timelines[case] = self._reports[-1].timeline
        run.step_over_slower_worker = _step_over_slower_worker(timeline)
        return run


def _step_over_slower_worker(timeline: list[StepTiming]) -> float | None:
    """Returns the median time from one pass to the next, over the slower of that pass and the draft call beside it."""
    passes = [step for step in timeline if step.verifier_tokens]
    drafts = [step for step in timeline if step.drafter_tokens]
    starts = [step.draft_started for step in drafts]
    ratios = []
    for step, after in pairwise(passes):
        # A draft call for the other batch may begin just before the pass does.
        index = bisect_left(starts, step.verifier_started + step.verifier_seconds) - 1
        if (
            index >= 0
            and drafts[index].draft_ended > step.verifier_started
            and not (step.prefill or drafts[index].prefill)
        ):
            slower = max(step.verifier_seconds, drafts[index].drafter_seconds)
            ratios.append((after.verifier_started - step.verifier_started) / slower)
    return statistics.median(ratios) if ratios else None


def _client_figures(timings: list[Timing], prompts: list[Prompt]) -> Run:
    return Run(
        seconds=max(each.last_token for each in timings) - min(each.sent for each in timings),
        requests=len(timings),
        prompt_tokens=sum(prompt.tokens for prompt in prompts),
        output_tokens=sum(each.tokens for each in timings),
        latencies=[each.last_token - each.sent for each in timings],
        first_token_times=[each.first_token - each.sent for each in timings],
        token_times=[(each.last_token - each.first_token) / max(1, each.tokens - 1) for each in timings],
    )


def _add_server_figures(run: Run, before: Scrape, after: Scrape) -> None:
    def gained(family: names.Family, label: str | None = None) -> float:
        return after.get(family, label) - before.get(family, label)

    run.verifier_busy, run.drafter_busy = (
        gained(names.BUSY, worker) / run.seconds for worker in ("verifier", "drafter")
    )
    run.verifications, run.draft_tokens = round(gained(names.DRAFTS)), round(gained(names.DRAFT_TOKENS))
    by_position = (
        round(gained(names.ACCEPTED_AT, str(index))) for index in range(len(after.series[names.ACCEPTED_AT.name]))
    )
    run.accepted_by_position = [count for count in by_position if count]
    run.steps = {mode: count for mode in names.STEPS.values if (count := round(gained(names.STEPS, mode)))}
    run.orchestrator_seconds_per_step = gained(names.LOOP_TIME) / max(1, gained(names.STEPS))


def _worker_profile(info: WorkerInfo, learnt: list[CostProfile]) -> WorkerProfile:
    """Averages the cost profiles that the planner had learnt after each run."""
    curve = [
        (points[0][0], statistics.mean(seconds for _, seconds in points))
        for points in zip(*(each.pass_seconds for each in learnt), strict=True)
    ]
    rest = (
        statistics.mean(values) for values in zip(*(msgspec.structs.astuple(each)[1:] for each in learnt), strict=True)
    )
    return WorkerProfile(
        costs=CostProfile(curve, *rest),
        name=re.sub(r".*/models--([^/]+?)--([^/]+)/snapshots/.*", r"\1/\2", info.name),
        device=info.device,
        kernels=info.kernels,
        weight_bytes=info.weight_bytes,
        kv_bytes_per_token=info.kv_bytes_per_token,
    )


def describe_machine() -> str:
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{len(machine.allowed_cores())} cores of {named[1] if named else platform.machine()}"
