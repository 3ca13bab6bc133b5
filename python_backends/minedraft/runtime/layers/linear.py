"""Chooses a `LinearMethod` for each linear layer of a model, and loads the layers with it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from minedraft.runtime.backends.base import Backend
from minedraft.runtime.backends.cpu.linear import PackedLinearMethod
from minedraft.runtime.backends.cpu.weight_only import CpuWeightOnlyLinearMethod
from minedraft.runtime.backends.linear import Linear, LinearMethod, TransformersLinearMethod
from minedraft.runtime.backends.weight_only import StoredLinear
from minedraft.runtime.layers.experts import linear_over, load_experts
from minedraft.runtime.layers.lora import attach_adapters, move_adapters
from minedraft.runtime.layers.router import load_routers


class MergedLinear(nn.Linear):
    """Several layers with the same input, as one. `parts` maps each one's name in a checkpoint to its output size."""

    def __init__(self, inputs: int, parts: dict[str, int], bias: bool) -> None:
        super().__init__(inputs, sum(parts.values()), bias)
        self.parts = parts


def is_dense_linear(module: nn.Module) -> bool:
    """Quantisation libraries subclass nn.Linear, or add scales to one and replace its forward."""
    if type(module) not in (nn.Linear, MergedLinear, Conv1D):
        return False
    return "forward" not in vars(module) and module.state_dict().keys() <= {"weight", "bias"}


def select_linear_method(source: nn.Module, backend: Backend, dtype: torch.dtype) -> LinearMethod:
    """Chooses by the layer's weight format and the device. `dtype` is the one to store dense weights in."""
    if isinstance(method := getattr(source, "quant_method", None), LinearMethod):  # see runtime/quantization.py
        return method
    if isinstance(source, StoredLinear):
        return CpuWeightOnlyLinearMethod(backend.cpu_library) if backend.cpu_library else backend.weight_only_linear
    if not is_dense_linear(source):
        return TransformersLinearMethod()
    if backend.cpu_library:
        return PackedLinearMethod(backend.cpu_library, dtype)
    return backend.dense_linear


def load_linear(sources: Sequence[nn.Module], backend: Backend, dtype: torch.dtype) -> nn.Module:
    """Loads layers that have the same input as one layer. If a checkpoint quantised only some, they are expanded."""
    if 0 < sum(isinstance(each, StoredLinear) for each in sources) < len(sources):
        dtype = backend.activation_dtype(dtype)
        sources = [_expanded(each, dtype) for each in sources]
    return attach_adapters(select_linear_method(sources[0], backend, dtype).load(sources), sources)


def load_linear_layers(model: nn.Module, backend: Backend, dtype: torch.dtype) -> None:
    """Loads every linear layer of `model`, in place, with its experts and their routers."""
    if load_experts(model, backend.experts, partial(load_linear, backend=backend, dtype=dtype)):
        load_routers(model, backend, load_linear)
    loaded: dict[nn.Module, nn.Module] = {}  # one layer may have several parents

    def visit(parent: nn.Module) -> None:
        for name, child in list(parent.named_children()):
            if not _is_source_layer(child):
                visit(child)
                continue
            if child not in loaded:
                loaded[child] = load_linear([child], backend, dtype)
            setattr(parent, name, loaded[child])

    visit(model)
    if backend.packs_weights:
        # Packing copied the linear weights. Any other tensor would keep the whole checkpoint file mapped.
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.data = tensor.data.clone()


def _expanded(source: Any, dtype: torch.dtype) -> nn.Module:
    weight = source.stored.dequantize(dtype) if isinstance(source, StoredLinear) else source.weight
    expanded = linear_over(weight.to(source.weight.device, dtype), source.bias)
    move_adapters(source, expanded)
    return expanded


def _is_source_layer(module: nn.Module) -> bool:
    """Whether it is a linear layer that is not loaded yet. Quantised layers have `out_features` but no common class."""
    if isinstance(module, Conv1D) or hasattr(module, "quant_method"):
        return True
    return hasattr(module, "out_features") and not isinstance(module, Linear)
