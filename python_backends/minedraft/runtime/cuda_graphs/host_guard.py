"""Detects operations that involve the host. They make a CUDA graph capture fail, or are frozen in its replays."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_aten = torch.ops.aten
_INDEXING = (_aten.index, _aten.index_put, _aten.index_put_)
_FROM_PYTHON = (torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor)
_FROM_PYTHON_MESSAGE = "a tensor is built from Python data"


class HostWorkError(Exception):
    """An operation involves the host, so it cannot be captured. The message says which."""


class _OperatorGuard(TorchDispatchMode):
    """Rejects operators that read a value back or have an operand on another device."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device = device

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.overloadpacket in (_aten.lift_fresh, _aten.lift_fresh_copy):
            raise HostWorkError(_FROM_PYTHON_MESSAGE)
        if func.overloadpacket in _INDEXING:
            reads_back = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            reads_back = bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags))
        if reads_back and kwargs.get("output_size") is None:
            raise HostWorkError(f"{func} reads a value back to the host")
        if self._on_another_device((args, kwargs)):
            raise HostWorkError(f"{func} has an operand on the host")
        # Inference mode does not decompose composite operators, whose parts may do any of the above.
        with self:
            result = func.decompose(*args, **kwargs)
        return func(*args, **kwargs) if result is NotImplemented else result

    def _on_another_device(self, values: Any) -> bool:
        devices = (leaf.device if isinstance(leaf, torch.Tensor) else leaf for leaf in tree_leaves(values))
        return any(isinstance(device, torch.device) and device.type != self._device.type for device in devices)


class _ConstructorGuard(TorchFunctionMode):
    """Rejects tensors built from Python data, which reach no operator on the meta device."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _FROM_PYTHON and not isinstance(args[func is torch.Tensor.new_tensor], torch.Tensor):
            raise HostWorkError(_FROM_PYTHON_MESSAGE)
        if func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(isinstance(index, list) for index in indices):
                raise HostWorkError(_FROM_PYTHON_MESSAGE)
        return func(*args, **(kwargs or {}))


def run_on_device_alone(work: Callable[[], object], device: torch.device) -> None:
    """Runs `work`, and raises HostWorkError if any of it involves the host."""
    on_gpu = device.type == "cuda"
    if on_gpu:  # an operator may also synchronise internally, as some fallbacks for older GPUs do
        torch.cuda.set_sync_debug_mode("error")
    try:
        with _ConstructorGuard(), _OperatorGuard(device):
            work()
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        raise HostWorkError("an operator waits for the device") from error
    finally:
        if on_gpu:
            torch.cuda.set_sync_debug_mode("default")
