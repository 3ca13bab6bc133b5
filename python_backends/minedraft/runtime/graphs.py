"""CUDA graphs of functions that read and write only static buffers."""

from collections.abc import Callable, Hashable, Sequence

import torch

from minedraft.errors import StartupError
from minedraft.runtime.host_guard import run_on_device_alone


def buckets(sizes: Sequence[int], most: int) -> list[int]:
    """Those of the ascending `sizes` that are needed to pad anything up to `most`, as far as they go."""
    return sorted({min(size, most) for size in sizes})


class Graphs:
    """Without a GPU the function itself stands in for its graph, so the same buffers and padding run anywhere."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        if device.type == "cuda":
            # One pool is safe, since results go to buffers outside it and graphs run one at a time.
            self._memory, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)
        self._replays: dict[Hashable, Callable[[], None]] = {}

    def __len__(self) -> int:
        return len(self._replays)

    def check(self, work: Callable[[], None]) -> None:
        """Raises HostWorkError if a graph cannot hold `work`."""
        if self._device.type != "cpu":
            work()  # libraries set themselves up at their first call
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
