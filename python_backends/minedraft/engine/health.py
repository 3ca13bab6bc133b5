"""Whether a worker is up, whether two workers suit each other, and how long a call may take."""

from collections.abc import Callable
from dataclasses import dataclass

from minedraft.errors import StartupError
from minedraft.protocol import WorkerInfo
from minedraft.scheduling.planner.costs import CostProfile
from minedraft.settings import check_mode

_TIMEOUT_FACTOR = 10

# Called with a lost worker's name and the cause. Whoever reloads it then calls `Engine.restore` or `Engine.give_up`.
LossListener = Callable[[str, Exception], None]


@dataclass
class WorkerHealth:
    info: WorkerInfo
    loss: Exception | None = None  # None while the worker is up
    failed: bool = False  # it is down, and will not be reloaded
    request_at_fault: bool = False  # its recent failures were traced to one request


def call_timeout(costs: CostProfile, expected_seconds: float) -> float:
    """Returns the seconds after which a call is very late. This grows with its size: a long prefill is not a hang."""
    return _TIMEOUT_FACTOR * costs.slowdown * expected_seconds


def is_same_model(before: WorkerInfo, after: WorkerInfo) -> bool:
    """Returns whether a reloaded worker can replace the old one. Its cache and context may differ with free memory."""
    fields = ("folder", "vocab_size", "block_size", "hidden_state_spec", "method")
    return all(getattr(before, name) == getattr(after, name) for name in fields)


def check_worker_pair(mode: str, verifier: WorkerInfo, drafter: WorkerInfo | None) -> None:
    """Raises unless the two workers and the mode go together. A hand-edited model repository can get that wrong."""
    if drafter is None or not drafter.hidden_state_spec:
        return
    check_mode(mode, drafter.method)
    if verifier.hidden_state_spec != drafter.hidden_state_spec:
        raise StartupError(
            "The verifier does not send the hidden states that the drafter takes: "
            "each needs the other's settings as `partner`. Use `minedraft export`."
        )
    if verifier.block_size != drafter.block_size:
        raise StartupError(f"A {drafter.method} drafter needs the verifier's block_size, {verifier.block_size}.")
