"""Host memory in huge pages, which avoid most TLB misses when weights are read sequentially."""

import contextlib
import ctypes
import gc
import math
import mmap

import torch

from minedraft.runtime import numa

_CHUNK_BYTES = 256 << 20


class Arena:
    """Allocates zeroed tensors consecutively from large mappings. A page uses memory only once it is touched.

    On a machine with several NUMA nodes, up to `local_bytes` get their memory at once, on the worker's node.
    """

    def __init__(self, local_bytes: float = math.inf) -> None:
        self._local_bytes = local_bytes
        self._free = torch.empty(0, dtype=torch.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._free):
            chunk = mmap.mmap(-1, max(size, _CHUNK_BYTES), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            with contextlib.suppress(OSError):  # a kernel without huge pages
                chunk.madvise(mmap.MADV_HUGEPAGE)
            self._free = torch.frombuffer(chunk, dtype=torch.uint8)
        taken, self._free = self._free[:size], self._free[-(-size // 64) * 64 :]
        if size <= self._local_bytes and numa.allocate_locally(taken):
            self._local_bytes -= size
        return taken.view(dtype).view(shape)


def release_freed_memory() -> None:
    """Returns memory that loading freed to the operating system."""
    gc.collect()
    with contextlib.suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)
