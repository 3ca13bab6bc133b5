"""The JSON report, and how a part writes its results to it."""

import contextlib
import json
import platform
import subprocess
import traceback
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Literal

import msgspec

from gpu_checks import ROOT
from minedraft.errors import MineDraftError

Figures = dict[str, float]


class Machine(msgspec.Struct):
    gpus: list[str]
    mps: bool  # whether two processes' kernels can overlap on the first GPU
    cpu: str
    versions: dict[str, str]
    tritonserver_path: str | None  # None for the bundled one


class PartResult(msgspec.Struct):
    status: Literal["passed", "failed", "timed out", "interrupted", "skipped"] = "failed"
    seconds: float = 0.0
    figures: dict[str, Figures] = {}  # by measurement
    errors: dict[str, str] = {}  # by test or measurement
    notes: list[str] = []


class Report(msgspec.Struct):
    machine: Machine
    models: str
    parts: dict[str, PartResult] = {}

    @classmethod
    def read(cls, path: Path) -> "Report":
        try:
            return msgspec.json.decode(path.read_bytes(), type=cls)
        except msgspec.DecodeError as error:
            raise MineDraftError(f"'{path}' is not a report of this check: {error}") from None

    @classmethod
    def continuing(cls, path: Path, machine: Machine, models: str) -> "Report":
        """The report at `path` if there is one, so that parts can be run one at a time."""
        report = cls.read(path) if path.exists() else cls(machine, models)
        if (report.machine, report.models) != (machine, models):
            raise MineDraftError(f"'{path}' is of another machine, version or model. Name a new file with --report.")
        return report


def save(result: Report | PartResult, path: Path) -> None:
    partial = path.with_name(f"{path.name}.partial")
    partial.write_bytes(msgspec.json.format(msgspec.json.encode(result)))
    partial.replace(path)


class Recorder:
    """Saves each of a part's results at once, so that a crash or a time limit loses none."""

    def __init__(self, path: Path) -> None:
        self.result, self._path = PartResult(), path

    def figures(self, name: str, **figures: float) -> None:
        self.result.figures[name] = figures
        save(self.result, self._path)

    def error(self, name: str, text: str) -> None:
        self.result.errors[name] = text[-4000:]
        save(self.result, self._path)

    def note(self, text: str) -> None:
        print(text, flush=True)
        self.result.notes.append(text)
        save(self.result, self._path)

    @contextlib.contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        """Records an exception in the block as an error, and lets the part go on."""
        print(f"-- {name}", flush=True)
        try:
            yield
        except Exception:
            traceback.print_exc()
            self.error(name, traceback.format_exc())


def describe_machine(tritonserver: str | None) -> Machine:
    import torch

    from minedraft.bench.runner import describe_machine as describe_cpu
    from minedraft.launch.installation import find_installation
    from minedraft.runtime.gpu_driver import runs_processes_concurrently

    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    versions = {"MineDraft": source_version(), "Python": platform.python_version(), "torch": str(torch.__version__)}
    versions |= {name: version(name) for name in ("triton", "transformers", "numpy")}
    binary = str(find_installation(tritonserver).binary) if tritonserver else None
    return Machine(gpus, bool(gpus) and runs_processes_concurrently(0), describe_cpu(), versions, binary)


def source_version() -> str:
    """The commit of the checkout, or of the one that the bundle was made from."""
    if (manifest := ROOT / "bundle.json").exists():
        return str(json.loads(manifest.read_bytes())["commit"])
    return subprocess.check_output(["git", "describe", "--always", "--dirty"], cwd=ROOT, text=True).strip()
