"""Turns the engine's step timings into a timeline of the two workers and the orchestrator."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from minedraft.bench.workload import Case
from minedraft.engine.metrics.recorder import StepTiming

LANES = ("verifier", "drafter", "orchestrator")


class Interval(NamedTuple):
    lane: str
    label: str
    start: float
    end: float
    tokens: int = 0


def intervals(steps: list[StepTiming]) -> Iterator[Interval]:
    """Yields each worker's calls, and the orchestrator's work between the calls that it waits for."""
    for step in steps:
        for lane, start, seconds, tokens, prefill in (
            ("verifier", step.verifier_started, step.verifier_seconds, step.verifier_tokens, step.verifier_prefill),
            (
                "drafter",
                step.draft_started,
                step.draft_ended - step.draft_started,
                step.drafter_tokens,
                step.drafter_prefill,
            ),
        ):
            if tokens:
                # The drafter had the other batch while this step's pass ran.
                batch = step.verified_batch if lane == "verifier" else 1 - step.verified_batch
                label = "with prefill" if prefill else f"batch {batch}" if step.mode == "parallel" else "all requests"
                yield Interval(lane, label, start, start + seconds, tokens)
        if step.verify_called:
            yield Interval("orchestrator", "schedule", step.started, step.verify_called)
        yield Interval("orchestrator", "commit", step.verify_returned or step.started, step.draft_awaited or step.ended)


def write_trace(timelines: Mapping[Case, list[StepTiming]], path: Path) -> None:
    """Writes the Trace Event format, which ui.perfetto.dev opens. Each case is a process that starts at 0."""
    events: list[dict[str, object]] = []
    for process, (case, steps) in enumerate(timelines.items(), 1):
        events.append(
            {"ph": "M", "pid": process, "name": "process_name", "args": {"name": f"{case.engine}, load {case.load}"}}
        )
        events += (
            {"ph": "M", "pid": process, "tid": thread, "name": "thread_name", "args": {"name": lane}}
            for thread, lane in enumerate(LANES, 1)
        )
        events += (
            {
                "ph": "X",
                "pid": process,
                "tid": LANES.index(each.lane) + 1,
                "name": each.label,
                "ts": (each.start - steps[0].started) * 1e6,
                "dur": (each.end - each.start) * 1e6,
                "args": {"tokens": each.tokens},
            }
            for each in intervals(steps)
        )
    path.write_text(json.dumps({"traceEvents": events}))
