"""Reads one layer of a safetensors checkpoint: FP8, int8, AWQ, GPTQ, compressed-tensors, MXFP4 or NVFP4.

The config gives the method and the possible sizes of a group. The layer's own tensors give the rest, so the layers
of a checkpoint may differ. Packed integers fill a word from its low bits.
"""

import re
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from minedraft.checkpoints.formats.stored import (
    FP4_LEVELS,
    MIN_GROUP,
    Encoding,
    FormatError,
    Rows,
    StoredWeight,
    unpack_bits,
)
from minedraft.checkpoints.quantisation import Scheme

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_ACTIVATION_SCALE = re.compile(
    r"(.*[._])?(input|activation|output|q|k|v|kv|prob)_(global_)?(scale|scale_ub|zero_point)"
)
_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # which nibble of a word holds each of its outputs


class LayerTensors:
    """The tensors of one layer, by the last part of their names. `used` has the names that were taken."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self._tensors = tensors
        self.used: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def take(self, name: str, dtypes: Collection[torch.dtype], shape: Sequence[int | None] | None = None) -> Tensor:
        """Returns a tensor that has one of `dtypes`, and `shape` if that is given. None stands for any size."""
        if name not in self._tensors:
            raise FormatError(f"it lacks the tensor {name}")
        tensor = self._tensors[name]
        if tensor.dtype not in dtypes:
            raise FormatError(f"its {name} has the type {str(tensor.dtype).removeprefix('torch.')}")
        if shape is not None and (
            tensor.ndim != len(shape)
            or any(wanted not in (None, size) for size, wanted in zip(tensor.shape, shape, strict=True))
        ):
            sizes = ", ".join("any" if size is None else str(size) for size in shape)
            raise FormatError(f"its {name} is {list(tensor.shape)}, and its config.json makes it [{sizes}]")
        self.used.add(name)
        return tensor


def read_layer(tensors: dict[str, Any], scheme: Scheme, outputs: int, inputs: int) -> StoredWeight:
    """Reads a layer that the config makes [outputs, inputs], from its tensors by the last part of their names.

    Raises FormatError if they do not fit that, or if one would go unused. A bias is left to the caller.
    """
    if isinstance(weight := tensors.get("weight"), StoredWeight):  # from a GGUF file
        if (shape := [weight.outputs, weight.inputs]) != [outputs, inputs]:
            raise FormatError(f"its weight is {shape}, and its metadata makes it {[outputs, inputs]}")
        return weight
    layer = LayerTensors(tensors)
    weight = _read(layer, scheme, outputs, inputs)
    for name in sorted(tensors.keys() - layer.used - {"bias"}):
        if not (is_activation_scale(name) or (name == "weight_zero_point" and not tensors[name].float().any())):
            raise FormatError(f"its tensor {name} would go unused")
    return weight


def is_activation_scale(name: str) -> bool:
    """Whether a tensor is for quantising activations or KV. Those stay unquantised here, so it goes unused."""
    return _ACTIVATION_SCALE.fullmatch(name) is not None


def is_quantised(tensors: dict[str, Any]) -> bool:
    """Whether a layer's weight is quantised. Its tensors are named as for `read_layer`."""
    if isinstance(weight := tensors.get("weight"), Tensor):
        return weight.itemsize == 1 or not weight.is_floating_point()
    return weight is not None or "qweight" in tensors or "weight_packed" in tensors


def _read(tensors: LayerTensors, scheme: Scheme, outputs: int, inputs: int) -> StoredWeight:
    if scheme.method == "awq":
        return _awq(tensors, scheme, outputs, inputs)
    if scheme.method == "gptq":
        return _gptq(tensors, scheme, outputs, inputs)
    name = "weight_packed" if "weight_packed" in tensors else "weight"
    dtype = tensors.take(name, (torch.int32, torch.uint8, torch.int8, torch.float8_e4m3fn)).dtype
    if dtype == torch.int32:
        return _packed_integers(tensors, scheme, outputs, inputs)
    if dtype == torch.uint8:
        return _fp4(tensors, name, outputs, inputs)
    return _bytes(tensors, scheme, outputs, inputs)


def _bytes(tensors: LayerTensors, scheme: Scheme, outputs: int, inputs: int) -> StoredWeight:
    """FP8 or int8, with a scale for the tensor, for each row, for each group of a row, or for each block."""
    weight = tensors.take("weight", (torch.int8, torch.float8_e4m3fn), (outputs, inputs))
    name = "weight_scale_inv" if "weight_scale_inv" in tensors else "weight_scale"  # both multiply
    scales = _as_matrix(_exponents(tensors.take(name, (*_FLOATS, torch.uint8, torch.float8_e8m0fnu))))
    height = 1 if len(scales) == outputs else _span(name, outputs, len(scales), scheme) or outputs
    zero_points = None
    if weight.dtype == torch.int8 and "weight_zero_point" in tensors:
        zero_points = _as_matrix(tensors.take("weight_zero_point", (torch.int8,)))
        if zero_points.shape != scales.shape:
            raise FormatError("its weight_zero_point and its weight_scale differ in shape")

    def read(start: int, stop: int) -> Rows:
        rows, codes = torch.arange(start, stop) // height, weight[start:stop].view(torch.uint8)
        if weight.dtype != torch.int8 and (codes & 127).amax() == 127:  # the kernels would take it for a number
            raise FormatError("an FP8 weight is NaN")
        return Rows(codes, scales.index_select(0, rows), None if zero_points is None else zero_points[rows])

    encoding = Encoding(8, fp8=weight.dtype != torch.int8, group=_group(name, inputs, scales.shape[1], scheme))
    return StoredWeight(outputs, inputs, encoding, read)


def _fp4(tensors: LayerTensors, name: str, outputs: int, inputs: int) -> StoredWeight:
    """MXFP4 has a power of two for each 32 inputs. NVFP4 has an E4M3 scale for each 16, and one for the tensor."""
    packed = tensors.take(name, (torch.uint8,), (outputs, inputs // 2))
    scales = _exponents(tensors.take("weight_scale", (torch.uint8, torch.float8_e8m0fnu, torch.float8_e4m3fn)))
    group, factor = 32, torch.ones(1)
    if scales.dtype == torch.float8_e4m3fn:
        group, factor_name = 16, "weight_scale_2" if name == "weight" else "weight_global_scale"
        factor = tensors.take(factor_name, _FLOATS).float().flatten()
        if len(factor) != 1:
            raise FormatError(f"its {factor_name} is not one number")
        factor = factor if name == "weight" else 1 / factor  # ModelOpt multiplies, and compressed-tensors divides
    tensors.take("weight_scale", (torch.uint8, scales.dtype), (outputs, -(-inputs // group)))

    def read(start: int, stop: int) -> Rows:
        halves = (factor / 2).expand(stop - start, 1)  # the levels are doubled
        return Rows(unpack_bits(packed[start:stop], 4), scales[start:stop], block_scales=halves)

    return StoredWeight(outputs, inputs, Encoding(4, FP4_LEVELS, group=group), read)


def _packed_integers(tensors: LayerTensors, scheme: Scheme, outputs: int, inputs: int) -> StoredWeight:
    """compressed-tensors' `pack-quantized`: codes along the inputs, and zero points along the outputs."""
    packed = tensors.take("weight_packed", (torch.int32,), (outputs, None))
    if "weight_shape" in tensors:
        shape = tensors.take("weight_shape", (torch.int32, torch.int64), (2,)).tolist()
        if shape != [outputs, inputs]:
            raise FormatError(f"its weight_shape is {shape}, and its config.json makes it {[outputs, inputs]}")
    bits = 4 if packed.shape[1] < -(-inputs // 4) else 8
    tensors.take("weight_packed", (torch.int32,), (outputs, -(-inputs * bits // 32)))
    scales = _as_matrix(tensors.take("weight_scale", _FLOATS))
    if len(scales) not in (1, outputs):
        raise FormatError(f"its weight_scale has {len(scales)} rows, for {outputs} outputs")
    zeros = None
    if "weight_zero_point" in tensors:
        words = tensors.take("weight_zero_point", (torch.int32,), (-(-outputs * bits // 32), scales.shape[1]))
        zeros = unpack_bits(words.T, bits).T[:outputs]
    group = _group("weight_scale", inputs, scales.shape[1], scheme)
    order = _order(tensors, "weight_g_idx", inputs, group)
    return _integers(packed, bits, scales.expand(outputs, -1), zeros, inputs, group, order)


def _gptq(tensors: LayerTensors, scheme: Scheme, outputs: int, inputs: int) -> StoredWeight:
    bits = scheme.bits
    packed = tensors.take("qweight", (torch.int32,), (inputs * bits // 32, outputs))
    scales = tensors.take("scales", _FLOATS, (None, outputs))
    words = tensors.take("qzeros", (torch.int32,), (len(scales), outputs * bits // 32))
    if scheme.zeros_less_one:  # GPTQModel subtracts from the whole word, so a zero point of 0 borrows from the next
        words = words + (0x11111111 if bits == 4 else 0x01010101)
    zeros = unpack_bits(words, bits).T
    symmetric = scheme.symmetric and bool((zeros == 2 ** (bits - 1)).all())
    group = _group("scales", inputs, len(scales), scheme)
    order = _order(tensors, "g_idx", inputs, group)
    return _integers(packed.T, bits, scales.T, None if symmetric else zeros, inputs, group, order)


def _integers(
    packed: Tensor, bits: int, scales: Tensor, zeros: Tensor | None, inputs: int, group: int, order: Tensor | None
) -> StoredWeight:
    """Unsigned codes in words, [outputs, words]. Without `zeros`, the zero point is the middle code."""

    def signed(codes: Tensor) -> Tensor:
        return codes ^ 128 if bits == 8 else codes

    def read(start: int, stop: int) -> Rows:
        codes = signed(unpack_bits(packed[start:stop], bits))
        codes = codes[:, :inputs] if order is None else codes.gather(1, order.expand(len(codes), -1))
        return Rows(codes, scales[start:stop], None if zeros is None else signed(zeros[start:stop]).view(torch.int8))

    levels = () if bits == 8 else tuple(range(-8, 8) if zeros is None else range(16))
    return StoredWeight(len(packed), inputs, Encoding(bits, levels, group=group), read, order)


def _awq(tensors: LayerTensors, scheme: Scheme, outputs: int, inputs: int) -> StoredWeight:
    packed = tensors.take("qweight", (torch.int32,), (inputs, outputs // 8))
    scales = tensors.take("scales", _FLOATS, (None, outputs))
    zeros = tensors.take("qzeros", (torch.int32,), (len(scales), outputs // 8))

    def unpack(words: Tensor, start: int, stop: int) -> Tensor:
        """Returns outputs start..stop of `words`, [any, outputs / 8], as rows."""
        pairs = words[:, start // 8 : -(-stop // 8)].contiguous().view(torch.uint8).T.contiguous()
        nibbles = torch.stack([pairs & 15, pairs >> 4], 1).flatten(0, 1)
        rows = torch.arange(start % 8, start % 8 + stop - start)
        return nibbles.index_select(0, rows // 8 * 8 + torch.tensor(_AWQ_NIBBLES)[rows % 8])

    def read(start: int, stop: int) -> Rows:
        return Rows(unpack(packed, start, stop), scales.T[start:stop], unpack(zeros, start, stop).view(torch.int8))

    encoding = Encoding(4, tuple(range(16)), group=_group("scales", inputs, len(scales), scheme))
    return StoredWeight(outputs, inputs, encoding, read)


def _order(tensors: LayerTensors, name: str, inputs: int, group: int) -> Tensor | None:
    """Returns the inputs sorted by their group, or None if they are in that order."""
    if name not in tensors:
        return None
    groups = tensors.take(name, (torch.int32, torch.int64), (inputs,)).long()
    in_order = torch.arange(inputs) // (group or inputs)
    if torch.equal(groups, in_order):
        return None
    order = groups.argsort(stable=True)
    if not torch.equal(groups[order], in_order):
        raise FormatError(f"its {name} does not give each group {group or inputs} inputs")
    return order


def _span(name: str, size: int, count: int, scheme: Scheme) -> int:
    """How many of `size` rows or columns share each of `count` scales; 0 if all do."""
    if count == 1:
        return 0
    spans = [span for span in scheme.group_sizes if -(-size // span) == count]
    if not spans:
        raise FormatError(f"its {name} has {count} values for {size} weights, unlike the groups in its config.json")
    return spans[0]


def _group(name: str, inputs: int, count: int, scheme: Scheme) -> int:
    if (group := _span(name, inputs, count, scheme)) % MIN_GROUP:
        raise FormatError(f"its groups have {group} inputs, which is not a multiple of {MIN_GROUP}")
    return group


def _as_matrix(scales: Tensor) -> Tensor:
    if scales.ndim == 4:  # ModelOpt's blocks are [rows, 1, columns, 1]
        return scales.reshape(len(scales), -1)
    if scales.ndim > 2 or not scales.numel():
        raise FormatError(f"its scales are {list(scales.shape)}")
    return scales if scales.ndim == 2 else scales.reshape(-1, 1)


def _exponents(scales: Tensor) -> Tensor:
    """The MX formats store their scales, which are E8M0, as bytes."""
    return scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales
