"""What `minedraft bench` may ask of a server that it started, so that one server can run every mode."""

from typing import Any

import msgspec

from minedraft.engine.engine import Engine
from minedraft.engine.pairing import check_pair
from minedraft.engine.recorder import StepTiming
from minedraft.errors import InvalidRequestError, StartupError
from minedraft.protocol import WorkerInfo
from minedraft.scheduling.costs import CostProfile
from minedraft.settings import EngineSettings, validated

_ADJUSTABLE = {"mode", "num_speculative_tokens", "extra_draft_tokens", "max_num_seqs"}


class Report(msgspec.Struct):
    timeline: list[StepTiming]  # since the last report
    verifier: WorkerInfo
    drafter: WorkerInfo | None
    verifier_costs: CostProfile
    drafter_costs: CostProfile
    acceptance: float


def apply_control(engine: Engine, changes: Any) -> Report:
    """Runs between steps."""
    planner = engine.planner
    if not planner.settings.bench_controls:
        raise InvalidRequestError("minedraft_control is off on this server")
    if not isinstance(changes, dict) or changes.keys() - _ADJUSTABLE:
        raise InvalidRequestError(f"minedraft_control takes a JSON object of {', '.join(sorted(_ADJUSTABLE))}")
    try:
        settings = validated(EngineSettings, msgspec.structs.asdict(planner.settings) | changes)
        check_pair(settings.mode, engine.verifier_info, engine.drafter_info)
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
