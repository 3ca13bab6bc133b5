"""The interface for linear layers, and the two implementations that run on any device."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from minedraft.errors import StartupError

ShardStyle = Literal["colwise", "rowwise"]  # split the outputs, or split the inputs


class LinearMethod(ABC):
    """Handles linear layers of one weight format on one kind of device. `select_linear_method` chooses it.

    A source layer is a module as its checkpoint was read. It may be sharded, and is then loaded, in that order.
    """

    @abstractmethod
    def shard(self, source: Any, style: ShardStyle, rank: int, world_size: int) -> None:
        """Cuts a source layer down to one rank's shard, in place. The outputs of rowwise shards must add up."""

    @abstractmethod
    def load(self, sources: Sequence[Any]) -> nn.Module:
        """Returns the layer to run, and takes the weights from `sources` so that they are not held twice.

        Several sources must share their input. They become one layer, whose output is theirs concatenated.
        """

    @abstractmethod
    def apply(self, layer: Any, x: Tensor) -> Tensor:
        """Runs a layer that `load` returned. `x` is [..., inputs]; the result is [..., outputs], in the same dtype."""


class Linear(nn.Module):
    """A loaded linear layer. Its method sets the attributes that hold the weights."""

    def __init__(self, method: LinearMethod, in_features: int, out_features: int) -> None:
        super().__init__()
        self.method, self.in_features, self.out_features = method, in_features, out_features

    def forward(self, x: Tensor) -> Tensor:
        return self.method.apply(self, x)


class DenseLinearMethod(LinearMethod):
    """Unquantised weights, multiplied by torch in the dtype that they were read in."""

    def shard(self, source: Any, style: ShardStyle, rank: int, world_size: int) -> None:
        axis = int((style == "rowwise") != isinstance(source, Conv1D))
        source.weight = shard_tensor(source.weight, axis, rank, world_size)
        if source.bias is None:
            return
        if style == "colwise":
            source.bias = shard_tensor(source.bias, 0, rank, world_size)
        elif rank:  # the ranks' outputs are summed, so only rank 0 adds the bias
            source.bias = _parameter(torch.zeros_like(source.bias))

    def load(self, sources: Sequence[Any]) -> nn.Module:
        weight, bias = take_dense_weights(sources)
        layer = Linear(self, weight.shape[1], weight.shape[0])
        layer.register_parameter("weight", _parameter(weight))
        layer.register_parameter("bias", None if bias is None else _parameter(bias))
        return layer

    def apply(self, layer: Any, x: Tensor) -> Tensor:
        return self.multiply(x, layer.weight, layer.bias)

    def multiply(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Computes `functional.linear`, also for a weight that is in no loaded layer."""
        return functional.linear(x, weight, bias)


class TransformersLinearMethod(LinearMethod):
    """Layers with a forward of their own, such as the quantised ones that transformers loads. They run unchanged."""

    def shard(self, source: Any, style: ShardStyle, rank: int, world_size: int) -> None:
        tensors = source.state_dict()
        dense = tensors.keys() <= {"weight", "bias"} and all(each.itemsize > 1 for each in tensors.values())
        if not dense:
            raise StartupError(f"The weights of a {type(source).__name__} layer cannot be split between ranks.")
        DenseLinearMethod().shard(source, style, rank, world_size)

    def load(self, sources: Sequence[Any]) -> nn.Module:
        if len(sources) > 1:
            raise StartupError(f"{type(sources[0]).__name__} layers cannot be merged.")
        layer: nn.Module = sources[0]
        return layer

    def apply(self, layer: Any, x: Tensor) -> Tensor:
        output: Tensor = layer(x)
        return output


def take_dense_weights(sources: Sequence[Any]) -> tuple[Tensor, Tensor | None]:
    """Removes the layers' weights, and returns them as one [outputs, inputs] matrix with its bias."""
    weights = [source.weight.T if isinstance(source, Conv1D) else source.weight for source in sources]
    bias = None if sources[0].bias is None else torch.cat([source.bias for source in sources])
    for source in sources:
        source.weight = None
    # A single weight is not copied: an output head may be tied to the embedding table.
    return torch.cat(weights) if len(weights) > 1 else weights[0], bias


def shard_tensor(whole: Tensor, axis: int, rank: int, world_size: int, parts: int = 1) -> nn.Parameter:
    """Copies one rank's slice along `axis`. If the axis is `parts` concatenated tensors, each is sliced separately."""
    if whole.shape[axis] % (parts * world_size):
        raise StartupError(f"A layer {whole.shape[axis] // parts} wide does not divide between {world_size} ranks.")
    return _parameter(torch.cat([part.chunk(world_size, axis)[rank] for part in whole.chunk(parts, axis)], axis))


def _parameter(tensor: Tensor) -> nn.Parameter:
    return tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor, requires_grad=False)
