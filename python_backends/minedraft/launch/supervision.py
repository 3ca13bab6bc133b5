"""What `serve` does once its server is ready: watch it, and at the end let its requests finish."""

import contextlib
import json
import time
from concurrent.futures import ThreadPoolExecutor, wait

from minedraft.engine import metrics as names
from minedraft.errors import MineDraftError
from minedraft.launch.http import Scrape, read_url
from minedraft.launch.server import Server
from minedraft.machine import is_alive

LOOK_SECONDS = 0.5
_FRONT_MODELS = ("orchestrator", "oneshot", "preprocess", "reloader")  # the workers are the orchestrator's to reload
_FLUSH_SECONDS = 0.5  # for the last responses to leave Triton, which cuts gRPC streams as it stops


class Supervisor:
    def __init__(self, server: Server, silent_seconds: float) -> None:
        self._server = server
        processes = server.processes()
        self._processes = {name: processes[name] for name in _FRONT_MODELS}
        self._most_silent_looks = silent_seconds / LOOK_SECONDS
        self._heartbeats, self._silent_looks = -1.0, 0

    def look(self) -> None:
        """Raises if only a restart can help. Triton itself would go on saying that all is well."""
        server = self._server
        server.check("stopped")
        if not is_alive(self._processes["reloader"]):
            self._replace_reloader()
        for name, process in self._processes.items():
            if not is_alive(process):
                raise server.failure(f"stopped: the process of its {name} has ended")
        self._silent_looks += 1
        broken = False
        with contextlib.suppress(OSError, MineDraftError):
            scrape = Scrape(read_url(f"{server.addresses.url('metrics')}/metrics", timeout=LOOK_SECONDS * 4))
            if (heartbeats := scrape.get(names.HEARTBEATS)) != self._heartbeats:
                self._heartbeats, self._silent_looks = heartbeats, 0
            broken = bool(scrape.get(names.BROKEN))
        if broken:
            time.sleep(_FLUSH_SECONDS)
            server.check("stopped")  # shows the reason
            raise server.failure("stopped: it can no longer generate")
        if self._silent_looks > self._most_silent_looks:
            raise server.failure("stopped: its orchestrator does not answer")

    def drain(self, grace_seconds: float) -> None:
        """Admits no more. Requests that outlast the grace period, or a further signal, get an error."""
        with ThreadPoolExecutor(2) as pool:
            drained = pool.submit(self._ask_to_drain, grace_seconds + 5)
            if grace_seconds:
                pool.submit(self._fail_readiness)
            deadline = time.monotonic() + grace_seconds
            try:
                while time.monotonic() < deadline and not wait([drained], min(LOOK_SECONDS, grace_seconds)).done:
                    self._server.check("stopped")
            except KeyboardInterrupt:
                pass
            if not drained.done():
                self._ask_to_drain(5, minedraft_abort=True)
        time.sleep(_FLUSH_SECONDS)
        self._server.check("stopped")

    def _ask_to_drain(self, timeout: float, **more: bool) -> None:
        with contextlib.suppress(OSError, MineDraftError):
            body = {"stream": False, "minedraft_drain": self._server.access.owner_key, **more}
            self._server.ask("models/orchestrator/generate", body, timeout)

    def _fail_readiness(self) -> None:
        """An older server is unready only while a model has failed to load, so the reloader is made to."""
        with contextlib.suppress(OSError, MineDraftError):
            config = json.loads(self._server.ask("models/reloader/config", None, 5))
            config["parameters"] = {"draining": {"string_value": "true"}}
            self._load_reloader({"parameters": {"config": json.dumps(config)}})

    def _replace_reloader(self) -> None:
        """On 2.51 a load that fails can crash the process that asked for it."""
        with contextlib.suppress(OSError, MineDraftError, KeyError):
            self._load_reloader({}, timeout=60)
            self._processes["reloader"] = self._server.processes()["reloader"]

    def _load_reloader(self, body: dict[str, object], timeout: float = 5) -> None:
        self._server.ask("repository/models/reloader/unload", {}, timeout)
        self._server.ask("repository/models/reloader/load", body, timeout)
