"""The choice of cores, on made-up copies of /sys/devices/system."""

import math

import pytest

from minedraft.topology import numa_nodes, only_node, rank_cores, worker_cores

ALL = tuple(range(16))


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{text}\n")


@pytest.fixture
def two_sockets(tmp_path):
    """Two nodes of four cores with two hardware threads each, and a node that has only memory."""
    for node, cores in enumerate(("0-3,8-11", "4-7,12-15", "")):
        write(tmp_path / f"node/node{node}/cpulist", cores)
    for core in ALL:
        write(tmp_path / f"cpu/cpu{core}/topology/thread_siblings_list", f"{core % 8},{core % 8 + 8}")
    return tmp_path


@pytest.mark.parametrize(
    ("allowed", "quota", "ranks", "expected"),
    [
        (ALL, math.inf, 1, ((0, 1, 2, 3), (4, 5, 6, 7))),
        (ALL, 5.5, 1, ((0, 1, 2, 3), (4,))),
        (ALL, 2, 1, ((0, 1), ())),
        (ALL, 0.5, 1, ((0,), ())),
        (ALL, math.inf, 2, (tuple(range(8)), ())),
        (ALL, 4, 2, ((0, 1, 4, 5), ())),
        ((3, 5, 13, 14), math.inf, 1, ((5, 14), (3,))),
        ((1, 9), math.inf, 1, ((1, 9), ())),
    ],
)
def test_a_worker_gets_physical_cores_of_one_node_within_the_quota(two_sockets, allowed, quota, ranks, expected):
    assert worker_cores(allowed, quota, ranks, two_sockets) == expected


@pytest.mark.parametrize(("cores", "node"), [((0, 1, 9), 0), ((4, 15), 1), ((3, 4), None)])
def test_cores_have_a_node_only_if_they_all_share_it(two_sockets, cores, node):
    assert only_node(cores, two_sockets) == node


def test_without_topology_files_every_core_is_used(tmp_path):
    assert numa_nodes(ALL, tmp_path) == [ALL]
    assert worker_cores(ALL, math.inf, 1, tmp_path) == (ALL, ())


def test_each_rank_gets_a_node_if_they_divide_evenly(two_sockets):
    cores = tuple(range(8))
    assert [rank_cores(cores, rank, 4, two_sockets) for rank in range(4)] == [cores[:4], cores[4:]] * 2
    assert rank_cores(cores, 0, 3, two_sockets) == cores
