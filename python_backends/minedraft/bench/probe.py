"""Looks inside a server that the benchmark started: its metrics, its timeline and its memory."""

import contextlib
import json
import re
import time
from collections import defaultdict
from pathlib import Path

import msgspec
import psutil

from minedraft.engine.control import Report
from minedraft.engine.metrics import FINISHED, Family
from minedraft.errors import MineDraftError
from minedraft.launch.server import Server, read_url


class Scrape:
    """A metrics page."""

    def __init__(self, text: str) -> None:
        self.series: defaultdict[str, list[tuple[dict[str, str], float]]] = defaultdict(list)
        for name, labels, value in re.findall(r"^([\w:]+)(?:\{(.*)\})? (\S+)$", text, re.MULTILINE):
            self.series[name].append((dict(re.findall(r'(\w+)="([^"]*)"', labels)), float(value)))

    def get(self, family: Family, label: str | None = None) -> float:
        """One value of the family's label, or the sum of all."""
        return sum(value for labels, value in self.series[family.name] if label in (None, labels.get(family.label)))


class Probe:
    def __init__(self, server: Server) -> None:
        self._server = server

    def control(self, **changes: object) -> Report:
        body = {"stream": False, "minedraft_control": json.dumps(changes)}
        answer = read_url(f"{self._server.addresses.url('http')}/v2/models/orchestrator/generate", body)
        return msgspec.json.decode(json.loads(answer)["text_output"], type=Report)

    def scrape(self, finished: float = 0) -> Scrape:
        """Once `finished` choices have been counted, since metrics are published a moment late."""
        deadline = time.monotonic() + 30
        while (scrape := Scrape(read_url(f"{self._server.addresses.url('metrics')}/metrics"))).get(FINISHED) < finished:
            if time.monotonic() > deadline:
                raise MineDraftError("The server's metrics do not count the requests that it answered.")
            time.sleep(0.05)
        return scrape

    def processes(self) -> dict[str, psutil.Process]:
        """By model; the server itself is `tritonserver`."""
        found = {"tritonserver": psutil.Process(self._server.process.pid)}
        for child in found["tritonserver"].children(recursive=True):
            if model := re.search(r"/(\w+)/\d+/model\.py", " ".join(child.cmdline())):
                found[model[1]] = child
        return found

    def reset_peak_memory(self) -> None:
        for process in self.processes().values():
            with contextlib.suppress(OSError):
                Path(f"/proc/{process.pid}/clear_refs").write_text("5")

    def peak_memory(self) -> dict[str, int]:
        peaks = {}
        for name, process in self.processes().items():
            peak = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            peaks[name] = int(peak[1]) * 1024 if peak else process.memory_info().rss
        return peaks
