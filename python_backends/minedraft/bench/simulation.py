"""Runs the real engine over simulated workers and a simulated clock, to predict throughput from cost profiles."""

import random
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from minedraft.engine.core import Engine
from minedraft.engine.inputs.parameters import SamplingParameters
from minedraft.engine.metrics import definitions as names
from minedraft.engine.outputs.request import Request, ServedModel
from minedraft.protocol import (
    WARM_UP_TOKENS,
    DraftCommand,
    DraftOutput,
    SamplingParams,
    VerifyBatch,
    VerifyCommand,
    VerifyOutput,
    WorkerInfo,
    acceptance_probability,
    guesses_hold,
)
from minedraft.scheduling.planner.costs import CostProfile, Work, overlapped
from minedraft.settings import EngineSettings

_RIGHT, _WRONG = 1, 0  # the target always samples _RIGHT
_BLOCK_SIZE = 16


@dataclass(frozen=True)
class SimulatedWorker:
    costs: CostProfile
    device: str
    kv_tokens: int = 1 << 20

    def info(self) -> WorkerInfo:
        blocks = self.kv_tokens // _BLOCK_SIZE
        return WorkerInfo(
            name="simulated",
            folder="",
            device=self.device,
            vocab_size=2,
            max_model_len=blocks * _BLOCK_SIZE,
            block_size=_BLOCK_SIZE,
            num_blocks=blocks,
            pass_seconds=tuple((tokens, self.costs.one_pass(tokens)) for tokens in WARM_UP_TOKENS),
            draft_block_size=int(self.costs.block),
        )


@dataclass(frozen=True)
class Traffic:
    """A closed loop: a new request arrives whenever one finishes."""

    concurrency: int
    requests: int
    prompt_tokens: int
    output_tokens: int
    acceptance: float
    honest_confidence: bool = True  # if False, the drafter's confidence is unrelated to acceptance


@dataclass
class Outcome:
    tokens: int = 0
    seconds: float = 0.0
    steps: Counter[str] = field(default_factory=Counter)  # verifier passes, by mode
    mode_changes: int = 0
    preemptions: int = 0

    @property
    def throughput(self) -> float:
        return self.tokens / self.seconds


class _Verifier:
    """Runs queued passes back to back. It owns the clock, which advances only while the engine waits for a worker."""

    def __init__(self, worker: SimulatedWorker) -> None:
        self.costs, self.describe = worker.costs, worker.info
        self.now = 1.0
        self.queued: deque[tuple[VerifyBatch, VerifyOutput]] = deque()

    def verify(self, command: VerifyCommand, drafts: Sequence[list[int]]) -> tuple[VerifyOutput | None, None]:
        if (batch := command.submit) and (
            not batch.guesses or guesses_hold(batch, self.queued[0][0].rows, self.queued[0][1])
        ):
            self._submit(batch, [token for tensor in drafts for token in tensor])
        elif batch:
            self.queued[0][1].next_discarded = True
        if not command.collect:
            return None, None
        output = self.queued[0][1]
        if command.max_wait is not None and self.now + command.max_wait < output.started + output.seconds:
            self.now += command.max_wait
            return None, None
        self.now = max(self.now, output.started + output.seconds)
        return self.queued.popleft()[1], None

    def _submit(self, batch: VerifyBatch, drafts: list[int]) -> None:
        tokens = []
        for row in batch.rows:
            num_accepted = [*drafts[row.draft_offset : row.draft_offset + row.num_drafts], _WRONG].index(_WRONG)
            tokens.append([_RIGHT] * (num_accepted + 1) * row.sample)
        started = max([self.now, *(output.started + output.seconds for _, output in self.queued)])
        self.queued.append(
            (batch, VerifyOutput(tokens, started=started, seconds=self.costs.seconds(Work.of(batch.rows))))
        )


class _Drafter:
    def __init__(self, worker: SimulatedWorker, verifier: _Verifier) -> None:
        self._costs, self.describe, self._verifier = worker.costs, worker.info, verifier
        # By a request's seed, for each output position: the drafter's confidence there, and whether it is right.
        self.predictions: dict[int, list[tuple[float, bool]]] = {}
        self._requests: dict[int, SamplingParams] = {}  # by slot

    def draft(self, command: DraftCommand, _forwarded: Sequence[list[int]]) -> tuple[DraftOutput, list[int]]:
        self._requests.update({request.slot: request.sampling for request in command.update.new_requests})
        output, drafts = DraftOutput([], max(1, *(row.max_new_drafts for row in command.rows))), list[int]()
        for made in self._make_drafts(command):
            drafts += [_RIGHT if right else _WRONG for _, right in made] + [_WRONG] * (output.width - len(made))
            output.confidences.append([confidence for confidence, _ in made])
            output.first_drafts.append(drafts[-output.width])
        work = Work.of(command.rows, list(map(len, output.confidences)), self._costs.block)
        output.seconds, verifier = self._costs.seconds(work), self._verifier
        for _, running in verifier.queued:  # at most one
            if (left := running.started + running.seconds - verifier.now) > 0:
                slowed, output.seconds = overlapped(verifier.costs, left, self._costs, output.seconds)
                running.seconds += slowed - left
        verifier.now += output.seconds
        return output, drafts

    def _make_drafts(self, command: DraftCommand) -> list[list[tuple[float, bool]]]:
        rows, early_stop = command.rows, command.early_stop
        made: list[list[tuple[float, bool]]] = [[] for _ in rows]
        survival = {index: 1.0 for index, row in enumerate(rows) if row.max_new_drafts}
        while survival:
            for index in survival:
                request = self._requests[rows[index].slot]
                position = rows[index].end - request.prompt_length + len(made[index])
                made[index].append(self.predictions[request.seed][position])
                survival[index] *= acceptance_probability(made[index][-1][0], early_stop.calibration)
            unfinished = {
                index: value for index, value in survival.items() if len(made[index]) < rows[index].max_new_drafts
            }
            survival = {index: survival[index] for index in early_stop.rows_to_continue(unfinished)}
        return made


class Simulation:
    def __init__(self, settings: EngineSettings, verifier: SimulatedWorker, drafter: SimulatedWorker | None) -> None:
        self._verifier = _Verifier(verifier)
        self._drafter = _Drafter(drafter, self._verifier) if drafter else None
        self.engine = Engine(settings, self._verifier, self._drafter, clock=lambda: self._verifier.now)
        # No output is ever detokenized, so there is no vocabulary.
        self._model = ServedModel(cast(Any, None), 2, verifier.info().max_model_len, frozenset(), share_prefixes=False)

    def run(self, traffic: Traffic, seed: int = 0) -> Outcome:
        """Serves the traffic to its end. The planner keeps what it has learnt for the next call."""
        engine, generator, metrics = self.engine, random.Random(seed), self.engine.recorder.metrics
        outcome, started, preemptions = Outcome(), self._verifier.now, engine.scheduler.stats.preemptions
        metrics.values.clear()
        num_sent, mode = 0, None
        while num_sent < traffic.requests or engine.has_work:
            num_open = len(engine.scheduler.running) + len(engine.scheduler.waiting)
            for _ in range(min(traffic.requests - num_sent, traffic.concurrency - num_open)):
                self._send(traffic, num_sent, generator)
                num_sent += 1
            engine.step()
            outcome.mode_changes += mode not in (None, engine.planner.current.mode)
            mode = engine.planner.current.mode
        outcome.tokens, outcome.seconds = int(metrics.get(names.GENERATION_TOKENS)), self._verifier.now - started
        outcome.steps = +Counter({name: int(metrics.get(names.STEPS, name)) for name in names.STEPS.values})
        outcome.preemptions = engine.scheduler.stats.preemptions - preemptions
        return outcome

    def _send(self, traffic: Traffic, index: int, generator: random.Random) -> None:
        if self._drafter:
            mean = min(max(traffic.acceptance, 1e-3), 1 - 1e-3)
            rates = [generator.betavariate(2 * mean, 2 * (1 - mean)) for _ in range(traffic.output_tokens)]
            self._drafter.predictions[index] = [
                (rate if traffic.honest_confidence else generator.random(), generator.random() < rate) for rate in rates
            ]
        parameters = SamplingParameters(max_tokens=traffic.output_tokens, seed=index)
        self.engine.add(Request(self._model, [_RIGHT] * traffic.prompt_tokens, parameters, False, lambda *_: None))
