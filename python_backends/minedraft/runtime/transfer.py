"""Copies between the host and a device that do not wait for the work queued on it, and events to wait on later."""

import time
from array import array
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor

_POLL_SECONDS = 0.00005
_MAX_PAGEABLE_BYTES = 0 if torch.version.hip else 64 << 10  # CUDA queues a copy up to this size from any memory


def upload(values: ArrayLike, device: torch.device | None, dtype: DTypeLike = np.int32) -> Tensor:
    """Copies values to the device. On a CPU the result may share memory with them."""
    tensor = torch.from_numpy(np.ascontiguousarray(values, dtype))
    return tensor if device is None else to_device(tensor, device)


def upload_lists(device: torch.device, *lists: list[int]) -> Sequence[Tensor]:
    """Copies lists, which are not all empty, to the device in one transfer, as int32."""
    return to_device(pack_lists(*lists), device).split_with_sizes(list(map(len, lists)))


def pack_lists(*lists: list[int]) -> Tensor:
    """Concatenates lists, which are not all empty, into an int32 tensor on the host."""
    packed = array("i")
    for values in lists:
        packed.fromlist(values)
    return torch.frombuffer(packed, dtype=torch.int32)


def to_device(tensor: Tensor, device: torch.device, *, copy: bool = False) -> Tensor:
    """Like `tensor.to`, but a copy to a GPU is only queued. A host tensor may be changed as soon as this returns."""
    if device.type != "cuda":
        return tensor if tensor.device == device and not copy else tensor.to(device, copy=True)
    return _queueable(tensor).to(device, non_blocking=True, copy=copy)


def copy_into(target: Tensor, source: Tensor) -> None:
    """Like `to_device`, into an existing tensor."""
    target.copy_(_queueable(source) if target.is_cuda else source, non_blocking=target.is_cuda)


def _queueable(tensor: Tensor) -> Tensor:
    # A larger copy from pageable memory may wait for the whole stream. torch does not reuse pinned memory before the
    # queued copies from it have run.
    if tensor.is_cuda or tensor.nbytes <= _MAX_PAGEABLE_BYTES:
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)


def start_download(tensor: Tensor) -> Tensor:
    """Returns a host copy, which holds the values only once an event recorded after this call has completed."""
    if tensor.device.type != "cuda":
        return tensor.to("cpu", copy=True)
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor, non_blocking=True)


class DeviceEvent:
    """A point in a device's queue of work. A CPU has no queue, so there the event is complete at once."""

    def __init__(self) -> None:
        self.time = time.monotonic()  # it completes no earlier than this

    def wait(self, timeout: float | None = None) -> bool:
        """Waits for the device to reach this point. Returns False if it has not within `timeout` seconds."""
        return True

    def seconds_since(self, earlier: "DeviceEvent") -> float:
        """Returns the device's time between two completed events."""
        return self.time - earlier.time


class CudaEvent(DeviceEvent):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        # These two run far less Python than their counterparts in `torch.cuda`.
        self._event = torch.Event(device, enable_timing=True)
        self._event.record(torch.accelerator.current_stream(device.index))

    def wait(self, timeout: float | None = None) -> bool:
        if timeout is None:
            self._event.synchronize()
            return True
        deadline = time.monotonic() + timeout
        while not (done := self._event.query()) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        return bool(done)

    def seconds_since(self, earlier: DeviceEvent) -> float:
        assert isinstance(earlier, CudaEvent)
        return float(earlier._event.elapsed_time(self._event)) / 1000


class ComputeStream:
    """A GPU stream that is current within a `with` block, and first waits for the default stream's work.

    Blocks do not nest: afterwards the default stream is current. `torch.cuda.stream` would look up the previous stream,
    which delays every pass.
    """

    def __init__(self, device: torch.device) -> None:
        self.stream, self._default = torch.cuda.Stream(device), torch.cuda.default_stream(device)

    def __enter__(self) -> None:
        if not self._default.query():
            self.stream.wait_stream(self._default)
        torch.cuda.set_stream(self.stream)

    def __exit__(self, *_: object) -> None:
        torch.cuda.set_stream(self._default)
