"""Quantised matrices in every format, for the tests of their readers and kernels."""

import hashlib
from functools import cache

import torch

from minedraft.checkpoints.formats import ggml
from minedraft.checkpoints.formats.layers import read_layer
from minedraft.checkpoints.formats.stored import FP4_LEVELS, Encoding, Rows, StoredWeight
from minedraft.checkpoints.quantisation import parse_scheme
from minedraft.runtime.backends.weight_only import StoredLinear
from support.formats import FORMATS

ALL_FORMATS = (*FORMATS, *ggml.FORMATS)
# For each way that a kernel decodes weights: the encoding, and the dtypes of the tensors of `Rows` after the codes.
_HALF, _BYTE, _NIBBLES = torch.float16, torch.int8, tuple(range(16))
ENCODINGS = {
    "int4": (Encoding(4, tuple(range(-8, 8)), group=32), [torch.bfloat16]),
    "int4, zero points": (Encoding(4, _NIBBLES, group=128), [_HALF, _BYTE]),
    "int4, two levels": (Encoding(4, _NIBBLES, group=32, block=256), [_BYTE, None, _BYTE, _HALF, _HALF]),
    "table": (Encoding(4, ggml.FORMATS["IQ4_NL"].encoding.levels, group=64), [_HALF]),
    "mxfp4": (Encoding(4, FP4_LEVELS, group=32), [torch.float8_e8m0fnu, None, None, torch.float32]),
    "nvfp4": (Encoding(4, FP4_LEVELS, group=16), [torch.float8_e4m3fn, None, None, torch.float32]),
    "int5, offsets": (Encoding(5, tuple(range(32)), group=32), [_HALF, None, _HALF]),
    "int6": (Encoding(6, tuple(range(-32, 32)), group=16, block=256), [_BYTE, None, None, _HALF]),
    "int8, by row": (Encoding(8), [torch.float32, _BYTE]),
    "fp8": (Encoding(8, fp8=True, group=128), [torch.float32]),
}


@cache
def written_and_read(kind, outputs=200, inputs=512):
    """Returns a random matrix in one of ALL_FORMATS, and the values that its writer says it has."""
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(outputs, inputs, generator=generator) * torch.rand(outputs, 1, generator=generator)
    if kind in FORMATS:
        tensors, values = FORMATS[kind].write(weight)
        return read_layer(tensors, parse_scheme(FORMATS[kind].config), outputs, inputs), values
    from support import gguf_files

    blocks = gguf_files.quantise(weight.numpy(), kind)
    return ggml.read_blocks(torch.tensor(blocks).flatten(), kind, outputs, inputs), gguf_files.dequantise(blocks, kind)


def digest(values):
    """Identifies a matrix's values. Adding 0 turns -0 into 0."""
    return hashlib.sha256((values.float() + 0.0).contiguous().numpy().tobytes()).hexdigest()


def random_weight(name, outputs, inputs, *, act_order=False, seed=0):
    """A matrix of any shape in one of ENCODINGS, with every code but FP8's NaN. Its weights are below about 4."""
    (encoding, dtypes), generator = ENCODINGS[name], torch.Generator().manual_seed(seed)
    codes = torch.randint(2**encoding.bits, (outputs, inputs), generator=generator, dtype=torch.uint8)
    codes[(codes & 127) == 127] -= int(encoding.fp8)
    largest = max(map(abs, encoding.levels), default=256)

    def values(index, dtype):
        size = encoding.group if index < 3 else encoding.block
        shape = (outputs, -(-inputs // size) if size else 1)
        if dtype == torch.int8:
            return torch.randint(-16, 16, shape, generator=generator, dtype=dtype)
        numbers = torch.rand(shape, generator=generator) ** 3 + 1e-3  # some are subnormal in E4M3
        return (numbers if dtype.itemsize == 1 else numbers / largest / (1 + 3 * (index > 2))).to(dtype)

    rows = Rows(codes, *(dtype and values(index, dtype) for index, dtype in enumerate(dtypes)))
    order = torch.randperm(inputs, generator=generator) if act_order else None
    return StoredWeight(outputs, inputs, encoding, lambda start, stop: rows.map(lambda each: each[start:stop]), order)


def load(method, weights, bias=None, dtype=torch.float32, device="cpu"):
    """Loads matrices as one layer, and returns it with its weights in float32."""
    biases = [None] * len(weights) if bias is None else bias.split([each.outputs for each in weights])
    sources = [StoredLinear("layer", *each, dtype).to(device) for each in zip(weights, biases, strict=True)]
    return method.load(sources), torch.cat([each.dequantize() for each in weights]).to(device)
