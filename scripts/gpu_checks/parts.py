"""The parts of the check, most telling first. Each runs in a process of its own, under a time limit."""

import contextlib
import os
import pkgutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import msgspec

from gpu_checks import ROOT
from gpu_checks.options import Options
from gpu_checks.report import PartResult, Recorder, Report, save

# Just under 8 and 15 minutes, which leaves time to start and to report.
PART_SECONDS, TOTAL_SECONDS = 465, 870


class Part(NamedTuple):
    function: str  # takes `Options` and a `Recorder`
    summary: str
    seconds: int  # what it is expected to take on an H100 with 16 cores; the earlier parts must leave it this time
    gpus: int = 1  # with fewer, it runs only when it is named
    default: bool = True


PARTS = {
    "kernels": Part("gpu_checks.tests:kernels", "the kernels' values against torch's", 60),
    "bits": Part("gpu_checks.tests:bits", "equal logits in any batch, in bfloat16", 45),
    "engine": Part("gpu_checks.tests:engine", "CUDA graphs, streams, heads and the engine's exactness", 50),
    "server": Part(
        "gpu_checks.tests:server", "Triton with KIND_GPU and DLPack; cancellation, reloads and shutdown", 100
    ),
    "ranks": Part("gpu_checks.tests:ranks", "NCCL: sharding, the order of sums, a lost rank (two GPUs)", 45, gpus=2),
    "exactness": Part("gpu_checks.exactness:run", "equal logprobs with and without speculation, at full size", 60),
    "speed": Part(
        "gpu_checks.speed:targets", "the card's limits; decoding, prefill and an EAGLE-3 round through the server", 90
    ),
    "baseline": Part("gpu_checks.baseline:run", "transformers with a static cache and torch.compile", 140),
    "parallel": Part(
        "gpu_checks.arrivals:run", "parallel against sequential and peers, with p99 times (two GPUs)", 150, gpus=2
    ),
    "options": Part(
        "gpu_checks.speed:alternatives", "the speed with --no-batch-invariant, and with --transport host", 90
    ),
    "attention": Part(
        "gpu_checks.attention:run", "the attention kernel against torch's, and against the card's limits", 25
    ),
    "linear": Part("gpu_checks.linear:run", "the batch-invariant matrix product against cuBLAS", 25),
    "profile": Part("gpu_checks.kernel_profile:run", "the kernels that take most of a pass", 40),
    "tensor-parallel": Part(
        "gpu_checks.speed:tensor_parallel", "decoding on two ranks (only when named)", 80, default=False
    ),
}


def time_limit(own: int, later: int, left: float) -> float:
    """A part's limit, given its expected seconds, those of the parts after it, and the seconds left for all."""
    return min(PART_SECONDS, max(left - later, left * own / (own + later)))


def run_parts(named: list[str], options: Options, report: Report, path: Path, scratch: Path) -> list[PartResult]:
    """Runs the named parts, or by default all that suit the machine. Saves `report` to `path` after each."""
    names = [name for name in PARTS if name in named] or _default_parts(options, report)
    save(report, path)
    deadline = time.monotonic() + TOTAL_SECONDS
    for index, name in enumerate(names):
        later = sum(PARTS[each].seconds for each in names[index + 1 :])
        limit = None if options.rehearsal else time_limit(PARTS[name].seconds, later, deadline - time.monotonic())
        print(f"\n== {name}: {PARTS[name].summary}", flush=True)
        results = scratch / f"{name}.json"
        try:
            report.parts[name] = run_part(PARTS[name].function, options, results, limit)
        except KeyboardInterrupt:
            report.parts[name] = msgspec.json.decode(results.read_bytes(), type=PartResult)
            report.parts[name].status = "interrupted"
            raise
        finally:
            save(report, path)
    return [report.parts[name] for name in names]


def _default_parts(options: Options, report: Report) -> list[str]:
    if options.rehearsal:
        return list(PARTS)
    for name, part in PARTS.items():
        if part.gpus > options.gpus:
            report.parts.setdefault(name, PartResult("skipped", notes=[f"It needs {part.gpus} GPUs."]))
    return [name for name, part in PARTS.items() if part.default and part.gpus <= options.gpus]


def run_part(function: str, options: Options, results: Path, limit: float | None) -> PartResult:
    """Runs `function` in a new process, and returns what it recorded before it ended or was killed."""
    started = time.monotonic()
    save(PartResult(), results)
    command = [sys.executable, "-m", "gpu_checks.parts", function, msgspec.json.encode(options).decode(), str(results)]
    process = subprocess.Popen(command, cwd=ROOT, stdin=subprocess.DEVNULL, start_new_session=True)
    try:
        status = process.wait(limit)
    except subprocess.TimeoutExpired:
        status = None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # a server that it started then stops by itself
        process.wait()
    result = msgspec.json.decode(results.read_bytes(), type=PartResult)
    if status:
        result.errors["process"] = f"It ended with status {status}."
    result.status = "timed out" if status is None else "failed" if result.errors else "passed"
    result.seconds = time.monotonic() - started
    return result


def _main(function: str, options: str, results: str) -> None:
    recorder = Recorder(Path(results))
    with recorder.attempt(function):
        pkgutil.resolve_name(function)(msgspec.json.decode(options, type=Options), recorder)


if __name__ == "__main__":
    _main(*sys.argv[1:])
