"""Slows or pauses the workers of a real server, so that no test depends on how fast they generate.

A signal cannot do this, because Triton treats a process that is stopped for a second as dead. Instead, a worker's
model.py gets a subclass that waits before each call, for as many seconds as a file says.

As a script, `gates.py FOLDER ARGUMENTS...` runs `minedraft ARGUMENTS...` with the gates whose files are in FOLDER.
"""

import contextlib
import math
import sys
from pathlib import Path
from unittest import mock

from minedraft.cli.main import main
from minedraft.launch import server

_GATED_MODEL = """
import time
from pathlib import Path

class TritonPythonModel(TritonPythonModel):
    def execute(self, requests):
        started = time.monotonic()
        while (delay := float(Path({delay_file!r}).read_text())) > time.monotonic() - started:
            if delay == float("inf"):
                Path({holding_file!r}).touch()
            time.sleep(0.002)
        return super().execute(requests)
"""


class Gate:
    """Delays the calls to one worker. Its blocks can be nested, and a change also applies to a waiting call."""

    def __init__(self, folder, worker):
        self.worker = worker
        self._delay_file, self._holding_file = Path(folder, f"{worker}.delay"), Path(folder, f"{worker}.holding")
        self._set_delay(0)

    @contextlib.contextmanager
    def slowed(self, seconds=0.05):
        """Makes every call take at least `seconds`."""
        before = self._delay_file.read_text()
        self._set_delay(seconds)
        try:
            yield
        finally:
            self._set_delay(before)

    def paused(self):
        """Holds every call until the block ends. The worker's watchdog sees this as a hang."""
        self._holding_file.unlink(missing_ok=True)
        return self.slowed(math.inf)

    def is_holding(self):
        """Whether a call has been held since the last `paused`."""
        return self._holding_file.exists()

    def install(self, repository):
        model = repository / self.worker / "1" / "model.py"
        if model.exists():
            gated = _GATED_MODEL.format(delay_file=str(self._delay_file), holding_file=str(self._holding_file))
            model.write_text(model.read_text() + gated)

    def _set_delay(self, seconds):
        new = self._delay_file.with_suffix(".new")
        new.write_text(str(seconds))
        new.replace(self._delay_file)  # atomic, so that the worker never reads half a number


def make_gates(folder):
    """The verifier's gate and the drafter's."""
    return Gate(folder, "verifier"), Gate(folder, "drafter")


def installing(gates):
    """Within this block, every repository that a `Server` writes gets the gates."""
    write_repository = server.write_repository

    def write_gated(deployment, folder, **options):
        write_repository(deployment, folder, **options)
        for gate in gates:
            gate.install(folder)

    return mock.patch.object(server, "write_repository", write_gated)


if __name__ == "__main__":
    with installing(make_gates(sys.argv[1])):
        sys.exit(main(sys.argv[2:]))
