"""Supervises a running server for `minedraft serve`: detects fatal faults, and drains requests at shutdown."""

import contextlib
import errno
import time
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

from minedraft.engine.metrics import definitions as names
from minedraft.errors import MineDraftError
from minedraft.launch.http import Scrape, read_url
from minedraft.launch.server import Server
from minedraft.machine import is_alive
from minedraft.serving import compat

POLL_SECONDS = 0.5
_FRONT_MODELS = ("orchestrator", "oneshot", "preprocess", "reloader")  # the orchestrator supervises the workers
_FLUSH_SECONDS = 0.5  # lets the last responses leave Triton, which cuts gRPC streams when it stops


class Supervisor:
    """Call `poll` every `POLL_SECONDS`. An orchestrator with no heartbeat for `silent_seconds` counts as hung."""

    def __init__(self, server: Server, silent_seconds: float) -> None:
        self._server = server
        processes = server.processes()
        self._processes = {name: processes[server.model(name)] for name in _FRONT_MODELS}
        self._max_silent_polls = silent_seconds / POLL_SECONDS
        self._heartbeats, self._silent_polls = -1.0, 0

    def poll(self) -> None:
        """Raises `StartupError` on a fault that needs a restart. Triton's health routes can miss such faults."""
        server = self._server
        server.check("stopped")
        if not is_alive(self._processes["reloader"]):
            self._replace_reloader()
        for name, process in self._processes.items():
            if not is_alive(process):
                raise server.failure(f"stopped: the process of its {name} has ended")
        fatal = False
        try:
            scrape = Scrape(read_url(f"{server.addresses.url('metrics')}/metrics", timeout=POLL_SECONDS * 4))
        except (OSError, MineDraftError) as error:
            self._silent_polls += not _is_out_of_descriptors(error)  # then the server was never asked
        else:
            heartbeats, fatal = scrape.get(names.HEARTBEATS), bool(scrape.get(names.BROKEN))
            self._silent_polls = self._silent_polls + 1 if heartbeats == self._heartbeats else 0
            self._heartbeats = heartbeats
        if fatal:
            time.sleep(_FLUSH_SECONDS)
            server.check("stopped")  # reports the log line that gives the reason
            raise server.failure("stopped: it can no longer generate")
        if self._silent_polls > self._max_silent_polls:
            raise server.failure("stopped: its orchestrator does not answer")

    def drain(self, grace_seconds: float) -> None:
        """Stops admitting requests and waits for the open ones. Aborts them after `grace_seconds` or another signal."""
        with ThreadPoolExecutor(2) as pool:
            drained = pool.submit(self._request_drain, grace_seconds + 5)
            if grace_seconds:
                pool.submit(self._clear_readiness)
            deadline = time.monotonic() + grace_seconds
            try:
                while time.monotonic() < deadline and not wait([drained], min(POLL_SECONDS, grace_seconds)).done:
                    self._server.check("stopped")
            except KeyboardInterrupt:
                pass
            if not drained.done():
                self._request_drain(5, minedraft_abort=True)
        time.sleep(_FLUSH_SECONDS)
        self._server.check("stopped")

    def _request_drain(self, timeout: float, **more: bool) -> None:
        with contextlib.suppress(OSError, MineDraftError):
            body = {"stream": False, "minedraft_drain": self._server.access.owner_key, **more}
            self._server.ask(f"models/{self._server.model()}/generate", body, timeout)

    def _clear_readiness(self) -> None:
        with contextlib.suppress(OSError, MineDraftError):
            server = self._server
            compat.clear_readiness(server.process.pid, partial(server.ask, timeout=5), server.model("reloader"))

    def _replace_reloader(self) -> None:
        """Loads the reloader again after it has died, as it can when the verifier fails to load."""
        name = self._server.model("reloader")
        with contextlib.suppress(OSError, MineDraftError, KeyError):
            for action in ("unload", "load"):
                self._server.ask(f"repository/models/{name}/{action}", {}, timeout=60)
            self._processes["reloader"] = self._server.processes()[name]


def _is_out_of_descriptors(error: Exception) -> bool:
    cause = getattr(error, "reason", error)  # urllib wraps the socket's error
    return getattr(cause, "errno", None) in (errno.EMFILE, errno.ENFILE)
