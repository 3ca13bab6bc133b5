"""Turns what happens in the engine into metrics, and into a timeline for benchmarks."""

from collections import Counter, deque

import msgspec

from minedraft.engine.metrics import definitions as names
from minedraft.engine.metrics.definitions import Metrics
from minedraft.engine.outputs.request import Request
from minedraft.protocol import DraftOutput, VerifyOutput
from minedraft.scheduling.scheduler import Scheduler
from minedraft.scheduling.step import DraftCall, Plan, VerifyCall


class StepTiming(msgspec.Struct, kw_only=True):
    """One engine step. Times are on the monotonic clock, and are 0 for a call that the step did not make."""

    started: float
    ended: float = 0.0
    mode: str = ""
    running: int = 0
    draft_started: float = 0.0
    draft_awaited: float = 0.0  # when the engine had nothing left to do but wait for it
    draft_ended: float = 0.0
    drafter_seconds: float = 0.0  # inside the worker
    drafter_tokens: int = 0
    drafter_prefill: bool = False
    verify_called: float = 0.0
    verify_returned: float = 0.0
    submitted: bool = False  # whether that call queued a pass
    # The pass whose output the step handled. It was queued by this step or by an earlier one.
    verifier_started: float = 0.0
    verifier_seconds: float = 0.0
    verifier_tokens: int = 0
    verifier_prefill: bool = False
    verified_batch: int = 0

    @property
    def prefill(self) -> bool:
        return self.verifier_prefill or self.drafter_prefill


class MetricsRecorder:
    def __init__(self, metrics: Metrics, keep_timeline: bool) -> None:
        self.metrics = metrics
        self.timeline: deque[StepTiming] = deque(maxlen=20_000 if keep_timeline else 0)

    def record_pass(self, call: VerifyCall, output: VerifyOutput, timing: StepTiming) -> None:
        metrics = self.metrics
        timing.verifier_started, timing.verifier_seconds = output.started, output.seconds
        timing.verifier_tokens, timing.verifier_prefill = call.num_tokens, call.has_prefill
        timing.verified_batch = call.batch_index
        metrics.add(names.BUSY, output.seconds, "verifier")
        metrics.add(names.COMPUTED, call.num_tokens, "verifier")
        metrics.observe(names.PASS_TOKENS, call.num_tokens)
        if not call.num_drafts:
            return
        rows = call.batch.rows
        accepted = [len(tokens) - 1 for row, tokens in zip(rows, output.tokens, strict=True) if row.num_drafts]
        metrics.add(names.DRAFTS, remaining := len(accepted))
        metrics.add(names.DRAFT_TOKENS, call.num_drafts)
        metrics.add(names.ACCEPTED, sum(accepted))
        metrics.add(names.SIBLINGS, sum([len(row.siblings) for row in rows]))
        metrics.add(names.SIBLINGS_ACCEPTED, len(output.sibling_rows))
        for position in range(max(row.num_drafts for row in rows)):
            remaining -= accepted.count(position)
            metrics.add(names.ACCEPTED_AT, remaining, str(position))

    def record_draft(self, call: DraftCall, output: DraftOutput, timing: StepTiming) -> None:
        timing.drafter_seconds, timing.drafter_tokens = output.seconds, call.num_tokens
        if self.timeline.maxlen:
            timing.drafter_prefill = any(row.end - row.num_drafts - row.start > 2 for row in call.command.rows)
        num_drafts = [len(row) for row in output.confidences if row]
        self.metrics.add(names.BUSY, output.seconds, "drafter")
        self.metrics.add(names.COMPUTED, timing.drafter_tokens + sum(num_drafts) - len(num_drafts), "drafter")
        self.metrics.add(names.DRAFTS_MADE, sum(num_drafts))

    def record_tokens(self, counts: list[tuple[float | None, int]], first: list[Request], now: float) -> None:
        """Records one pass's new tokens.

        `counts` has, for each choice that got any, the time of its previous token and how many it got. `first` are the
        requests that got their first token.
        """
        metrics = self.metrics
        # Most rows share their last token's time, so they are recorded together.
        for (last_time, count), rows in Counter(counts).items():
            metrics.add(names.GENERATION_TOKENS, count * rows)
            if last_time is not None:
                metrics.observe(names.INTER_TOKEN, now - last_time, rows)
                metrics.observe(names.OLD_INTER_TOKEN, (now - last_time) / count, rows)
        for request in first:
            metrics.add(names.PROMPT_TOKENS, len(request.prompt))
            metrics.observe(names.FIRST_TOKEN, now - request.arrival_time)

    def record_finished(self, request: Request, now: float) -> None:
        scheduled, first = request.scheduled_time or now, request.first_token_time or now
        lengths = [choice.output_length for choice in request.choices]
        max_tokens = request.choices[0].sequence.max_length - len(request.prompt)
        for family, value in (
            (names.LATENCY, now - request.arrival_time),
            (names.QUEUE_TIME, scheduled - request.arrival_time),
            (names.PREFILL_TIME, first - scheduled),
            (names.DECODE_TIME, now - first),
            (names.INFERENCE_TIME, now - scheduled),
            (names.TOKEN_TIME, (now - first) / max(1, max(lengths) - 1)),
            (names.REQUEST_PROMPT, len(request.prompt)),
            (names.REQUEST_OUTPUT, sum(lengths)),
            (names.REQUEST_LONGEST, max(lengths)),
            (names.REQUEST_MAX_TOKENS, 0 if request.parameters.max_tokens == 0 else max_tokens),
            (names.REQUEST_N, len(lengths)),
        ):
            self.metrics.observe(family, value)

    def record_step(self, plan: Plan, timing: StepTiming) -> None:
        self.metrics.add(names.STEPS, timing.submitted, timing.mode)
        self.metrics.set(names.DRAFT_LIMIT, 0 if timing.mode == "plain" else plan.k)
        waited = timing.draft_ended - timing.draft_awaited + timing.verify_returned - timing.verify_called
        self.metrics.add(names.LOOP_TIME, max(0.0, timing.ended - timing.started - waited))
        self.timeline.append(timing)

    def record_state_if_changed(self, scheduler: Scheduler) -> None:
        """Calls `record_state` if requests have started or ended, because the coming pass may be a long one."""
        recorded = self.metrics.get(names.RUNNING), self.metrics.get(names.WAITING)
        if recorded != (len(scheduler.running), len(scheduler.waiting)):
            self.record_state(scheduler)

    def record_state(self, scheduler: Scheduler) -> None:
        """Sets the gauges, and the counters that the scheduler keeps itself."""
        values, stats = self.metrics.values, scheduler.stats
        running, balance = len(scheduler.running), scheduler.batches.balance
        values[names.RUNNING, ""] = running
        values[names.WAITING, ""] = len(scheduler.waiting)
        values[names.BATCH_SIZE, "0"] = (running - balance) / 2
        values[names.BATCH_SIZE, "1"] = (running + balance) / 2
        values[names.PREEMPTIONS, ""] = stats.preemptions
        values[names.CACHE_QUERIES, ""] = stats.cache_queries
        values[names.CACHE_HITS, ""] = stats.cache_hits
        values[names.KV_USAGE, ""] = values[names.OLD_KV_USAGE, ""] = scheduler.cache.usage
        for worker, cache in (
            ("verifier", scheduler.cache),
            ("drafter", scheduler.drafter and scheduler.drafter.cache),
        ):
            if cache:
                pool = cache.pools[0]
                values[names.BLOCKS, worker] = pool.num_blocks
                values[names.BLOCKS_USED, worker] = pool.num_blocks - pool.num_available
                values[names.BLOCKS_CACHED, worker] = pool.num_cached
