"""Memory placement, with real system calls. A made-up topology adds a second node to this machine's node 0."""

import ctypes
import logging
import mmap
import platform
from pathlib import Path

import pytest
import torch

from minedraft import machine, topology
from minedraft.runtime import numa
from minedraft.runtime.memory import Arena

MB = 1 << 20


@pytest.fixture(autouse=True)
def can_bind():
    if platform.machine() != "x86_64":
        pytest.skip("needs x86-64")
    with numa.bound_to(0) as bound:
        if not bound:
            pytest.skip("this process may not bind its memory")


@pytest.fixture
def make_nodes(tmp_path, monkeypatch):
    """Returns a function that describes a machine whose nodes have 1,000 MB each. The first has all the cores."""

    def make(nodes=(0, 1), free=10, page_cache=800):
        sizes = {"MemTotal": 1000, "MemFree": free, "Active(file)": page_cache // 2, "Inactive(file)": page_cache // 2}
        for node in nodes:
            folder = tmp_path / f"node/node{node}"
            folder.mkdir(parents=True)
            (folder / "cpulist").write_text(",".join(map(str, machine.allowed_cores())) * (node == nodes[0]) + "\n")
            lines = (f"Node {node} {name}:  {size * 1024} kB\n" for name, size in sizes.items())
            (folder / "meminfo").write_text("".join(lines) + f"Node {node} HugePages_Total:     0\n")
        monkeypatch.setattr(topology, "SYSTEM_ROOT", tmp_path)

    return make


def policy():
    return Path("/proc/thread-self/numa_maps").read_text().split()[1]


def is_resident(tensor):
    pages = (ctypes.c_ubyte * (tensor.nbytes // mmap.PAGESIZE))()
    assert ctypes.CDLL(None).mincore(ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.nbytes), pages) == 0
    return all(page & 1 for page in pages)


def allocate(arena, megabytes=8):
    return arena.zeros((megabytes * MB,), torch.uint8)


def test_a_thread_is_bound_only_inside_the_block():
    with pytest.raises(KeyError), numa.bound_to(0):
        assert policy() == "bind:0"
        raise KeyError
    assert policy() == "default"


def test_an_earlier_policy_stays_in_force():
    with numa.bound_to(0):
        with numa.bound_to(0) as bound:
            assert not bound
        assert policy() == "bind:0"


def test_a_node_that_is_full_of_page_cache_gets_the_tensor_at_once(make_nodes):
    make_nodes()
    tensor = allocate(Arena(), 32)
    assert is_resident(tensor) and not tensor.any() and policy() == "default"


@pytest.mark.parametrize("options", [{"nodes": (0,)}, {"free": 105, "page_cache": 0}], ids=["one node", "no room"])
def test_otherwise_pages_wait_for_their_first_use(make_nodes, options):
    make_nodes(**options)
    assert not is_resident(allocate(Arena()))


def test_an_arena_takes_no_more_than_its_limit_at_once(make_nodes):
    make_nodes()
    arena = Arena(local_bytes=20 * MB)
    assert [is_resident(allocate(arena)) for _ in range(3)] == [True, True, False]


def test_a_refusal_gives_one_warning_and_ordinary_memory(make_nodes, caplog):
    make_nodes(nodes=(1000, 0))  # the kernel knows no such node
    numa._warn_once.cache_clear()
    with caplog.at_level(logging.WARNING):
        tensors = [allocate(Arena()) for _ in range(2)]
    (warning,) = caplog.messages
    assert "Invalid argument" in warning and "SYS_NICE" in warning
    assert not any(map(is_resident, tensors))
