"""Puts a backend's fused kernels into a loaded model: our own layers, and the norms and routers of transformers'."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from minedraft.runtime.backends.base import Backend, FusedOps
from minedraft.runtime.backends.linear import DenseLinearMethod

Model = TypeVar("Model", bound=nn.Module)


class FusedModule(nn.Module):
    """A module that runs `fused` kernels once `use_fused_ops` has set them. Until then it supports autograd."""

    fused: FusedOps | None = None

    def add_and_norm(self, norm: nn.Module, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns `norm(x + residual)`, and that sum."""
        if residual is None:
            return norm(x), x
        if self.fused and isinstance(norm, nn.RMSNorm) and norm.eps is not None:
            return self.fused.add_rms_norm(x, residual, norm.weight, norm.eps)
        total = residual + x
        return norm(total), total


def use_fused_ops(model: Model, backend: Backend) -> Model:
    """Modifies `model` to run on the backend's fused kernels, if it has any, and returns it."""
    if backend.fused is None:
        return model
    for module in model.modules():
        kind = type(module)
        if isinstance(module, FusedModule):
            module.fused = backend.fused
        elif "RMSNorm" in kind.__name__ and (arguments := _rms_norm_arguments(module)):
            module.forward = partial(backend.fused.rms_norm, **arguments)
        elif kind.__module__.startswith("transformers") and kind.__name__.endswith(("Norm", "Router", "Gate")):
            module.forward = partial(_LinearMethodMode(backend.dense_linear).run, module.forward)
        elif hasattr(module, "set_experts_implementation"):
            _use_grouped_experts(module)
    return model


def _use_grouped_experts(model: Any) -> None:
    # "auto" chooses by the number of tokens. For few it copies an expert for each token, which a graph would replay.
    if model.config._experts_implementation == "auto":
        model.set_experts_implementation("grouped_mm")


def _rms_norm_arguments(norm: nn.Module) -> dict[str, Any] | None:
    """The arguments with which `FusedOps.rms_norm` computes this module, or None if it cannot.

    Families scale by `weight` or by `1 + weight`, and only their code says which. So this runs it on made-up values.
    """
    epsilon, weight = getattr(norm, "variance_epsilon", getattr(norm, "eps", None)), getattr(norm, "weight", None)
    if epsilon is None or len(inspect.signature(norm.forward).parameters) != 1:
        return None
    if norm.state_dict().keys() - {"weight"} or (weight is not None and weight.ndim != 1):
        return None
    x = torch.linspace(1, 3, 8 if weight is None else len(weight))
    scale = torch.ones_like(x) if weight is None else x.flip(0)
    output = torch.func.functional_call(norm, {} if weight is None else {"weight": scale}, x[None])
    for offset in (0.0, 1.0):
        if torch.allclose(output, functional.rms_norm(x, [len(x)], scale + offset, epsilon), rtol=1e-4):
            return {"weight": weight, "epsilon": epsilon, "offset": offset}
    return None


class _LinearMethodMode(TorchFunctionMode):
    """Computes a module's own matrix products and row means with `method`. torch's depend on the number of rows."""

    def __init__(self, method: DenseLinearMethod) -> None:
        super().__init__()
        self._method = method

    def run(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self:
            return forward(*args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.linear:
            return self._method.multiply(*args, **kwargs)
        if func is Tensor.mean and args[1:] == (-1,) and kwargs == {"keepdim": True}:
            width = args[0].shape[-1]
            return self._method.multiply(args[0], args[0].new_ones(1, width)) / width
        return func(*args, **kwargs)
