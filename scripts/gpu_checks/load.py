"""Starts a server, and sends it requests with the load generator of `minedraft bench`."""

import asyncio
import contextlib
import json
import random
import sys
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import aiohttp

from gpu_checks import checkpoints
from gpu_checks.options import Options
from gpu_checks.report import Recorder
from minedraft.bench.load import Timing, minedraft_sender, peer_sender, run_load
from minedraft.bench.probe import Probe
from minedraft.bench.workload import BUILT_IN_PROMPTS, Case, Prompt, Workload
from minedraft.checkpoints.vocabulary import load_tokenizer
from minedraft.cli.deployment import deployment_from
from minedraft.cli.main import build_parser
from minedraft.engine.metrics import definitions as names
from minedraft.engine.metrics.recorder import StepTiming
from minedraft.errors import MineDraftError
from minedraft.launch.addresses import Addresses
from minedraft.launch.http import read_url
from minedraft.launch.server import Server, running_server
from minedraft_client import AsyncClient


class Run(NamedTuple):
    timings: list[Timing]
    gaps: list[float]  # between a stream's chunks, at the client
    steps: Sequence[StepTiming] = ()  # the rest is measured in the server, so a peer has none of it
    rounds: float = 0  # one for each time that a request's drafts were verified
    first_drafts_accepted: float = 0

    @property
    def seconds(self) -> float:
        return max(each.last_token for each in self.timings) - min(each.sent for each in self.timings)


class Served:
    """A running server, and the loads that can be sent to it or to a peer."""

    def __init__(self, server: Server) -> None:
        self.probe, self.url = Probe(server), server.addresses.url("grpc")
        target = self.probe.control().verifier
        self._tokenizer = load_tokenizer(target.name, Path(target.folder))
        self._random = random.Random(0)

    def new_prompts(self, count: int, tokens: int) -> list[Prompt]:
        """Prompts of random words. No two calls give the same, so the prefix cache holds none of them."""
        words, prompts = Path(BUILT_IN_PROMPTS).read_text("utf-8").encode("ascii", "ignore").decode().split(), []
        for _ in range(count):
            ids = self._tokenizer.encode(" ".join(self._random.choices(words, k=tokens)), add_special_tokens=False)
            prompts.append(Prompt(self._tokenizer.decode(ids[:tokens]), tokens))
        return prompts

    def run(self, case: Case, prompts: list[Prompt], output_tokens: int, peer_url: str | None = None) -> Run:
        if peer_url:
            return asyncio.run(self._send(case, prompts, output_tokens, peer_url))
        self.probe.control(mode=case.mode, num_speculative_tokens=case.k)  # also empties the timeline
        before = self.probe.scrape()
        run = asyncio.run(self._send(case, prompts, output_tokens, None))
        after = self.probe.scrape(before.get(names.FINISHED) + len(prompts))
        if after.get(names.FAILURES) > before.get(names.FAILURES):
            raise MineDraftError("A worker failed during the run.")
        return run._replace(
            steps=self.probe.control().timeline,
            rounds=after.get(names.DRAFTS) - before.get(names.DRAFTS),
            first_drafts_accepted=after.get(names.ACCEPTED_AT, "0") - before.get(names.ACCEPTED_AT, "0"),
        )

    async def _send(self, case: Case, prompts: list[Prompt], output_tokens: int, peer_url: str | None) -> Run:
        workload = Workload("", output_tokens, checkpoints.TEMPERATURE, None, 1, None, 0)
        gaps: list[float] = []
        session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        async with session, AsyncClient(self.url) as client:
            send = await peer_sender(session, peer_url, workload) if peer_url else minedraft_sender(client, workload)

            async def send_and_time(prompt: Prompt, seed: int) -> AsyncIterator[int]:
                times = []
                async for tokens in send(prompt, seed):
                    times.append(time.monotonic())
                    yield tokens
                gaps.extend(later - earlier for earlier, later in pairwise(times))

            timings = await run_load(send_and_time, case, prompts, seed=0)
        if short := [each.tokens for each in timings if each.tokens != output_tokens]:
            raise MineDraftError(f"A request for {output_tokens} tokens got {short[0]}.")
        return Run(timings, gaps)


@contextlib.contextmanager
def serving(options: Options, recorder: Recorder, *flags: str) -> Iterator[Served]:
    """Serves the target as `minedraft serve` would with these further flags, but with a mode that can be switched."""
    target = ["--model", checkpoints.target(options), "--target-device", options.device]
    arguments = build_parser().parse_args(["serve", *target, *flags])
    deployment = deployment_from(arguments, bench_controls=True, max_queued_requests=sys.maxsize)

    def report(text: str) -> None:
        if not text.startswith(("request ", "fetching ", "starting ")):  # the rest shows kernels, sizes and fallbacks
            recorder.note(text)

    with running_server(deployment, Addresses(), report, options.tritonserver) as server:
        release = json.loads(read_url(f"{server.addresses.url('http')}/v2"))["version"]
        recorder.note(f"Triton Inference Server {release}")
        try:
            yield Served(server)
        finally:
            server.check("stopped")  # reports what the models have logged
