"""What the engine knows of a worker's health, and how long it waits for a call."""

from collections.abc import Callable
from dataclasses import dataclass

from minedraft.protocol import Batch, WorkerInfo
from minedraft.scheduling.costs import CostProfile, Work

_PATIENCE = 10  # times a call's usual length

# Called with the worker's name and the cause. Whoever reloads it then calls `Engine.restore` or `Engine.give_up`.
LossListener = Callable[[str, Exception], None]


@dataclass
class Standing:
    info: WorkerInfo
    loss: Exception | None = None  # None while it is up
    hopeless: bool = False  # no reload is coming


def patience(costs: CostProfile, batch: Batch, drafting: bool) -> float:
    """Seconds after which a call is very late, given its size; a long prefill is not a hang."""
    picks = [row.picks for row in batch.rows] if drafting else []
    return _PATIENCE * costs.slowdown * costs.seconds(Work.of(batch, picks, costs.block))


def same_model(before: WorkerInfo, after: WorkerInfo) -> bool:
    """A reload may find more or less memory, so the pool and the context may differ."""
    return all(
        getattr(before, name) == getattr(after, name)
        for name in ("folder", "vocab_size", "block_size", "needs", "method")
    )
