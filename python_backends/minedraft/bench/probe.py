"""Looks inside a server that the benchmark started: its metrics, its timeline and its memory."""

import contextlib
import json
import re
import time
from pathlib import Path

import msgspec

from minedraft.engine.control import Report
from minedraft.engine.metrics import FINISHED
from minedraft.errors import MineDraftError
from minedraft.launch.http import Scrape, read_url
from minedraft.launch.server import Server


class Probe:
    def __init__(self, server: Server) -> None:
        self._server = server

    def control(self, **changes: object) -> Report:
        body = {"stream": False, "minedraft_control": json.dumps(changes)}
        answer = self._server.ask("models/orchestrator/generate", body)
        return msgspec.json.decode(json.loads(answer)["text_output"], type=Report)

    def scrape(self, finished: float = 0) -> Scrape:
        """Once `finished` choices have been counted, since metrics are published a moment late."""
        deadline = time.monotonic() + 30
        while (scrape := Scrape(read_url(f"{self._server.addresses.url('metrics')}/metrics"))).get(FINISHED) < finished:
            if time.monotonic() > deadline:
                raise MineDraftError("The server's metrics do not count the requests that it answered.")
            time.sleep(0.05)
        return scrape

    def reset_peak_memory(self) -> None:
        for process in self._server.processes().values():
            with contextlib.suppress(OSError):
                Path(f"/proc/{process.pid}/clear_refs").write_text("5")

    def peak_memory(self) -> dict[str, int]:
        peaks = {}
        for name, process in self._server.processes().items():
            peak = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            peaks[name] = int(peak[1]) * 1024 if peak else process.memory_info().rss
        return peaks
