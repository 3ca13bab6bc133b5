"""The real scheduler and planner over workers that only pretend, on a clock that only counts."""

import random
from collections import Counter
from dataclasses import dataclass, field

from minedraft.protocol import WARM_UP_TOKENS, Proposal, Verdict, WorkerInfo, chance
from minedraft.scheduling.costs import CostProfile, Work, overlapped
from minedraft.scheduling.planner import Planner
from minedraft.scheduling.scheduler import Scheduler
from minedraft.scheduling.sequence import Sequence
from minedraft.scheduling.step import Call
from minedraft.settings import EngineSettings

_RIGHT, _WRONG = 1, 0  # the target always picks _RIGHT
_BLOCK_SIZE = 16


@dataclass(frozen=True)
class SimulatedWorker:
    costs: CostProfile
    device: str
    kv_tokens: int = 1 << 20

    def info(self) -> WorkerInfo:
        timings = tuple((tokens, self.costs.one_pass(tokens)) for tokens in WARM_UP_TOKENS)
        blocks = self.kv_tokens // _BLOCK_SIZE
        return WorkerInfo(
            name="simulated",
            folder="",
            device=self.device,
            vocab_size=2,
            max_model_len=blocks * _BLOCK_SIZE,
            block_size=_BLOCK_SIZE,
            num_blocks=blocks,
            pass_seconds=timings,
            block=int(self.costs.block),
        )


@dataclass(frozen=True)
class Traffic:
    """A closed loop."""

    concurrency: int
    requests: int
    prompt_tokens: int
    output_tokens: int
    acceptance: float
    honest_confidence: bool = True  # otherwise the drafter's confidence says nothing


@dataclass
class Outcome:
    tokens: int = 0
    seconds: float = 0.0
    steps: Counter[str] = field(default_factory=Counter)
    mode_changes: int = 0
    preemptions: int = 0

    @property
    def throughput(self) -> float:
        return self.tokens / self.seconds


class Simulation:
    def __init__(self, settings: EngineSettings, verifier: SimulatedWorker, drafter: SimulatedWorker | None) -> None:
        self._verifier, self._drafter = verifier, drafter
        infos = verifier.info(), drafter.info() if drafter else None
        self.scheduler = Scheduler(settings, *infos)
        self.planner = Planner(settings, self.scheduler, *infos)
        # For each sequence and output position: the drafter's confidence there, and whether it is right.
        self._fates: dict[Sequence, list[tuple[float, bool]]] = {}

    def run(self, traffic: Traffic, seed: int = 0) -> Outcome:
        """It may be called again; the planner keeps what it has learnt."""
        scheduler, outcome, chances = self.scheduler, Outcome(), random.Random(seed)
        unsent, mode, preempted = traffic.requests, None, scheduler.totals.preemptions
        while unsent or self._fates:
            while unsent and len(self._fates) < traffic.concurrency:
                unsent -= 1
                self._arrive(traffic, chances)
            scheduler.admit()
            plan = self.planner.plan()
            step = scheduler.schedule(plan)
            verify = draft = 0.0
            proposal, verdict = None, None
            if step.draft and self._drafter:
                proposal, drafts = self._draft(step.draft)
                costs = self._drafter.costs
                draft = costs.seconds(
                    Work.of(step.draft.batch, [len(row) for row in proposal.confidences], costs.block)
                )
            if step.verify:
                verify = self._verifier.costs.seconds(Work.of(step.verify.batch))
                verdict = self._verify(step.verify, outcome)
            if step.draft and proposal and self._drafter:
                scheduler.drafted(step.draft, proposal, drafts)
                verify, draft = overlapped(self._verifier.costs, verify, self._drafter.costs, draft)
            self.planner.observe(step, verdict, verify, proposal, draft)
            outcome.seconds += max(verify, draft)
            outcome.steps[step.mode.value] += 1
            outcome.mode_changes += mode not in (None, plan.mode)
            mode = plan.mode
        outcome.preemptions = scheduler.totals.preemptions - preempted
        return outcome

    def _arrive(self, traffic: Traffic, chances: random.Random) -> None:
        sequence = Sequence(
            [_RIGHT] * traffic.prompt_tokens, traffic.prompt_tokens + traffic.output_tokens, salt=chances.randbytes(8)
        )
        mean = min(max(traffic.acceptance, 1e-3), 1 - 1e-3)
        odds = [chances.betavariate(2 * mean, 2 * (1 - mean)) for _ in range(traffic.output_tokens)]
        self._fates[sequence] = [
            (each if traffic.honest_confidence else chances.random(), chances.random() < each) for each in odds
        ]
        self.scheduler.add(sequence)

    def _draft(self, call: Call) -> tuple[Proposal, list[int]]:
        batch = call.batch
        proposal = Proposal([], max(1, *(row.picks for row in batch.rows)))
        drafts: list[int] = []
        for made in self._fates_drafted(call):
            tokens = [_RIGHT if right else _WRONG for _, right in made]
            drafts += tokens + [_WRONG] * (proposal.width - len(tokens))
            proposal.confidences.append([confidence for confidence, _ in made])
            proposal.guesses.append(drafts[-proposal.width])
        return proposal, drafts

    def _fates_drafted(self, call: Call) -> list[list[tuple[float, bool]]]:
        batch = call.batch
        made: list[list[tuple[float, bool]]] = [[] for _ in batch.rows]
        survival = [1.0] * len(made)
        live = [index for index, row in enumerate(batch.rows) if row.picks]
        while live:
            for index in live:
                sequence = call.sequences[index]
                made[index].append(
                    self._fates[sequence][batch.rows[index].end - sequence.prompt_length + len(made[index])]
                )
                survival[index] *= chance(made[index][-1][0], batch.calibration)
            live = batch.worth_drafting_on(
                {index: survival[index] for index in live if len(made[index]) < batch.rows[index].picks}
            )
        return made

    def _verify(self, call: Call, outcome: Outcome) -> Verdict:
        drafts = [token for tensor in call.tensors for token in tensor]
        verdict = Verdict([])
        for sequence, row in zip(call.sequences, call.batch.rows, strict=True):
            accepted = [*drafts[row.draft_offset : row.draft_offset + row.num_drafts], _WRONG].index(_WRONG)
            verdict.tokens.append([_RIGHT] * (accepted + 1) * row.picks)
            sequence.tokens += verdict.tokens[-1]
            outcome.tokens += len(verdict.tokens[-1])
            if len(sequence.tokens) >= sequence.max_length:
                self.scheduler.finish(sequence)
                del self._fates[sequence]
        self.scheduler.verified(call)
        return verdict
