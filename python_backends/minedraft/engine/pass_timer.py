"""Times the workers' calls for the planner, and predicts when the verifier's pass in flight will end."""

from collections import deque
from dataclasses import dataclass

from minedraft.engine.health import call_timeout
from minedraft.protocol import VerifyOutput
from minedraft.scheduling.planner.costs import Work
from minedraft.scheduling.planner.planner import Planner

# The next pass is scheduled this long before the pass in flight should end: a fixed time, and a share of that pass.
MIN_LEAD_SECONDS = 0.02
_LEAD_SHARE = 0.15


@dataclass(slots=True)
class _Pass:
    work: Work
    expected_seconds: float
    schedule_next_at: float = 0.0
    draft: tuple[Work, float, float] | None = None  # the draft call that ran during it: its work, start and end


class PassTimer:
    """Follows the passes in flight, oldest first."""

    def __init__(self, planner: Planner) -> None:
        self.min_lead = MIN_LEAD_SECONDS
        self._planner = planner
        self._passes: deque[_Pass] = deque()

    def submitted(self, work: Work) -> None:
        self._passes.append(_Pass(work, self._planner.verifier.profile.seconds(work)))

    def discarded(self) -> None:
        self._passes.pop()

    def began(self, now: float) -> None:
        """Records that the newest pass began at about `now`."""
        newest = self._passes[-1]
        newest.schedule_next_at = now + newest.expected_seconds * (1 - _LEAD_SHARE) - self.min_lead

    def take_delay(self, now: float) -> float:
        """Returns how long to put off scheduling the next pass, once for each pass in flight.

        During a long pass the delay lets new requests join the next one, and costs the verifier nothing.
        """
        if not self._passes:
            return 0.0
        delay, self._passes[0].schedule_next_at = self._passes[0].schedule_next_at - now, 0.0
        return max(0.0, delay)

    def timeout(self) -> float:
        """Returns the seconds after which the passes in flight are very late."""
        return call_timeout(self._planner.verifier.profile, sum([each.expected_seconds for each in self._passes]))

    def drafted(self, work: Work, started: float, ended: float) -> None:
        if self._passes:  # the overlap is known only when the pass returns
            self._passes[0].draft = work, started, ended
        else:
            self._planner.drafter.observe(work, ended - started, 0.0)

    def collected(self, output: VerifyOutput) -> None:
        oldest, overlap = self._passes.popleft(), 0.0
        if oldest.draft:
            work, started, ended = oldest.draft
            overlap = max(0.0, min(ended, output.started + output.seconds) - max(started, output.started))
            self._planner.drafter.observe(work, ended - started, overlap / (ended - started))
        self._planner.verifier.observe(oldest.work, output.seconds, overlap / output.seconds)

    def clear(self) -> None:
        self._passes.clear()
