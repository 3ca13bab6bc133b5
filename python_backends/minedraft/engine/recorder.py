"""Turns what happens in the engine into metrics, and into a timeline for benchmarks."""

from collections import deque

import msgspec

from minedraft.engine import metrics as names
from minedraft.engine.metrics import Metrics
from minedraft.engine.request import Choice, Request
from minedraft.protocol import Proposal, Verdict
from minedraft.scheduling.scheduler import Scheduler
from minedraft.scheduling.step import Call, Plan, Step


class StepTiming(msgspec.Struct):
    """Seconds on the monotonic clock. The calls start at `launched`; an absent call ends there too."""

    mode: str
    started: float
    launched: float
    verified: float = 0.0
    drafted: float = 0.0
    ended: float = 0.0
    verifier_seconds: float = 0.0  # inside the worker
    drafter_seconds: float = 0.0
    verifier_tokens: int = 0
    drafter_tokens: int = 0
    verifier_prefill: bool = False
    drafter_prefill: bool = False
    verified_batch: int = 0
    running: int = 0

    @property
    def prefill(self) -> bool:
        return self.verifier_prefill or self.drafter_prefill


class Recorder:
    def __init__(self, metrics: Metrics, keep_timeline: bool) -> None:
        self.metrics = metrics
        self.timeline: deque[StepTiming] = deque(maxlen=20_000 if keep_timeline else 0)

    def verdict(self, call: Call, verdict: Verdict) -> None:
        metrics = self.metrics
        tokens = call.tokens
        metrics.add(names.BUSY, verdict.seconds, "verifier")
        metrics.add(names.COMPUTED, tokens, "verifier")
        metrics.observe(names.PASS_TOKENS, tokens)
        accepted = [len(own) - 1 for row, own in zip(call.batch.rows, verdict.tokens, strict=True) if row.num_drafts]
        metrics.add(names.DRAFTS, len(accepted))
        metrics.add(names.DRAFT_TOKENS, sum(row.num_drafts for row in call.batch.rows))
        metrics.add(names.ACCEPTED, sum(accepted))
        for position in range(max(row.num_drafts for row in call.batch.rows)):
            metrics.add(names.ACCEPTED_AT, sum(count > position for count in accepted), str(position))

    def proposal(self, call: Call, proposal: Proposal) -> None:
        made = [len(row) for row in proposal.confidences if row]
        self.metrics.add(names.BUSY, proposal.seconds, "drafter")
        self.metrics.add(names.COMPUTED, call.tokens + sum(made) - len(made), "drafter")
        self.metrics.add(names.DRAFTS_MADE, sum(made))

    def tokens(self, choice: Choice, count: int, now: float) -> None:
        request = choice.request
        self.metrics.add(names.GENERATION_TOKENS, count)
        if request.first_token_time is None:
            request.first_token_time = now
            self.metrics.add(names.PROMPT_TOKENS, len(request.prompt))
            self.metrics.observe(names.FIRST_TOKEN, now - request.arrival_time)
        if choice.last_token_time is not None:
            self.metrics.observe(names.INTER_TOKEN, now - choice.last_token_time)
            self.metrics.observe(names.OLD_INTER_TOKEN, (now - choice.last_token_time) / count)
        choice.last_token_time = now

    def finished(self, request: Request, now: float) -> None:
        scheduled, first = request.scheduled_time or now, request.first_token_time or now
        lengths = [choice.output_length for choice in request.choices]
        sequence = request.choices[0].sequence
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
            (names.REQUEST_MAX_TOKENS, sequence.max_length - sequence.prompt_length),
            (names.REQUEST_N, len(lengths)),
        ):
            self.metrics.observe(family, value)

    def step(self, plan: Plan, step: Step, timing: StepTiming) -> None:
        self.metrics.add(names.STEPS, 1, step.mode.value)
        self.metrics.set(names.DRAFT_LIMIT, 0 if step.mode.value == "plain" else plan.k)
        waited = max(timing.verified, timing.drafted) - timing.launched
        self.metrics.add(names.LOOP_TIME, timing.ended - timing.started - waited)
        if self.timeline.maxlen:
            timing.verifier_tokens = step.verify.tokens if step.verify else 0
            timing.drafter_tokens = step.draft.tokens if step.draft else 0
            timing.verifier_prefill, timing.drafter_prefill = (
                call is not None and any(len(row.tokens) > 2 for row in call.batch.rows)
                for call in (step.verify, step.draft)
            )
            self.timeline.append(timing)

    def state(self, scheduler: Scheduler) -> None:
        metrics = self.metrics
        running, balance = len(scheduler.running), scheduler.batches.balance
        metrics.set(names.RUNNING, running)
        metrics.set(names.WAITING, len(scheduler.waiting))
        metrics.set(names.BATCH_SIZE, (running - balance) / 2, "0")
        metrics.set(names.BATCH_SIZE, (running + balance) / 2, "1")
        metrics.set(names.PREEMPTIONS, scheduler.totals.preemptions)
        metrics.set(names.CACHE_QUERIES, scheduler.totals.cache_queries)
        metrics.set(names.CACHE_HITS, scheduler.totals.cache_hits)
        for family in (names.KV_USAGE, names.OLD_KV_USAGE):
            metrics.set(family, 1 - scheduler.pool.available / scheduler.pool.num_blocks)
        for worker, pool in (("verifier", scheduler.pool), ("drafter", scheduler.drafting and scheduler.drafting.pool)):
            if pool:
                metrics.set(names.BLOCKS, pool.num_blocks, worker)
                metrics.set(names.BLOCKS_USED, pool.num_blocks - pool.available, worker)
                metrics.set(names.BLOCKS_CACHED, pool.cached, worker)
