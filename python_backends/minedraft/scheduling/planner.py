"""Chooses each step's plan: a fixed one, or under `auto` the fastest by the measured costs."""

import math
from itertools import accumulate

from minedraft.machine import Device
from minedraft.protocol import Proposal, Verdict, WorkerInfo
from minedraft.scheduling.acceptance import Acceptance
from minedraft.scheduling.costs import CostLearner, CostProfile, Work
from minedraft.scheduling.forecast import Forecast
from minedraft.scheduling.scheduler import Scheduler
from minedraft.scheduling.step import Mode, Plan, Step
from minedraft.settings import EngineSettings

_SWITCH_GAIN = 1.03  # a smaller gain is not worth a change of mode
_REPLAN_STEPS = 4
_EXTRA_DRAFTS = 2  # beyond the best fixed k, for the rows whose confidence holds up
_RETRY_SHARE = 0.02  # of the time in `plain`, spent on seeing whether the drafter has become useful
_RETRY_ROUNDS = 8
_FEEDING_SHARE = 0.03  # of a pass of the verifier
_USUAL_ANSWER = 128  # tokens
_PREFILL_TOKENS = 128  # the size at which prefill costs are compared


def _prefill_seconds(profile: CostProfile) -> float:
    """For each token."""
    return profile.one_pass(_PREFILL_TOKENS) / _PREFILL_TOKENS


class Planner:
    def __init__(
        self, settings: EngineSettings, scheduler: Scheduler, verifier: WorkerInfo, drafter: WorkerInfo | None
    ) -> None:
        self.settings = settings
        self._scheduler = scheduler
        self._shared = drafter is None or Device.parse(verifier.device).overlaps(Device.parse(drafter.device))
        slowdown = 2.0 if self._shared else 1.05
        self.verifier = CostLearner(verifier.pass_seconds, slowdown)
        self.drafter = CostLearner(drafter.pass_seconds if drafter else (), slowdown, drafter.block if drafter else 0)
        self._info = drafter or verifier
        self.acceptance = Acceptance()
        self._plan = Plan(Mode.PLAIN)
        self._planned_for = (-1, settings)
        self._age = 0
        self._plain_seconds = 0.0
        self._best_left_out = 0.0  # the chance of the likeliest draft that was trimmed, of late

    @property
    def _most_drafts(self) -> int:
        return min(self.settings.num_speculative_tokens, self._info.most_drafts)

    def plan(self) -> Plan:
        running = self._scheduler.running
        self._age += 1
        if running and (self._age >= _REPLAN_STEPS or self._planned_for != (len(running), self.settings)):
            self._age, self._planned_for = 0, (len(running), self.settings)
            if self._scheduler.drafting is None or not self._most_drafts or self.settings.mode == "plain":
                self._plan = Plan(Mode.PLAIN, drafter_off=True)
            else:
                self._plan = self._fastest() if self.settings.mode == "auto" else self._fixed()
        return self._plan

    def observe(
        self,
        step: Step,
        verdict: Verdict | None,
        verify_seconds: float,
        proposal: Proposal | None,
        draft_seconds: float,
    ) -> None:
        """The seconds are those that the orchestrator waited, from the step's start."""
        shared = min(verify_seconds, draft_seconds)
        if step.draft and proposal:
            work = Work.of(step.draft.batch, [len(row) for row in proposal.confidences], self._info.block)
            self.drafter.observe(work, draft_seconds, shared / draft_seconds)
        if step.verify and verdict:
            self.verifier.observe(Work.of(step.verify.batch), verify_seconds, shared / verify_seconds)
            rows = list(zip(step.verify.batch.rows, step.verify.drafts, verdict.tokens, strict=True))
            rounds = [(drafts.confidences, row.num_drafts, len(own) - 1) for row, drafts, own in rows if drafts]
            if rounds:
                self.acceptance.observe(rounds)
            self._plain_seconds = 0 if rounds else self._plain_seconds + verify_seconds

    def _prefill_ratio(self) -> float:
        if self._shared:
            return 0.0
        return _prefill_seconds(self.verifier.profile) / _prefill_seconds(self.drafter.profile)

    def _fixed(self) -> Plan:
        mode, k, extra = Mode(self.settings.mode), self._most_drafts, self.settings.extra_draft_tokens
        return Plan(
            mode,
            k + extra,
            calibration=self.acceptance.calibration,
            budget=(lambda _tokens, rows, _chances: rows * k) if extra else None,
            prefill_ratio=0.0 if mode is Mode.SEQUENTIAL else self._prefill_ratio(),
        )

    def _fastest(self) -> Plan:
        forecast = self._forecast()
        self._retry_drafter(forecast)
        best = {Mode.PLAIN: (forecast.rate(Mode.PLAIN, 0), 0)}
        # A head needs the verifier's features before it can go on, so it cannot draft ahead.
        for mode in (Mode.SEQUENTIAL, *[Mode.AHEAD] * (not forecast.fed), *[Mode.PARALLEL] * (forecast.requests > 1)):
            rows = -(-forecast.requests // 2) if mode is Mode.PARALLEL else forecast.requests
            most = min(self._most_drafts, max(1, self._scheduler.max_tokens // rows - 1))
            best[mode] = max((forecast.rate(mode, k), k) for k in range(1, most + 1))
        if max(best.values())[0] <= best[Mode.PLAIN][0] * _SWITCH_GAIN:
            # Whole rounds hardly pay, but the surest drafts alone still may.
            ks = range(1, min(self._most_drafts, 3) + 1)
            trimmed = ((forecast.trimmed_rate(k, *cut), k) for cut in self.acceptance.surest() for k in ks)
            best[Mode.SEQUENTIAL] = max(best[Mode.SEQUENTIAL], *trimmed)
        mode = max(best, key=lambda each: best[each][0] * (_SWITCH_GAIN if each is self._plan.mode else 1))
        rate, k = best[mode]
        if rate <= best[Mode.PLAIN][0]:  # no margin keeps a mode that loses to drafting nothing
            return Plan(Mode.PLAIN, drafter_off=self._feeding_is_dear(forecast))
        if mode is Mode.AHEAD:  # it needs whole rounds to pass, so it keeps their length
            return Plan(mode, k, calibration=self.acceptance.calibration, prefill_ratio=self._prefill_ratio())
        return self._adaptive(forecast, mode, k, rate)

    def _feeding_is_dear(self, forecast: Forecast) -> bool:
        """A head is kept up to date while it rests, unless that would slow the verifier."""
        rows = forecast.requests
        return forecast.fed and self._shared and forecast.draft(rows, 1) > _FEEDING_SHARE * forecast.verify(rows, rows)

    def _adaptive(self, forecast: Forecast, mode: Mode, k: int, rate: float) -> Plan:
        """Time is worth `rate` tokens a second: a token is drafted, and then verified, while it earns its time."""
        parallel = mode is Mode.PARALLEL
        rows = forecast.requests / 2 if parallel else forecast.requests
        verify, draft = forecast.verify(rows, rows * (k + 1)), forecast.draft(rows, k)
        # Extra drafts must be free, or hidden, or made only for the rows that earn them.
        extra = self._most_drafts if self._info.block else _EXTRA_DRAFTS * (parallel or self._info.stops_early)
        most = min(self._most_drafts, k + extra)
        while parallel and most > k and not self._info.block and forecast.draft(rows, most) > verify:
            most -= 1

        def step_seconds(tokens: float, drafting: float) -> float:
            own = forecast.verify(rows, tokens)
            return forecast.together(own, drafting) if parallel else own + drafting

        token_seconds = (step_seconds(rows * (k + 1), draft) - step_seconds(rows, draft)) / (rows * k)
        pass_seconds = step_seconds(rows * (k + 1), forecast.draft(rows, k + 1)) - step_seconds(rows * (k + 1), draft)
        # A further draft must beat its time in the verifier, and the drafts that the budget leaves out already.
        worth = max(rate * token_seconds, self._best_left_out)
        acceptance = max(forecast.acceptance, 0.01)

        def budget(tokens: int, drafted_rows: int, chances: list[float]) -> int:
            gains = [0.0, *accumulate(chances)]
            # At least one, or the acceptance would never be seen to change.
            counts = range(min(1, len(chances)), len(gains), 1 + len(gains) // 48)
            count = max((*counts, len(chances)), key=lambda n: gains[n] - rate * step_seconds(tokens + n, draft))
            self._best_left_out += 0.3 * ([*chances, 0.0][count] - self._best_left_out)
            return count

        calibration, ratio = self.acceptance.calibration, self._prefill_ratio()
        thresholds = worth / acceptance, rate * pass_seconds / acceptance
        return Plan(mode, most, *thresholds, calibration, budget, ratio, self._most_lag(forecast, rate))

    def _most_lag(self, forecast: Forecast, rate: float) -> float:
        """On shared cores, catching up must cost less than drafting saves on the rest of the answer."""
        if not self._shared or forecast.fed:
            return math.inf
        saved = 1 / forecast.rate(Mode.PLAIN, 0) - 1 / rate + forecast.upkeep  # seconds for each token
        return saved / _prefill_seconds(forecast.drafter)

    def _forecast(self) -> Forecast:
        running = self._scheduler.running
        drafter = self.drafter.profile
        prompts = sum(each.prompt_length - each.cached_tokens for each in running)
        # On average a running request is half way through its answer.
        answers = sum(
            min(each.max_length - each.prompt_length, max(_USUAL_ANSWER, 2 * (len(each.tokens) - each.prompt_length)))
            for each in running
        )
        upkeep = _prefill_seconds(drafter) * prompts / answers
        context = sum(len(sequence.tokens) for sequence in running) / len(running)
        fed = bool(self._info.needs)  # then its prefill is paid for in every mode
        upkeep *= self._shared and not fed
        return Forecast(self.verifier.profile, drafter, self.acceptance.rate, len(running), context, upkeep, fed)

    def _retry_drafter(self, forecast: Forecast) -> None:
        """In `plain` nothing new is learnt about acceptance, so bad experience is forgotten now and then."""
        rows = forecast.requests
        catching_up = _prefill_seconds(forecast.drafter) * rows * forecast.context
        k = self._most_drafts
        waste = forecast.draft(rows, k) + forecast.verify(rows, rows * (k + 1)) - forecast.verify(rows, rows)
        if self._plain_seconds * _RETRY_SHARE > catching_up + waste * max(1, _RETRY_ROUNDS / rows):
            self._plain_seconds = 0
            self.acceptance.fade(0)
