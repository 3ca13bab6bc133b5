"""Reads the machine's NUMA nodes and physical cores, and chooses the cores that workers should use."""

import functools
from pathlib import Path

from minedraft.machine import Device

SYSTEM_ROOT = Path("/sys/devices/system")

Cores = tuple[int, ...]


def numa_nodes(cores: Cores, root: Path = SYSTEM_ROOT) -> list[Cores]:
    """Groups `cores` by NUMA node, the largest group first. Without that information they are one group."""
    nodes = (_read_list(path).intersection(cores) for path in root.glob("node/node*/cpulist"))
    groups = [tuple(sorted(node)) for node in nodes if node]
    return sorted(groups, key=lambda group: (-len(group), group)) or [cores]


@functools.cache
def only_node(cores: Cores, root: Path = SYSTEM_ROOT) -> int | None:
    """The node that has all of `cores`, or None. A machine with a single node gives None too."""
    lists = list(root.glob("node/node*/cpulist"))
    found = (int(path.parent.name.removeprefix("node")) for path in lists if _read_list(path).issuperset(cores))
    return next(found, None) if len(lists) > 1 else None


def node_memory(node: int, root: Path = SYSTEM_ROOT) -> tuple[int, int]:
    """The bytes of a node that are free or hold page cache, and its total bytes."""
    lines = map(str.split, (root / f"node/node{node}/meminfo").read_text().splitlines())
    sizes = {words[2]: 1024 * int(words[3]) for words in lines if words}  # such as `Node 0 MemFree: 1024 kB`
    return sizes["MemFree:"] + sizes["Active(file):"] + sizes["Inactive(file):"], sizes["MemTotal:"]


def worker_cores(allowed: Cores, quota: float, ranks: int = 1, root: Path = SYSTEM_ROOT) -> tuple[Cores, Cores]:
    """Returns the cores for the verifier's `ranks`, a node for each, and the spare cores of one more node.

    They name each physical core once, and together stay within the CPU quota.
    """
    nodes = [_physical_cores(node, root) for node in numa_nodes(allowed, root)]
    if sum(map(len, nodes)) == 1:  # its two hardware threads can still run two workers
        nodes = [allowed]
    budget, used = max(1, int(min(len(allowed), quota))), nodes[:ranks]
    own = tuple(sorted(core for node in used for core in node[: max(1, budget // len(used))]))
    return own, (nodes[ranks][: max(0, budget - len(own))] if len(nodes) > ranks else ())


def rank_cores(cores: Cores, rank: int, ranks: int, root: Path = SYSTEM_ROOT) -> Cores:
    """The cores of a tensor-parallel rank: those on one node, if the ranks divide evenly between the nodes."""
    nodes = numa_nodes(cores, root)
    return cores if ranks % len(nodes) else nodes[rank % len(nodes)]


def _physical_cores(cores: Cores, root: Path) -> Cores:
    """Keeps the first hardware thread of each physical core."""

    def siblings(core: int) -> set[int]:
        return _read_list(root / f"cpu/cpu{core}/topology/thread_siblings_list") | {core}

    return tuple(core for core in cores if core == min(siblings(core).intersection(cores)))


def _read_list(path: Path) -> set[int]:
    """Reads a list such as `0-3,8-11`. A node that has only memory has an empty one."""
    text = path.read_text().strip() if path.exists() else ""
    return set(Device.parse(f"cpu:{text}").indices) if text else set()
