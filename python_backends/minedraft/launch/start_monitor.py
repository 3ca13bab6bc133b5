"""Detects a start that will never end. Triton itself waits forever for a model whose process died early or froze."""

import contextlib
import os
import re
import signal
import time
from pathlib import Path

import psutil

from minedraft.machine import is_alive

STALL_SECONDS = 120
_SAMPLE_SECONDS = 1.0
# A process makes progress if it gains one of these between two samples. An idle one gains much less.
_CPU_SECONDS, _BYTES = 0.05, 1 << 20


def model_processes(candidates: list[psutil.Process]) -> dict[str, psutil.Process]:
    """The candidates that run a Python model, by model name."""
    found = {}
    for process in candidates:
        with contextlib.suppress(psutil.Error):
            if model := re.search(r"/([\w.-]+)/\d+/model\.py", " ".join(process.cmdline())):
                found[model[1]] = process
    return found


class StartMonitor:
    """Watches the processes of a server that is starting."""

    def __init__(self, pid: int) -> None:
        self._server = psutil.Process(pid)
        self._next_sample = 0.0
        self._names: dict[int, str] = {}
        self._dead: set[psutil.Process] = set()
        self._usage: dict[int, tuple[float, ...]] = {}
        self._idle_samples = 0  # counted and not timed, so that suspending the machine is no stall

    def problem(self) -> str | None:
        """Why the server will not become ready, or None. Call it often."""
        if time.monotonic() < self._next_sample:
            return None
        self._next_sample = time.monotonic() + _SAMPLE_SECONDS
        with contextlib.suppress(psutil.Error, OSError):  # a process ended meanwhile, so the next sample decides
            return self._dead_model() or self._stall()
        return None

    def _dead_model(self) -> str | None:
        children = self._server.children()
        self._names |= {process.pid: name for name, process in model_processes(children).items()}
        # Triton reaps a child that it expects to end, so that one is not dead in two samples.
        earlier, self._dead = self._dead, {child for child in children if not is_alive(child)}
        for process in earlier & self._dead:
            return f"the process of its {self._names.get(process.pid, 'Python model')} {_how_it_ended(process.pid)}"
        return None

    def _stall(self) -> str | None:
        earlier = self._usage
        self._usage = {each.pid: _usage(each) for each in (self._server, *self._server.children(recursive=True))}
        gains = (
            now - before
            for pid, usage in self._usage.items()
            for now, before in zip(usage, earlier.get(pid, usage), strict=True)
        )
        self._idle_samples = 0 if any(gain >= 1 for gain in gains) else self._idle_samples + 1
        if self._idle_samples * _SAMPLE_SECONDS < STALL_SECONDS:
            return None
        return f"none of its processes has computed or read anything for {STALL_SECONDS} s"


def _usage(process: psutil.Process) -> tuple[float, ...]:
    """CPU time, memory and file traffic so far, each in units that count as progress."""
    traffic = 0
    with contextlib.suppress(psutil.AccessDenied, AttributeError):  # not every kernel counts it
        counters = process.io_counters()
        traffic = counters.read_chars + counters.write_chars + counters.read_bytes
    return sum(process.cpu_times()[:4]) / _CPU_SECONDS, process.memory_info().rss / _BYTES, traffic / _BYTES


def _how_it_ended(zombie_pid: int) -> str:
    status = int(Path(f"/proc/{zombie_pid}/stat").read_bytes().split()[-1])  # the last field; see proc(5)
    code = os.waitstatus_to_exitcode(status)
    if code == -signal.SIGKILL:
        return "was killed, perhaps for lack of memory"
    return f"ended with status {code}" if code >= 0 else f"ended on signal {-code}"
