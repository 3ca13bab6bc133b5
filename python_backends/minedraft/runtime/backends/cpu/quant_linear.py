"""Linear layers that are quantised while they load, for the native integer kernels."""

import ctypes
import mmap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from minedraft.errors import StartupError
from minedraft.runtime.backends.cpu.library import Library
from minedraft.runtime.backends.cpu.linear import PackedLinearMethod
from minedraft.runtime.backends.cpu.quant_cache import WeightCache
from minedraft.runtime.backends.cpu.quant_matrix import QuantizedMatrix, QuantizedWeights
from minedraft.runtime.backends.linear import Linear, ShardStyle

_MIN_CACHED_WEIGHTS = 1 << 16  # a smaller matrix is quantised as quickly as it is read


class Quantizer:
    """Quantises the matrices of one loaded checkpoint, or reads them from `cache`. `files` hold its weights."""

    def __init__(self, library: Library, cache: WeightCache | None, files: Sequence[Path] = ()) -> None:
        self.library, self._cache = library, cache
        self._mappings = _mappings_of(files)

    def matrix(
        self, name: str, parts: Sequence[Tensor], bits: int, factors: Sequence[Tensor] = (), gains: Tensor | None = None
    ) -> QuantizedMatrix:
        """Quantises as `QuantizedMatrix.fill` does. With the cache it reads only a few of the weights."""
        matrix = QuantizedMatrix(self.library, sum(map(len, parts)), parts[0].shape[1], bits)
        if self._cache and matrix.outputs * matrix.inputs >= _MIN_CACHED_WEIGHTS:
            # The sample notices a checkpoint that was replaced after it was opened, or is loaded in another way.
            sample = [(part.shape, part.dtype, part[0, :8].tolist(), part[-1, -8:].tolist()) for part in parts]
            description = name, bits, sample, len(factors), gains is not None
            entry = name, repr(description).encode(), matrix.data.numpy().data
            if not self._cache.read(*entry):
                matrix.fill(parts, factors, gains)
                self._cache.write(*entry)
        else:
            matrix.fill(parts, factors, gains)
        for part in (*parts, *factors):
            self._release(part)
        return matrix

    def _release(self, tensor: Tensor) -> None:
        """Unmaps the pages of a tensor that is a view of a checkpoint file. A later read maps them again."""
        first = tensor.data_ptr()
        last = tensor[-1, -1].data_ptr()
        if any(start <= first and last < end for start, end in self._mappings):
            first += -first % mmap.PAGESIZE
            length = max(0, last - first) // mmap.PAGESIZE * mmap.PAGESIZE
            ctypes.CDLL(None).madvise(ctypes.c_void_p(first), ctypes.c_size_t(length), mmap.MADV_DONTNEED)


class QuantizedLinearMethod(PackedLinearMethod):
    """Loads the layer `name` with `bits` bits a weight. Layers that are merged all take the first one's method."""

    def __init__(self, quantizer: Quantizer, name: str, bits: int) -> None:
        self._library = quantizer.library
        self.quantizer, self.name, self.bits = quantizer, name, bits
        self.factors: Sequence[Tensor] = ()  # for `down_proj`: the weights of `gate_proj` and `up_proj`
        self.gains: Tensor | None = None  # for an output head: those of the final norm
        self.tied: QuantizedMatrix | None = None  # the embedding table, for an output head that shares it
        self.computed_outputs: int | None = None  # for an output head that scores only the first tokens

    def shard(self, source: Any, style: ShardStyle, rank: int, world_size: int) -> None:
        """Takes a view of the weight, which a start from the cache then never reads."""
        axis = int((style == "rowwise") != isinstance(source, Conv1D))
        if source.weight.shape[axis] % world_size:
            raise StartupError(f"A layer {source.weight.shape[axis]} wide does not divide between {world_size} ranks.")
        view = source.weight.chunk(world_size, axis)[rank]
        source.weight = nn.Parameter(view.new_empty(0, 0), requires_grad=False)
        super().shard(source, style, rank, world_size)  # the bias
        source.weight, self.tied = nn.Parameter(view, requires_grad=False), None
        self.factors = [each.chunk(world_size)[rank] if style == "rowwise" else each for each in self.factors]

    def load(self, sources: Sequence[Any]) -> nn.Module:
        parts = [source.weight.T if isinstance(source, Conv1D) else source.weight for source in sources]
        bias = None if sources[0].bias is None else torch.cat([source.bias for source in sources])
        for source in sources:
            source.weight = None
        matrix = self.tied or self.quantizer.matrix(self.name, parts, self.bits, self.factors, self.gains)
        layer = self.layer(matrix, bias)
        self.factors = ()
        layer.weight = parts[0].new_empty(0)  # some of transformers' model code reads a layer's weight.dtype
        return layer

    def layer(self, matrix: QuantizedMatrix, bias: Tensor | None = None) -> Linear:
        layer: Any = Linear(self, matrix.inputs, matrix.outputs)
        layer.packed = QuantizedWeights(matrix, bias, self.computed_outputs)
        loaded: Linear = layer
        return loaded


def _mappings_of(files: Sequence[Path]) -> list[tuple[int, int]]:
    """The ranges of addresses at which this process has mapped `files`."""
    paths = {str(file.resolve()) for file in files}
    lines = (line.split(maxsplit=5) for line in Path("/proc/self/maps").read_text(errors="replace").splitlines())
    ranges = (fields[0].split("-") for fields in lines if fields[-1] in paths)
    return [(int(start, 16), int(end, 16)) for start, end in ranges]
