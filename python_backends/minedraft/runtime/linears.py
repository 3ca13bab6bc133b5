"""Turning a model's linear layers into those of a device's kernels."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from minedraft.runtime.kernels import Kernels


class Joined(nn.Linear):
    """Layers that share their input, as one. `parts` has their names in a checkpoint, and their outputs."""

    def __init__(self, inputs: int, parts: dict[str, int], bias: bool) -> None:
        super().__init__(inputs, sum(parts.values()), bias)
        self.parts = parts


def take_joined(*layers: Any) -> tuple[Tensor, Tensor | None]:
    """The weight and bias of layers that share their input, as one. The layers give theirs up."""
    weight = torch.cat([layer.weight for layer in layers]) if len(layers) > 1 else layers[0].weight
    bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
    for layer in layers:
        layer.weight = None
    return weight, bias


def pack_linears(model: nn.Module, kernels: Kernels, dtype: torch.dtype, precise: Collection[str] = ()) -> None:
    """Quantised layers are of other classes, and stay. Layers named in `precise` are spared int8."""
    if not kernels.packs_weights:
        return
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if type(child) in (nn.Linear, Joined, Conv1D):
                weight, bias = take_joined(child)
                own = torch.bfloat16 if dtype == torch.int8 and name in precise else dtype
                setattr(parent, name, kernels.linear(weight.T if type(child) is Conv1D else weight, bias, own))
    # What is left would keep the whole checkpoint mapped.
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data.clone()
