"""Linear layers over weights packed for the native kernel."""

from collections.abc import Sequence
from ctypes import byref, c_long, c_void_p
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from minedraft.runtime.backends.cpu import abi
from minedraft.runtime.backends.cpu.library import Library
from minedraft.runtime.backends.linear import DenseLinearMethod, Linear, take_dense_weights


class PackedWeights:
    """An [outputs, inputs] matrix and its bias in the kernel's layout. `native` has the addresses of its tensors."""

    def __init__(self, library: Library, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        outputs, inputs = weight.shape
        weight = weight.to(dtype)
        # The kernel reads whole groups of outputs, and inputs in pairs.
        padding = -outputs % (abi.GROUP * library.lanes)
        if padding or inputs % 2:
            weight = functional.pad(weight, (0, inputs % 2, 0, padding))
        pack = _pack_slabs if dtype == torch.bfloat16 and abi.has_slabs(library.functions) else _pack_panels
        packed, groups, patches = pack(library, weight.contiguous())
        bias = None if bias is None else functional.pad(bias.float(), (0, padding))
        self._library, self._tensors = library, (packed, bias, groups, patches)
        addresses = map(abi.address, self._tensors)
        self.native = abi.Linear(*addresses, inputs, outputs, abi.DTYPES[dtype], library.small_l1)

    def rows(self, indices: Tensor) -> Tensor:
        """Returns the listed rows of the matrix in float32, [..., inputs]."""
        flat, outputs = indices.flatten().long().contiguous(), self.native.outputs
        if (listed := flat.tolist()) and not 0 <= min(listed) <= max(listed) < outputs:
            raise IndexError(f"an index is outside the {outputs} rows of the embedding table")
        out = torch.empty(*indices.shape, self.native.inputs, dtype=torch.float32)
        self._library.functions.md_linear_rows(
            byref(self.native), c_void_p(flat.data_ptr()), c_long(len(listed)), c_void_p(out.data_ptr())
        )
        return out


class PackedLinearMethod(DenseLinearMethod):
    """Dense weights, repacked as `dtype` for the native kernel."""

    def __init__(self, library: Library, dtype: torch.dtype) -> None:
        self._library, self._dtype = library, dtype

    def load(self, sources: Sequence[Any]) -> nn.Module:
        weight, bias = take_dense_weights(sources)
        layer: Any = Linear(self, weight.shape[1], weight.shape[0])
        layer.packed = PackedWeights(self._library, weight, bias, self._dtype)
        layer.weight = weight.new_empty(0)  # some of transformers' model code reads a layer's weight.dtype
        loaded: nn.Module = layer
        return loaded

    def apply(self, layer: Any, x: Tensor) -> Tensor:
        library, rows = self._library, x.reshape(-1, layer.in_features).float().contiguous()
        y = rows.new_empty(len(rows), layer.out_features)
        library.functions.md_linear(
            library.thread_pool, layer.packed.native, rows.data_ptr(), len(rows), y.data_ptr(), 0
        )
        return y.view(*x.shape[:-1], layer.out_features).to(x.dtype)


def _pack_panels(library: Library, weight: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Packs into the layout of csrc/linear.c: [panels, inputs, lanes], where a panel is one vector of outputs."""
    # In bfloat16 an output's two inputs stay adjacent, so each pair is transposed as one word.
    words = weight.view(torch.int32) if weight.dtype == torch.bfloat16 else weight
    panels = words.view(-1, library.lanes, words.shape[1]).transpose(1, 2)
    return library.arena.zeros(tuple(panels.shape), panels.dtype).copy_(panels), None, None


def _pack_slabs(library: Library, weight: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Packs bfloat16 into the 12-bit layout of csrc/slabs.h. Returns the units, the groups and the patches."""

    def allocate(size: int) -> Tensor:
        return library.arena.zeros((size,), torch.uint8)

    groups = allocate(len(weight) // (abi.GROUP * library.lanes) * abi.SLAB_GROUP_BYTES)
    arguments = (library.thread_pool, weight.data_ptr(), *weight.shape, groups.data_ptr())
    patches = allocate(library.functions.md_plan_slabs(*arguments) * abi.PATCH_BYTES)
    units = allocate(weight.nbytes * 3 // 4 + abi.SLAB_SPARE_BYTES)
    library.functions.md_pack_slabs(*arguments, units.data_ptr(), patches.data_ptr(), library.small_l1)
    return units, groups, patches
