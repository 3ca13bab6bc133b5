"""Lets `minedraft bench` change the mode of a server that it started, and read its timeline and costs."""

from typing import Any

import msgspec

from minedraft.engine.core import Engine
from minedraft.engine.health import check_worker_pair
from minedraft.engine.metrics.recorder import StepTiming
from minedraft.errors import InvalidRequestError, StartupError
from minedraft.protocol import WorkerInfo
from minedraft.scheduling.planner.costs import CostProfile
from minedraft.settings import EngineSettings, parse_settings

_ADJUSTABLE = {"mode", "num_speculative_tokens", "extra_draft_tokens", "max_num_seqs"}


class Report(msgspec.Struct):
    timeline: list[StepTiming]  # since the last report
    verifier: WorkerInfo
    drafter: WorkerInfo | None
    verifier_costs: CostProfile
    drafter_costs: CostProfile
    acceptance: float


def apply_control(engine: Engine, changes: Any) -> Report:
    """Applies the changed settings and returns a report. Call it between steps."""
    planner = engine.planner
    if not planner.settings.bench_controls:
        raise InvalidRequestError("minedraft_control is off on this server")
    if not isinstance(changes, dict) or changes.keys() - _ADJUSTABLE:
        raise InvalidRequestError(f"minedraft_control takes a JSON object of {', '.join(sorted(_ADJUSTABLE))}")
    try:
        settings = parse_settings(EngineSettings, msgspec.structs.asdict(planner.settings) | changes)
        check_worker_pair(settings.mode, engine.verifier_info, engine.drafter_info)
    except StartupError as error:
        raise InvalidRequestError(str(error)) from None
    planner.settings = settings
    engine.scheduler.max_running = min(settings.max_num_seqs, engine.scheduler.max_tokens)
    timeline = list(engine.recorder.timeline)
    engine.recorder.timeline.clear()
    return Report(
        timeline,
        engine.verifier_info,
        engine.drafter_info,
        planner.verifier.profile,
        planner.drafter.profile,
        planner.acceptance.rate,
    )
