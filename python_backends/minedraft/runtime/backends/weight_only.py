"""Linear layers whose weights stay as their checkpoint quantised them. Their inputs are not quantised to match."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional

from minedraft.checkpoints.formats.stored import FormatError, StoredWeight, concatenate
from minedraft.errors import StartupError
from minedraft.runtime.backends.blocked_matrix import BlockedMatrix
from minedraft.runtime.backends.linear import Linear, LinearMethod, ShardStyle

# An embedding table and an output head that are tied have one StoredWeight, and so get one matrix.
_PACKED: WeakKeyDictionary[StoredWeight, BlockedMatrix] = WeakKeyDictionary()


class StoredLinear(nn.Module):
    """A source layer whose weight is still in its checkpoint. It can run, slowly, by dequantising at every call.

    Its `weight` is empty, and gives only the dtype and the device. `name` is for errors.
    """

    def __init__(self, name: str, stored: StoredWeight, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.name, self.stored, self.in_features = name, stored, stored.inputs
        self.weight = nn.Parameter(torch.empty(0, dtype=dtype), requires_grad=False)
        self.bias = None if bias is None else nn.Parameter(bias, requires_grad=False)

    @property
    def out_features(self) -> int:
        return self.stored.outputs

    @property
    def needs_all_inputs(self) -> bool:
        """Whether it is a rowwise shard in act-order. Its groups then have inputs from every rank."""
        return self.in_features > self.stored.inputs

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.stored.dequantize(self.weight.dtype).to(x.device), self.bias)

    def rows(self, indices: Tensor) -> Tensor:
        """Looks rows up, as an embedding table."""
        return self.stored.rows(indices)


def can_stack(sources: Sequence[Any]) -> bool:
    """Whether source layers load as one matrix that takes its inputs in their own order."""
    if not all(isinstance(each, StoredLinear) and each.stored.order is None for each in sources):
        return False
    return len(concatenate([each.stored for each in sources])) == 1


class WeightOnlyLinear(Linear):
    """A loaded layer. The outputs of its `matrices` are concatenated: several if its sources differ in format."""

    matrices: list[BlockedMatrix]
    weight: Tensor  # empty; some of transformers' model code reads its dtype
    bias: Tensor | None

    def rows(self, indices: Tensor) -> Tensor:
        """Looks rows up, as an embedding table."""
        return self.matrices[0].rows(indices)


class WeightOnlyLinearMethod(LinearMethod):
    """Loads `StoredLinear` layers. This class dequantises the weights in torch at every call; kernels subclass it."""

    def shard(self, source: Any, style: ShardStyle, rank: int, world_size: int) -> None:
        stored: StoredWeight = source.stored
        size = stored.outputs if style == "colwise" else stored.inputs
        if size % world_size:
            raise StartupError(f"A layer {size} wide does not divide between {world_size} ranks.")
        start, stop = size // world_size * rank, size // world_size * (rank + 1)
        try:
            source.stored = (stored.row_range if style == "colwise" else stored.column_range)(start, stop)
        except FormatError as error:
            raise StartupError(
                f"The layer {source.name} does not divide between {world_size} ranks: {error}."
            ) from None
        if stored.order is None:
            source.in_features = source.stored.inputs
        if source.bias is not None:  # the outputs of rowwise shards are summed, so only rank 0 adds the bias
            bias = source.bias[start:stop].clone() if style == "colwise" else source.bias * (rank == 0)
            source.bias = nn.Parameter(bias, requires_grad=False)

    def load(self, sources: Sequence[Any]) -> nn.Module:
        first = sources[0]
        layer = WeightOnlyLinear(self, first.in_features, sum(source.out_features for source in sources))
        try:
            layer.matrices = [
                self._pack(each, first.weight.device) for each in concatenate([s.stored for s in sources])
            ]
        except FormatError as error:
            merged = ", or a layer that is merged with it" * (len(sources) > 1)
            raise StartupError(f"Cannot load the layer {first.name}{merged}: {error}.") from None
        layer.weight = first.weight.data
        layer.bias = None if first.bias is None else torch.cat([source.bias for source in sources])
        for source in sources:
            del source.stored
        return layer

    def apply(self, layer: Any, x: Tensor) -> Tensor:
        outputs = [
            functional.linear(x if matrix.order is None else x[..., matrix.order], matrix.dequantize().to(x.dtype))
            for matrix in layer.matrices
        ]
        output = torch.cat(outputs, -1)
        return output if layer.bias is None else output + layer.bias.to(x.dtype)

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Returns memory for one of a matrix's tensors."""
        return torch.empty(shape, dtype=dtype, device=device)

    def _pack(self, stored: StoredWeight, device: torch.device) -> BlockedMatrix:
        if stored not in _PACKED:
            _PACKED[stored] = BlockedMatrix.pack(stored, lambda shape, dtype: self.allocate(shape, dtype, device))
        return _PACKED[stored]
