"""Allocates memory on the NUMA node that a worker is pinned to.

Linux prefers the node of the thread that first writes a page. But it takes another node's free memory before it evicts
any page cache, and reading a checkpoint fills the worker's node with page cache. Only MPOL_BIND makes it evict that.
"""

import ctypes
import functools
import logging
import mmap
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from minedraft import machine, topology

logger = logging.getLogger(__name__)

# glibc has no functions for these system calls. The numbers are x86-64's.
_SET_MEMPOLICY, _GET_MEMPOLICY = 238, 239
_MPOL_DEFAULT, _MPOL_BIND = 0, 2
_MAX_NODES = 1024
# A bound allocation that finds its node full kills the process, so this share of a node is never asked for.
_RESERVED_SHARE = 0.1


def allocate_locally(data: Tensor) -> bool:
    """Gives these unwritten bytes their pages now, on this thread's node. Returns whether it did.

    It does nothing on a machine with one node, for a thread that may run on several, or if the node lacks room.
    """
    node = topology.only_node(machine.allowed_cores(), topology.SYSTEM_ROOT)
    if node is None or platform.machine() != "x86_64":
        return False
    available, total = topology.node_memory(node, topology.SYSTEM_ROOT)
    if len(data) >= available - _RESERVED_SHARE * total:
        return False
    with bound_to(node) as bound:
        if bound:
            data.numpy()[:: mmap.PAGESIZE] = 0  # torch would write from other threads, which are not bound
    return bound


@contextmanager
def bound_to(node: int) -> Iterator[bool]:
    """Binds this thread's new pages to `node`, and yields whether it could. A policy from `numactl` is kept."""
    policy, nodes = ctypes.c_int(), (1 << node).to_bytes(_MAX_NODES // 8, "little")
    bound = (
        _system_call(_GET_MEMPOLICY, ctypes.byref(policy), None, 0, None, 0)
        and policy.value == _MPOL_DEFAULT
        and _system_call(_SET_MEMPOLICY, _MPOL_BIND, nodes, _MAX_NODES)
    )
    try:
        yield bound
    finally:
        if bound:
            _system_call(_SET_MEMPOLICY, _MPOL_DEFAULT, None, 0)


def _system_call(*arguments: object) -> bool:
    words = (ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    if failed := ctypes.CDLL(None, use_errno=True).syscall(*words):
        _warn_once(os.strerror(ctypes.get_errno()))
    return not failed


@functools.cache
def _warn_once(reason: str) -> None:
    logger.warning(
        "WARNING: weights may be on another NUMA node than their threads, because memory cannot be bound to a node: "
        "%s. In a container, add the SYS_NICE capability, and allow it the memory of its cores' node.",
        reason,
    )
