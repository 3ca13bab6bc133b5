"""Loads the compiled kernels for one worker."""

import weakref

from minedraft.runtime.backends.cpu import abi
from minedraft.runtime.backends.cpu.build import KernelsUnavailableError, load
from minedraft.runtime.memory import Arena

# The reason and the remedy for each result of md_start_amx.
_AMX_PROBLEMS = {
    1: ("the system refuses this process the use of AMX", "Use Linux 5.16 or later, outside a sandbox that hides AMX."),
    2: ("this CPU's AMX sums differ from the expected ones", "Set MINEDRAFT_KERNELS=avx512_vnni to skip the check."),
}


class Library:
    """The loaded kernels, their thread pool, and the memory for packed weights. Not thread-safe."""

    def __init__(self, instruction_set: str, threads: int) -> None:
        self.functions = abi.declare_functions(load(instruction_set))
        if hasattr(self.functions, "md_start_amx") and (problem := self.functions.md_start_amx()):
            raise KernelsUnavailableError(*_AMX_PROBLEMS[problem])
        self.lanes: int = self.functions.md_lanes()
        self.small_l1: bool = self.functions.md_l1_bytes() <= 32768
        self.thread_pool: int = self.functions.md_thread_pool_create(threads)
        self.arena = Arena()
        weakref.finalize(self, self.functions.md_thread_pool_destroy, self.thread_pool).atexit = False
