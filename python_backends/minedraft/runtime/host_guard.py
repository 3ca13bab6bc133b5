"""Finds what a CUDA graph cannot hold. Such work would stop the capture, or have its value frozen in the replay."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_aten = torch.ops.aten
_INDEXING = (_aten.index, _aten.index_put, _aten.index_put_)
_FROM_PYTHON = (torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor)
_BUILT = "a tensor is built from Python data"


class HostWorkError(Exception):
    """The text says which operation involves the host."""


class _Operators(TorchDispatchMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device = device

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.overloadpacket in (_aten.lift_fresh, _aten.lift_fresh_copy):
            raise HostWorkError(_BUILT)
        if func.overloadpacket in _INDEXING:
            reads_back = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            reads_back = bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags))
        if reads_back and kwargs.get("output_size") is None:
            raise HostWorkError(f"{func} reads a value back to the host")
        if self._elsewhere((args, kwargs)):
            raise HostWorkError(f"{func} has an operand on the host")
        # In inference mode a composite operator arrives whole, and may hide any of the above.
        with self:
            result = func.decompose(*args, **kwargs)
        return func(*args, **kwargs) if result is NotImplemented else result

    def _elsewhere(self, values: Any) -> bool:
        devices = (leaf.device if isinstance(leaf, torch.Tensor) else leaf for leaf in tree_leaves(values))
        return any(isinstance(device, torch.device) and device.type != self._device.type for device in devices)


class _Constructors(TorchFunctionMode):
    """On the meta device, these reach no operator that would give them away."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _FROM_PYTHON and not isinstance(args[func is torch.Tensor.new_tensor], torch.Tensor):
            raise HostWorkError(_BUILT)
        if func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(isinstance(index, list) for index in indices):
                raise HostWorkError(_BUILT)
        return func(*args, **(kwargs or {}))


def run_on_device_alone(work: Callable[[], object], device: torch.device) -> None:
    on_gpu = device.type == "cuda"
    if on_gpu:  # an operator may also wait for the device inside itself, as a fallback for older GPUs does
        torch.cuda.set_sync_debug_mode("error")
    try:
        with _Constructors(), _Operators(device):
            work()
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        raise HostWorkError("an operator waits for the device") from error
    finally:
        if on_gpu:
            torch.cuda.set_sync_debug_mode("default")
