"""Captures and replays CUDA graphs of functions that read and write only static buffers."""

from bisect import bisect_left
from collections.abc import Callable, Hashable, Sequence

import torch

from minedraft.errors import StartupError
from minedraft.runtime.cuda_graphs.host_guard import run_on_device_alone


def buckets(sizes: Sequence[int], max_size: int) -> list[int]:
    """The batch sizes to capture: those of `sizes` below `max_size`, and `max_size` unless it exceeds them all."""
    return sorted({min(size, max_size) for size in sizes})


def bucket_for(sizes: list[int], needed: int) -> int:
    """The smallest of the sorted `sizes` that holds `needed`."""
    return sizes[bisect_left(sizes, needed)]


class CudaGraphs:
    """A set of graphs by key. Without a GPU, a replay calls the function, so padding and buffers can run anywhere."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        if device.type == "cuda":
            # The graphs can share a memory pool: they run one at a time, and write results to buffers outside it.
            self._memory, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)
        self._replays: dict[Hashable, Callable[[], None]] = {}

    def __len__(self) -> int:
        return len(self._replays)

    def check(self, work: Callable[[], None]) -> None:
        """Raises HostWorkError if `work` cannot be captured."""
        if self._device.type != "cpu":
            work()  # warm up: libraries initialise on their first call
            run_on_device_alone(work, self._device)

    def capture(self, key: Hashable, work: Callable[[], None]) -> None:
        self._replays[key] = work
        if self._device.type == "cuda":
            work()  # compiles this shape's kernels
            graph = torch.cuda.CUDAGraph()
            # Other threads, such as NCCL's watchdog, may call CUDA meanwhile.
            try:
                with torch.cuda.graph(graph, self._memory, self._stream, capture_error_mode="thread_local"):
                    work()
            except RuntimeError as error:
                reason = str(error).splitlines()[0]
                raise StartupError(f"Cannot capture a CUDA graph ({reason}). Pass --enforce-eager.") from error
            self._replays[key] = graph.replay

    def replay(self, key: Hashable) -> None:
        self._replays[key]()

    def clear(self) -> None:
        """Destroys every graph."""
        self._replays.clear()
