"""Instruments the Triton models of a server that host_speed.py has started. Their model.py files import this.

It also works on release 7db1195, whose classes have other names, so that the two can be compared.
"""

import json
import mmap
import os
import threading
import time
from collections import deque
from pathlib import Path
from typing import Any

VERIFY_SECONDS = 0.005  # for a pass
DRAFT_SECONDS = 0.002  # for a whole round
FIRST_TOKEN, NUM_TOKENS = 40, 80  # the stand-in models cycle through these ids, which are printable characters


def pass_counters(folder: str) -> Any:
    """Returns counters that processes share: the verifier's passes, and those of them that had prefill."""
    with open(Path(folder, "passes"), "a+b") as file:
        file.truncate(16)
        return memoryview(mmap.mmap(file.fileno(), 16)).cast("q")


class TimedDevice:
    """Behaves like a GPU: launching returns at once, work runs back to back, and only an event waits for it."""

    def __init__(self, runner: Any) -> None:
        self._busy_until = 0.0
        for thread in os.listdir("/proc/self/task"):  # a CPU worker is pinned to its cores, and a GPU worker is not
            os.sched_setaffinity(int(thread), os.sched_getaffinity(os.getppid()))
        # The release has no events. It reads each pass's result back at once, so there a launch waits instead.
        self._has_events = hasattr(runner, "record_event")
        runner.record_event = lambda: _Event(max(time.monotonic(), self._busy_until))

    def launch(self, seconds: float) -> None:
        self._busy_until = max(time.monotonic(), self._busy_until) + seconds
        if not self._has_events:
            _Event(self._busy_until).wait()


class _Event:
    def __init__(self, moment: float) -> None:
        self.time = moment

    def wait(self, timeout: float | None = None) -> bool:
        left = self.time - time.monotonic()
        if left > 0:
            time.sleep(left if timeout is None else max(0.0, min(left, timeout)))
        return timeout is None or left <= timeout

    def seconds_since(self, earlier: "_Event") -> float:
        return self.time - earlier.time


def _logits_indices(context: Any) -> Any:
    return context.metadata.logits_indices if hasattr(context, "metadata") else context.layout.wanted


def _lookup_forward(runner: Any, wrong_every: int) -> Any:
    """Returns a forward pass that only looks up its logits. It is wrong after one token in `wrong_every`, if not 0."""
    import torch

    ids = torch.arange(runner.info.vocab_size)
    following = FIRST_TOKEN + (ids - FIRST_TOKEN + 1) % NUM_TOKENS
    if wrong_every:
        following[::wrong_every] = FIRST_TOKEN
    table = 10 * torch.nn.functional.one_hot(following, len(ids)).float()
    output_type = runner.forward.__call__.__annotations__["return"]
    return lambda tokens, context, _: output_type(
        table.index_select(0, tokens.index_select(0, _logits_indices(context)))
    )


def instrument_verifier(worker: Any, folder: str, timers: bool) -> None:
    runner, counters = worker.model, pass_counters(folder)
    device = TimedDevice(runner) if timers else None
    forward = _lookup_forward(runner, 0) if timers else runner.forward

    def counted(tokens: Any, context: Any, hidden_states: Any) -> Any:
        counters[0] += 1
        if tokens.numel() > _logits_indices(context).numel():
            counters[1] += 1
        output = forward(tokens, context, hidden_states)
        if device:
            device.launch(VERIFY_SECONDS)
        return output

    runner.forward = counted


def instrument_drafter(worker: Any, _folder: str, timers: bool) -> None:
    if not timers:
        return
    runner = (worker.proposer if hasattr(worker, "proposer") else worker.method).model
    device, forward, draft = TimedDevice(runner), _lookup_forward(runner, 7), worker.draft
    first_pass = [False]

    def timed_forward(tokens: Any, context: Any, hidden_states: Any) -> Any:
        if first_pass[0]:
            first_pass[0] = False
            device.launch(DRAFT_SECONDS)
        return forward(tokens, context, hidden_states)

    def timed_draft(*arguments: Any) -> Any:
        first_pass[0] = True
        return draft(*arguments)

    runner.forward, worker.draft = timed_forward, timed_draft


def watch(model: Any, name: str, folder: str) -> None:
    """Keeps a file with this process's id and the ids of its Python threads.

    While the file `no-histograms` exists, the orchestrator drops its histograms' observations.
    """

    def run() -> None:
        while True:
            threads = {thread.name: thread.native_id for thread in threading.enumerate()}
            Path(folder, f"{name}.new").write_text(json.dumps({"pid": os.getpid(), "threads": threads}))
            Path(folder, f"{name}.new").replace(Path(folder, f"{name}.json"))
            size = 0 if Path(folder, "no-histograms").exists() else 20_000
            if name == "orchestrator" and model._metrics.observations.maxlen != size:
                model._metrics.observations = deque(maxlen=size)
            time.sleep(0.5)

    threading.Thread(target=run, daemon=True).start()
