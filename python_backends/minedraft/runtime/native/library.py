"""One worker's handle on the compiled kernels."""

import weakref

from minedraft.runtime.memory import Arena
from minedraft.runtime.native import abi
from minedraft.runtime.native.build import KernelsUnavailableError, build


class Library:
    """Its functions, a team of threads and memory for packed weights. For one thread at a time."""

    def __init__(self, instruction_set: str, threads: int) -> None:
        try:
            self.functions = abi.open_library(build(instruction_set))
        except OSError as error:
            raise KernelsUnavailableError(str(error)) from error
        self.lanes: int = self.functions.md_lanes()
        self.small_l1: bool = self.functions.md_l1_bytes() <= 32768
        self.team: int = self.functions.md_team_open(threads)
        self.arena = Arena()
        weakref.finalize(self, self.functions.md_team_close, self.team).atexit = False
