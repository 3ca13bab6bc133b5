"""Devices, and the cores and memory that this process may use."""

import contextlib
import math
import os
import re
from dataclasses import dataclass
from pathlib import Path

import psutil

from minedraft.errors import StartupError

CGROUP_ROOT = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Device:
    """`cpu`, `cpu:0-5`, `cuda:0` or `cuda:0,1`. The indices are cores or GPUs; a CPU with none has every core."""

    kind: str
    indices: tuple[int, ...] = ()

    @classmethod
    def parse(cls, text: str) -> "Device":
        part = r"\d{1,4}(?:-\d{1,4})?"
        match = re.fullmatch(rf"(cpu|cuda)(?::({part}(?:,{part})*))?", text.strip())
        if not match:
            raise StartupError(f"'{text}' is not a device. Write cpu, cpu:0, cpu:0-5, cuda:0 or cuda:0,1.")
        kind, spans = match.groups()
        indices: set[int] = set()
        for span in spans.split(",") if spans else ():
            first, _, last = span.partition("-")
            if int(last or first) < int(first):
                raise StartupError(f"The range {span} in device '{text}' runs backwards.")
            indices.update(range(int(first), int(last or first) + 1))
        return cls(kind, tuple(sorted(indices)) or ((0,) if kind == "cuda" else ()))

    def __str__(self) -> str:
        return f"{self.kind}:{','.join(map(str, self.indices))}" if self.indices else self.kind

    def overlaps(self, other: "Device") -> bool:
        if self.kind != other.kind:
            return False
        return not self.indices or not other.indices or not set(self.indices).isdisjoint(other.indices)


def allowed_cores() -> tuple[int, ...]:
    if not hasattr(os, "sched_getaffinity"):  # not Linux, where only the client's commands and `export` work
        return tuple(range(os.cpu_count() or 1))
    return tuple(sorted(os.sched_getaffinity(0)))


def _cgroup_words(root: Path, name: str) -> list[list[str]]:
    """The control file `name` of this process's group and of each group above it."""
    folders = [root]
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            if line.startswith("0::"):
                own = Path(line[3:].lstrip("/"))
                folders += [root / folder for folder in (own, *own.parents) if folder.name]
    found = []
    for folder in folders:
        with contextlib.suppress(OSError):
            found.append((folder / name).read_text().split())
    return found


def cpu_limit(root: Path = CGROUP_ROOT) -> float:
    """A container's CPU quota in cores (cgroup v2 or v1), or infinity."""
    quotas = _cgroup_words(root, "cpu.max")
    old_quotas, old_periods = (_cgroup_words(root, f"cpu/cpu.cfs_{name}_us") for name in ("quota", "period"))
    quotas += [quota + period for quota, period in zip(old_quotas, old_periods, strict=False)]
    return min((int(quota) / int(period) for quota, period in quotas if quota.isdigit()), default=math.inf)


def thread_count(cores: tuple[int, ...], root: Path = CGROUP_ROOT) -> int:
    """One thread for each physical core, within the quota: more would only be throttled."""
    physical = set()
    for core in cores:
        siblings = Path(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list")
        physical.add(siblings.read_text() if siblings.exists() else str(core))
    return max(1, int(min(len(physical), cpu_limit(root))))


def check_cores(device: Device) -> None:
    allowed = allowed_cores()
    if missing := set(device.indices) - set(allowed):
        raise StartupError(
            f"There is no core {min(missing)} for '{device}'. This machine offers {Device('cpu', allowed)}."
        )


def check_ranks(device: Device, ranks: int) -> None:
    if device.kind == "cuda" and len(device.indices) != ranks:
        raise StartupError(
            f"A tensor-parallel size of {ranks} needs that many GPUs, and '{device}' names {len(device.indices)}."
        )


def keep_to_cores(cores: tuple[int, ...]) -> None:
    """Pins every thread of this process; later threads inherit it."""
    for thread in psutil.Process().threads():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cores)


def available_memory(root: Path = CGROUP_ROOT) -> int:
    """Bytes that can still be allocated, within a container's limit."""
    room = [psutil.virtual_memory().available]
    for limit_file, stat_file, used_key in (
        ("memory.max", "memory.stat", "anon"),
        ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
    ):
        for (limit,), stat in zip(_cgroup_words(root, limit_file), _cgroup_words(root, stat_file), strict=False):
            if limit.isdigit() and used_key in stat:
                room.append(int(limit) - int(stat[stat.index(used_key) + 1]))
    return max(0, min(room))


def gigabytes(count: float) -> str:
    return f"{count / 1e9:.1f} GB"


def is_alive(process: psutil.Process) -> bool:
    """Triton leaves a dead model's process a zombie."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
