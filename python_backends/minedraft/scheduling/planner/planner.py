"""Chooses the plan for each step: the configured mode, or under `auto` the fastest by the measured costs."""

import math
from dataclasses import replace
from itertools import accumulate
from statistics import fmean

from minedraft.machine import Device
from minedraft.protocol import EarlyStop, VerifyOutput, WorkerInfo
from minedraft.scheduling.draft_truncation import expected_output, omitted_positions
from minedraft.scheduling.planner.acceptance import AcceptanceModel, SiblingModel
from minedraft.scheduling.planner.costs import CostLearner, CostProfile, Work
from minedraft.scheduling.planner.forecast import Forecast
from minedraft.scheduling.scheduler import Scheduler
from minedraft.scheduling.sequence import Sequence
from minedraft.scheduling.step import NO_DRAFTER, Mode, Plan, VerifyCall
from minedraft.settings import EngineSettings

_SWITCH_GAIN = 1.03  # a smaller gain is not worth a change of mode
_REPLAN_STEPS = 4
_EXTRA_DRAFTS = 2  # beyond the best fixed k, for rows whose confidence stays high
_EXTRA_PASS_SHARE = 0.05  # of a verifier pass, which the drafter's pass for an extra draft may cost
_NUM_SIBLINGS = 3  # for each draft; further ones are hardly ever right
_BEST_SIBLING_SURVIVAL = 0.1  # siblings are asked for if verifying one more token costs fewer tokens than this
_RETRY_SHARE = 0.02  # of the time in `plain`, spent on checking whether the drafter has become useful
_RETRY_ROUNDS = 8
_IDLE_HEAD_SHARE = 0.03  # of a verifier pass, which a head that does not draft may cost on a shared device
_PREFILL_SHARE = 1 / 16  # of the time of plain decoding, which a draft model's prefill may take on a shared device
_PREFILL_TOKENS = 128  # the pass size at which prefill costs are compared


def _prefill_seconds_per_token(profile: CostProfile) -> float:
    return profile.one_pass(_PREFILL_TOKENS) / _PREFILL_TOKENS


def _num_omitted(sequence: Sequence, prefill_per_token: float, context: int) -> int:
    """Returns the prompt tokens that a draft model does not see, or would not once it drafts."""
    return sequence.num_omitted or len(
        omitted_positions(sequence, prefill_per_token, context, sequence.draft.num_computed)
    )


class Planner:
    """The engine reports the times of calls to `verifier` and `drafter`, and outputs to `observe_output`."""

    def __init__(
        self, settings: EngineSettings, scheduler: Scheduler, verifier: WorkerInfo, drafter: WorkerInfo | None
    ) -> None:
        self.settings = settings
        self._scheduler = scheduler
        self._info = drafter or verifier
        self._shared_device = drafter is None or Device.parse(verifier.device).overlaps(Device.parse(drafter.device))
        # Without MPS, two processes on one NVIDIA GPU get time slices, so nothing overlaps.
        self._take_turns = self._shared_device and verifier.takes_turns
        slowdown = 2.0 if self._shared_device else 1.05
        self.verifier = CostLearner.for_worker(verifier, slowdown)
        self.drafter = CostLearner.for_worker(drafter, slowdown) if drafter else CostLearner((), slowdown)
        self.acceptance, self.siblings = AcceptanceModel(), SiblingModel()
        self._verifies_siblings = verifier.verifies_siblings
        self.current = Plan(Mode.PLAIN)
        self._planned_for = (-1, settings)
        self._steps_since_plan = 0
        self._context = 0.0  # the mean length of a running sequence
        self._plain_seconds = 0.0  # since a draft was last verified
        self._best_trimmed = 0.0  # a running mean of `VerifyCall.best_trimmed`
        self.round_trip = 0.0
        scheduler.inline.pass_seconds = self._pass_seconds

    @property
    def _max_drafts(self) -> int:
        return min(self.settings.num_speculative_tokens, self._info.max_drafts)

    def plan(self) -> Plan:
        """Returns the current plan, after making a new one if the number of requests or the settings have changed."""
        if self._planned_for != (len(self._scheduler.running), self.settings):
            self._replan()
        return self.current

    def review(self) -> None:
        """Makes a new plan every few steps, with what has been learnt. Call it once in each step."""
        self._steps_since_plan += 1
        if self._steps_since_plan >= _REPLAN_STEPS or self._planned_for[0] != len(self._scheduler.running):
            self._replan()

    def _replan(self) -> None:
        if not self._scheduler.running:
            return
        self._steps_since_plan, self._planned_for = 0, (len(self._scheduler.running), self.settings)
        self._context = sum([len(each.tokens) for each in self._scheduler.running]) / self._planned_for[0]
        self._scheduler.inline.forced = self.settings.mode != "plain"
        if self._scheduler.drafter is None or not self._max_drafts or self.settings.mode == "plain":
            self.current = NO_DRAFTER
        elif self.settings.mode == "auto":
            prefill_per_token = self._prefill_per_token()
            fastest = self._fastest(self._forecast(prefill_per_token))
            self.current = replace(fastest, prefill_per_token=prefill_per_token)
        else:
            self.current = self._fixed()

    def observe_output(self, call: VerifyCall, output: VerifyOutput) -> None:
        """Learns acceptance rates from a pass."""
        if self.settings.mode != "auto" and not (self.settings.extra_draft_tokens or self.settings.bench_controls):
            return  # a fixed mode uses them only to trim a full pass, where the prior gives the same order
        if not any(drafts and not drafts.tokens for drafts in call.drafts):
            self._plain_seconds += output.seconds
            return
        rounds = []
        for index, (row, drafts, tokens) in enumerate(zip(call.batch.rows, call.drafts, output.tokens, strict=True)):
            if drafts and not drafts.tokens:
                by_sibling = index in output.sibling_rows
                num_accepted = len(tokens) - 1 - by_sibling
                rounds.append((drafts.confidences, row.num_drafts, num_accepted))
                if tried := [each.probability for each in drafts.siblings if each.depth == num_accepted]:
                    self.siblings.observe(sum(tried), by_sibling)
        self.acceptance.observe(rounds)
        self._plain_seconds = 0
        self._best_trimmed += 0.3 * (call.best_trimmed - self._best_trimmed)

    def observe_round_trip(self, seconds: float) -> None:
        """Learns what a call to the verifier costs beyond its pass. One stall moves the estimate only a little."""
        self.round_trip += 0.1 * (min(seconds, 2 * self.round_trip + 0.001) - self.round_trip)
        self._scheduler.inline.round_trip = self.round_trip

    def _pass_seconds(self, rows: int, tokens: int) -> float:
        return self.verifier.profile.seconds(Work((tokens,), rows * self._context, tokens * self._context))

    def _prefill_ratio(self) -> float:
        if self._shared_device:
            return 0.0
        return _prefill_seconds_per_token(self.verifier.profile) / _prefill_seconds_per_token(self.drafter.profile)

    def _prefill_per_token(self) -> float:
        # A head takes every position as the target computes it, and n-gram lookup can only copy what it sees.
        if not self._shared_device or self._info.hidden_state_spec or self._info.method == "ngram":
            return math.inf
        rows = len(self._scheduler.running)
        return _PREFILL_SHARE * self._pass_seconds(rows, rows) / rows / _prefill_seconds_per_token(self.drafter.profile)

    def _fixed(self) -> Plan:
        mode, k, extra = Mode(self.settings.mode), self._max_drafts, self.settings.extra_draft_tokens
        return Plan(
            mode,
            k + extra,
            EarlyStop(calibration=self.acceptance.calibration),
            budget=(lambda _tokens, rows, _survivals: rows * k) if extra else None,
            prefill_ratio=0.0 if mode is Mode.SEQUENTIAL else self._prefill_ratio(),
        )

    def _fastest(self, forecast: Forecast) -> Plan:
        self._retry_drafter(forecast)
        plain = forecast.throughput(Mode.PLAIN, 0)
        best = {Mode.PLAIN: (plain, 0)}
        # A head needs the verifier's hidden states before it can continue, so it cannot look ahead.
        modes = [Mode.SEQUENTIAL, *[Mode.AHEAD] * (not forecast.is_head), *[Mode.PARALLEL] * (forecast.requests > 1)]
        for mode in [Mode.SEQUENTIAL] if self._take_turns else modes:
            rows = -(-forecast.requests // 2) if mode is Mode.PARALLEL else forecast.requests
            max_k = min(self._max_drafts, max(1, self._scheduler.max_tokens // rows - 1))
            best[mode] = max((forecast.throughput(mode, k), k) for k in range(1, max_k + 1))
        if max(best.values())[0] <= plain * _SWITCH_GAIN:
            # Whole rounds hardly pay, but rounds of only the most confident drafts still may.
            trimmed = (
                (forecast.trimmed_throughput(k, share, acceptance), k)
                for share, acceptance in self.acceptance.above_thresholds()
                for k in range(1, min(self._max_drafts, 3) + 1)
            )
            best[Mode.SEQUENTIAL] = max(best[Mode.SEQUENTIAL], *trimmed)
        mode = max(best, key=lambda each: best[each][0] * (_SWITCH_GAIN if each is self.current.mode else 1))
        throughput, k = best[mode]
        if throughput <= plain:  # the margin never keeps a mode that is slower than no drafting
            return Plan(Mode.PLAIN, drafter_off=self._idle_head_is_costly(forecast))
        if mode is Mode.AHEAD:  # it gains only when a whole round is accepted, so rounds keep a fixed length
            return Plan(mode, k, EarlyStop(calibration=self.acceptance.calibration), None, self._prefill_ratio())
        return self._adaptive(forecast, mode, k, throughput)

    def _idle_head_is_costly(self, forecast: Forecast) -> bool:
        """Returns whether keeping a head's KV cache current in `plain` mode would slow the verifier."""
        rows = forecast.requests
        limit = _IDLE_HEAD_SHARE * forecast.verify_seconds(rows, rows)
        return forecast.is_head and self._shared_device and forecast.draft_seconds(rows, 1) > limit

    def _adaptive(self, forecast: Forecast, mode: Mode, k: int, throughput: float) -> Plan:
        """Plans rounds of varying length.

        A draft is made, and then verified, while its expected accepted tokens exceed what decoding yields in its time.
        """
        # The drafter's prefill takes the same time however long the rounds are, so it is left out.
        decode_rate = 1 / (1 / throughput - forecast.prefill_overhead)
        parallel = mode is Mode.PARALLEL
        rows = forecast.requests / 2 if parallel else forecast.requests
        tokens = rows * (k + 1)
        verify, draft = forecast.verify_seconds(rows, tokens), forecast.draft_seconds(rows, k)
        # Exceed k only for block drafters, in parallel mode, or if rows can stop early. A single request goes on until
        # it stops. Several all wait for the longest round, so they get only a few more drafts, and only cheap ones.
        in_blocks, stops_early = bool(self._info.draft_block_size), self._info.stops_early
        cheap = forecast.drafter.further_draft(rows) < _EXTRA_PASS_SHARE * verify
        max_k = min(self._max_drafts, k + _EXTRA_DRAFTS * (parallel or (stops_early and cheap)))
        if in_blocks or (stops_early and forecast.requests == 1):
            max_k = self._max_drafts
        while parallel and max_k > k and not in_blocks and forecast.draft_seconds(rows, max_k) > verify:
            max_k -= 1

        def step_seconds(num_tokens: float, drafting: float) -> float:
            verifying = forecast.verify_seconds(rows, num_tokens)
            return forecast.overlapped_seconds(verifying, drafting) if parallel else verifying + drafting

        def budget(other_tokens: int, _rows: int, survivals: list[float]) -> int:
            gains = [0.0, *accumulate(survivals)]
            # At least one draft is verified, or a change in the acceptance rate would never be seen.
            counts = (*range(min(1, len(survivals)), len(gains), 1 + len(gains) // 48), len(survivals))
            return max(counts, key=lambda count: gains[count] - decode_rate * step_seconds(other_tokens + count, draft))

        verify_token_seconds = (step_seconds(tokens, draft) - step_seconds(rows, draft)) / (rows * k)
        draft_pass_seconds = step_seconds(tokens, forecast.draft_seconds(rows, k + 1)) - step_seconds(tokens, draft)
        acceptance = max(forecast.acceptance, 0.01)
        early_stop = EarlyStop(
            # A further draft must repay its time in the verifier, and beat the drafts that the budget already drops.
            min_survival=max(decode_rate * verify_token_seconds, self._best_trimmed) / acceptance,
            min_total_gain=decode_rate * draft_pass_seconds / acceptance,
            calibration=self.acceptance.calibration,
        )
        plan = Plan(mode, max_k, early_stop, budget, self._prefill_ratio(), self._max_lag(forecast, throughput))
        if self._verifies_siblings and decode_rate * verify_token_seconds < _BEST_SIBLING_SURVIVAL:
            return replace(plan, num_siblings=_NUM_SIBLINGS, sibling_scale=self.siblings.scale)
        return plan

    def _max_lag(self, forecast: Forecast, throughput: float) -> float:
        """On a shared device, the drafter's prefill must cost less than drafting saves on the remaining output."""
        if not self._shared_device or forecast.is_head:
            return math.inf
        saved_per_token = 1 / forecast.throughput(Mode.PLAIN, 0) - 1 / throughput + forecast.prefill_overhead
        return saved_per_token / _prefill_seconds_per_token(forecast.drafter)

    def _forecast(self, prefill_per_token: float) -> Forecast:
        running, drafter = self._scheduler.running, self.drafter.profile
        is_head, overhead = bool(self._info.hidden_state_spec), 0.0
        limits = prefill_per_token, self._info.max_model_len
        omitted = [0 if is_head else _num_omitted(each, *limits) for each in running]
        if self._shared_device and not is_head:  # a head's prefill runs in every mode, so it favours none
            pairs = zip(running, omitted, strict=True)
            prompts = sum(each.prompt_length - max(each.cached_tokens, count) for each, count in pairs)
            overhead = _prefill_seconds_per_token(drafter) * prompts / sum(map(expected_output, running))
        load = self.acceptance.rate, len(running), self._context
        return Forecast(self.verifier.profile, drafter, *load, overhead, is_head, self.round_trip, fmean(omitted))

    def _retry_drafter(self, forecast: Forecast) -> None:
        """Assumes now and then that the drafter has become better and faster, because `plain` mode cannot show that."""
        rows, k = forecast.requests, self._max_drafts
        prefill = _prefill_seconds_per_token(forecast.drafter) * rows * (forecast.context - forecast.omitted)
        extra_verify = forecast.verify_seconds(rows, rows * (k + 1)) - forecast.verify_seconds(rows, rows)
        trial = prefill + (forecast.draft_seconds(rows, k) + extra_verify) * max(1, _RETRY_ROUNDS / rows)
        if self._plain_seconds * _RETRY_SHARE > trial:
            self._plain_seconds = 0
            self.acceptance.reset()
            self.drafter.assume_recovery(rows)
