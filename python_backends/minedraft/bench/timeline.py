"""Who did what when, from the engine's step timings."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from minedraft.bench.workload import Case
from minedraft.engine.recorder import StepTiming

LANES = ("verifier", "drafter", "orchestrator")


class Interval(NamedTuple):
    lane: str
    label: str
    start: float
    end: float
    tokens: int = 0


def intervals(steps: list[StepTiming]) -> Iterator[Interval]:
    for step in steps:
        yield Interval("orchestrator", "schedule", step.started, step.launched)
        for lane, end, tokens, batch, prefill in (
            ("verifier", step.verified, step.verifier_tokens, step.verified_batch, step.verifier_prefill),
            ("drafter", step.drafted, step.drafter_tokens, 1 - step.verified_batch, step.drafter_prefill),
        ):
            if tokens:
                label = "with prefill" if prefill else f"batch {batch}" if step.mode == "parallel" else "all requests"
                yield Interval(lane, label, step.launched, end, tokens)
        yield Interval("orchestrator", "commit", max(step.verified, step.drafted), step.ended)


def write_trace(timelines: Mapping[Case, list[StepTiming]], path: Path) -> None:
    """In the Trace Event format, which ui.perfetto.dev opens. Each case is a process that starts at 0."""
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
