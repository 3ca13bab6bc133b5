"""Linear layers over weights packed for the native kernel."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from minedraft.runtime.native import abi
from minedraft.runtime.native.library import Library


def quantise(weight: Tensor) -> tuple[Tensor, Tensor]:
    """int8 weights, and a scale for each output."""
    scale = weight.abs().amax(dim=1).float().clamp(min=1e-20) / 127
    return (weight / scale[:, None]).round_().to(torch.int8), scale


class PackedLinear(nn.Module):
    """Stands in for nn.Linear. `weight` is [outputs, inputs]; it is stored as `dtype`."""

    def __init__(self, library: Library, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.library = library
        self.out_features, self.in_features = weight.shape
        self.weight = weight.new_empty(0)  # some model code asks a layer for its weight's dtype
        weight, scale = quantise(weight) if dtype == torch.int8 else (weight.to(dtype), None)
        padding = -self.out_features % (abi.GROUP * library.lanes)
        if padding or self.in_features % 2:
            weight = functional.pad(weight, (0, self.in_features % 2, 0, padding))
        pack = _pack_slabs if dtype == torch.bfloat16 and abi.has_slabs(library.functions) else _pack_panels
        self._packed, self._groups, self._patches = pack(library, weight.contiguous())
        self._scale, self._bias = (
            None if vector is None else functional.pad(vector.float(), (0, padding)) for vector in (scale, bias)
        )
        addresses = map(abi.address, (self._packed, self._scale, self._bias, self._groups, self._patches))
        self.native = abi.Linear(*addresses, self.in_features, self.out_features, abi.KINDS[dtype], library.small_l1)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.in_features).float().contiguous()
        y = rows.new_empty(len(rows), self.out_features)
        self.library.functions.md_linear(self.library.team, self.native, rows.data_ptr(), len(rows), y.data_ptr(), 0)
        return y.view(*x.shape[:-1], self.out_features).to(x.dtype)


def _pack_panels(library: Library, weight: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
    # bfloat16 and int8 keep each output's two inputs side by side, so they move as one word.
    words = weight.view({torch.bfloat16: torch.int32, torch.int8: torch.int16}.get(weight.dtype, weight.dtype))
    panels = words.view(-1, library.lanes, words.shape[1]).transpose(1, 2)
    return library.arena.zeros(tuple(panels.shape), panels.dtype).copy_(panels), None, None


def _pack_slabs(library: Library, weight: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
    def allocate(size: int) -> Tensor:
        return library.arena.zeros((size,), torch.uint8)

    groups = allocate(len(weight) // (abi.GROUP * library.lanes) * abi.SLAB_GROUP_BYTES)
    arguments = (library.team, weight.data_ptr(), *weight.shape, groups.data_ptr())
    patches = allocate(library.functions.md_plan_slabs(*arguments) * abi.PATCH_BYTES)
    units = allocate(weight.nbytes * 3 // 4 + abi.SLAB_SPARE_BYTES)
    library.functions.md_pack_slabs(*arguments, units.data_ptr(), patches.data_ptr(), library.small_l1)
    return units, groups, patches
