"""One worker's handle on the native kernels."""

import os
import weakref

from minedraft.errors import StartupError
from minedraft.runtime.memory import Arena
from minedraft.runtime.native import abi
from minedraft.runtime.native.build import INSTRUCTION_SETS, KernelsUnavailableError, build, supported_instruction_sets


class Kernels:
    """The library, a team of threads and memory for packed weights. For one thread at a time."""

    def __init__(self, instruction_set: str, threads: int) -> None:
        try:
            self.library = abi.open_library(build(instruction_set))
        except OSError as error:
            raise KernelsUnavailableError(str(error)) from error
        self.instruction_set = instruction_set
        self.lanes: int = self.library.md_lanes()
        self.team: int = self.library.md_team_open(threads)
        self.arena = Arena()
        weakref.finalize(self, self.library.md_team_close, self.team).atexit = False


def best_kernels(threads: int) -> Kernels:
    """The fastest that this CPU and its compiler allow, or those that MINEDRAFT_KERNELS names."""
    supported = supported_instruction_sets()
    wanted = os.environ.get("MINEDRAFT_KERNELS", "")
    if wanted == "torch":
        raise KernelsUnavailableError("MINEDRAFT_KERNELS=torch")
    if wanted and wanted not in supported:
        problem = "this CPU lacks those instructions" if wanted in INSTRUCTION_SETS else "choose avx512, avx2 or torch"
        raise StartupError(f"MINEDRAFT_KERNELS={wanted}: {problem}.")
    failure = KernelsUnavailableError("this CPU has neither AVX-512 nor AVX2")
    for name in [wanted] if wanted else [name for name in supported if not name.endswith("emulated")]:
        try:
            return Kernels(name, threads)
        except KernelsUnavailableError as error:
            failure = error
    raise failure
