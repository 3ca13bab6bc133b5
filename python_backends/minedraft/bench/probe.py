"""Reads the metrics, step timings and memory use of a server that the benchmark started."""

import contextlib
import json
import re
import time
from pathlib import Path

import msgspec

from minedraft.engine.control import Report
from minedraft.engine.metrics.definitions import FINISHED
from minedraft.errors import MineDraftError
from minedraft.launch.http import Scrape, read_url
from minedraft.launch.server import Server


class Probe:
    """Inspects and controls a running server."""

    def __init__(self, server: Server) -> None:
        self._server = server

    def control(self, **changes: object) -> Report:
        """Applies changes such as `mode` to the engine, and returns its report. Needs the `bench_controls` setting."""
        body = {"stream": False, "minedraft_control": json.dumps(changes)}
        answer = self._server.ask("models/orchestrator/generate", body)
        return msgspec.json.decode(json.loads(answer)["text_output"], type=Report)

    def scrape(self, finished: float = 0) -> Scrape:
        """Reads the metrics, waiting until they count `finished` choices, because they are published with a delay."""
        deadline = time.monotonic() + 30
        while (scrape := Scrape(read_url(f"{self._server.addresses.url('metrics')}/metrics"))).get(FINISHED) < finished:
            if time.monotonic() > deadline:
                raise MineDraftError("The server's metrics do not count the requests that it answered.")
            time.sleep(0.05)
        return scrape

    def reset_peak_memory(self) -> None:
        for process in self._server.processes().values():
            with contextlib.suppress(OSError):
                Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets VmHWM; see proc(5)

    def peak_memory(self) -> dict[str, int]:
        """The peak resident bytes of each server process since `reset_peak_memory`."""
        peaks = {}
        for name, process in self._server.processes().items():
            peak = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            peaks[name] = int(peak[1]) * 1024 if peak else process.memory_info().rss
        return peaks
