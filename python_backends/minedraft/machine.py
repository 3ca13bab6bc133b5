"""Device names, and the CPU cores, memory and files that this process may use."""

import contextlib
import ctypes
import hashlib
import math
import os
import re
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import psutil

from minedraft.errors import StartupError

CGROUP_ROOT = Path("/sys/fs/cgroup")
LINK_FOLDER_VARIABLE = "MINEDRAFT_LINK_FOLDER"  # where `openable_path` puts its links, if not in the temporary folder


@dataclass(frozen=True)
class Device:
    """A device such as `cpu`, `cpu:0-5`, `cuda:0` or `cuda:0,1`.

    The indices are CPU cores or GPUs. A CPU device without indices means all cores.
    """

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
        """Whether the two devices share a core or a GPU."""
        if self.kind != other.kind:
            return False
        return not self.indices or not other.indices or not set(self.indices).isdisjoint(other.indices)


def allowed_cores() -> tuple[int, ...]:
    """The cores in this process's CPU affinity mask."""
    if not hasattr(os, "sched_getaffinity"):  # not Linux, where only the client's commands and `export` work
        return tuple(range(os.cpu_count() or 1))
    return tuple(sorted(os.sched_getaffinity(0)))


def _read_cgroup_files(root: Path, name: str) -> list[list[str]]:
    """Reads the control file `name` of this process's cgroup and of each ancestor, split into words."""
    folders = [root]
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            if line.startswith("0::"):
                group = Path(line[3:].lstrip("/"))
                folders += [root / folder for folder in (group, *group.parents) if folder.name]
    found = []
    for folder in folders:
        with contextlib.suppress(OSError):
            found.append((folder / name).read_text().split())
    return found


def cpu_limit(root: Path = CGROUP_ROOT) -> float:
    """A container's CPU quota in cores (cgroup v2 or v1), or infinity."""
    quotas = _read_cgroup_files(root, "cpu.max")
    v1_quotas, v1_periods = (_read_cgroup_files(root, f"cpu/cpu.cfs_{name}_us") for name in ("quota", "period"))
    quotas += [quota + period for quota, period in zip(v1_quotas, v1_periods, strict=False)]
    return min((int(quota) / int(period) for quota, period in quotas if quota.isdigit()), default=math.inf)


def thread_count(cores: tuple[int, ...], root: Path = CGROUP_ROOT) -> int:
    """The number of compute threads for these cores: one per physical core, capped by the CPU quota."""
    physical = set()
    for core in cores:
        siblings = Path(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list")
        physical.add(siblings.read_text() if siblings.exists() else str(core))
    return max(1, int(min(len(physical), cpu_limit(root))))


def check_cores(device: Device) -> None:
    """Raises if the device names a core that this process may not use."""
    allowed = allowed_cores()
    if missing := set(device.indices) - set(allowed):
        raise StartupError(
            f"There is no core {min(missing)} for '{device}'. This machine offers {Device('cpu', allowed)}."
        )


def check_ranks(device: Device, ranks: int) -> None:
    """Raises unless a CUDA device names one GPU for each tensor-parallel rank."""
    if device.kind == "cuda" and len(device.indices) != ranks:
        raise StartupError(
            f"A tensor-parallel size of {ranks} needs that many GPUs, and '{device}' names {len(device.indices)}."
        )


def pin_to_cores(cores: tuple[int, ...]) -> None:
    """Pins every thread of this process to these cores. Threads started later inherit the affinity."""
    for thread in psutil.Process().threads():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cores)


def run_queue_seconds() -> float:
    """Returns how long this process's threads have waited for a core, or 0 if the kernel does not count that."""
    nanoseconds = 0
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with contextlib.suppress(OSError):  # the thread has ended
            nanoseconds += int(path.read_text().split()[1])
    return nanoseconds / 1e9


def available_memory(root: Path = CGROUP_ROOT) -> int:
    """Bytes that can still be allocated, within a container's limit."""
    free_bytes = [psutil.virtual_memory().available]
    for limit_file, stat_file, used_key in (
        ("memory.max", "memory.stat", "anon"),
        ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
    ):
        for (limit,), stat in zip(
            _read_cgroup_files(root, limit_file), _read_cgroup_files(root, stat_file), strict=False
        ):
            if limit.isdigit() and used_key in stat:
                free_bytes.append(int(limit) - int(stat[stat.index(used_key) + 1]))
    return max(0, min(free_bytes))


def gigabytes(count: float) -> str:
    return f"{count / 1e9:.1f} GB"


def is_alive(process: psutil.Process) -> bool:
    """Whether the process is running. A zombie is not: Triton does not reap a dead model's process."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
    except OSError:  # such as too many open files, which says nothing about that process
        return True


def anonymous_file(name: str) -> int:
    """Opens a new file that exists only in memory (memfd), and returns its descriptor."""
    # conda's Python is built for an old glibc, and so has no os.memfd_create. 1 is MFD_CLOEXEC.
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), 1)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def openable_path(path: Path) -> Path:
    """`path`, or a link to it if this Python cannot encode its letters. That of Triton's models encodes only ASCII.

    The link's name depends only on `path`, so every process of a server gets the same one, also after a reload.
    """
    if str(path).isascii() or sys.getfilesystemencoding() != "ascii":
        return path
    target = str(path).encode("utf-8", "surrogateescape")
    folder = os.environ.get(LINK_FOLDER_VARIABLE) or tempfile.gettempdir()
    link = Path(folder, f"minedraft-{os.getuid()}-{hashlib.sha256(target).hexdigest()[:16]}")
    with contextlib.suppress(OSError):
        with contextlib.suppress(FileExistsError):
            os.symlink(target, link)
        if folder.isascii() and link.lstat().st_uid == os.getuid() and os.readlink(bytes(link)) == target:
            return link
    raise StartupError(
        f"Triton's Python cannot open '{path}', which is not ASCII, nor link it as '{link}'. Set TMPDIR."
    )
