"""Writes quantised checkpoints. compressed-tensors writes and dequantises its own formats.

The others are written from their specifications. tests/fixtures/make_formats.py has their own libraries write a layer.
"""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


class Format(NamedTuple):
    config: dict  # the quantization_config
    write: Callable  # a float32 [outputs, inputs] matrix -> its tensors by name, and the weights that they stand for


def _largest(weight, rows, columns):
    """The largest magnitude in each block, and a function that repeats a value for each block over its weights."""
    blocks = functional.max_pool2d(weight.abs()[None], (rows, columns), ceil_mode=True)[0].clamp(min=1e-6)

    def spread(values):
        return values.float().repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: len(weight), : weight.shape[1]]

    return blocks, spread


def _fp8(name, block, weight):
    largest, spread = _largest(weight, *(block or weight.shape))
    scales = largest / 448
    codes = (weight / spread(scales)).to(torch.float8_e4m3fn)
    tensors = {"weight": codes, name: scales if block else scales.reshape(())}
    return tensors if block else tensors | {"input_scale": torch.tensor(0.1)}, codes.float() * spread(scales)


def _words(codes, bits):
    """Packs the last dimension into int32, from the low bits up."""
    return (codes.long().unflatten(-1, (-1, 32 // bits)) << torch.arange(0, 32, bits)).sum(-1).to(torch.int32)


def _integers(weight, bits, group, symmetric):
    groups = weight.unflatten(1, (-1, group))
    high = groups.abs().amax(2) if symmetric else groups.amax(2).clamp(min=0)
    low = -high if symmetric else groups.amin(2).clamp(max=0)
    scales = ((high - low) / (2**bits - 1)).clamp(min=1e-4).half()
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).round().clamp(0, 2**bits - 1)
    codes = (groups / scales[..., None] + zeros[..., None]).round().clamp(0, 2**bits - 1)
    return codes.flatten(1), scales, zeros, ((codes - zeros[..., None]) * scales[..., None]).flatten(1)


def _awq(group, weight):
    codes, scales, zeros, values = _integers(weight, 4, group, symmetric=False)
    columns = torch.arange(len(weight)).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
    return {"qweight": _words(codes[columns].T, 4), "qzeros": _words(zeros[columns].T, 4), "scales": scales.T}, values


def _gptq(config, weight):
    bits, inputs = config["bits"], weight.shape[1]
    group = config["group_size"] if config["group_size"] > 0 else inputs
    # Layers with the same input get the same order, as they do from real activations.
    order = (
        torch.randperm(inputs, generator=torch.Generator().manual_seed(0))
        if config["desc_act"]
        else torch.arange(inputs)
    )
    codes, scales, zeros, values = _integers(weight[:, order], bits, group, config["sym"])
    places, qzeros = order.argsort(), _words(zeros.T, bits)
    if config["checkpoint_format"] == "gptq":
        qzeros -= _words(torch.ones(32 // bits), bits)
    tensors = {"qweight": _words(codes[:, places], bits).T, "qzeros": qzeros, "scales": scales.T}
    return tensors | {"g_idx": (places // group).int()}, values[:, places]


def _fp4_codes(scaled):
    codes = torch.bucketize(scaled.abs(), (FP4[1:8] + FP4[:7]) / 2) + 8 * (scaled < 0)
    return (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8), FP4[codes]


def _nvfp4(weight):
    largest, spread = _largest(weight, 1, 16)
    factor = largest.max() / (6 * 448)
    scales = (largest / 6 / factor).clamp(2**-9, 448).to(torch.float8_e4m3fn)
    packed, levels = _fp4_codes(weight / spread(scales) / factor)
    tensors = {"weight": packed, "weight_scale": scales, "weight_scale_2": factor, "input_scale": torch.tensor(0.1)}
    return tensors, levels * (spread(scales) * factor)


def mxfp4(weight):
    largest, spread = _largest(weight, 1, 32)
    exponents = (largest / 6).log2().ceil()
    packed, levels = _fp4_codes(weight / spread(2**exponents))
    return {"weight": packed, "weight_scale": (exponents + 127).to(torch.uint8)}, levels * spread(2**exponents)


def _compressed_tensors(preset, weight):
    from compressed_tensors.compressors import compress_module, decompress_module
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import dequantize, initialize_module_for_quantization, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    layer, scheme = nn.Linear(*weight.shape[::-1], bias=False), preset_name_to_scheme(preset, ["Linear"])
    layer.weight.data, arguments = weight.clone(), scheme.weights
    initialize_module_for_quantization(layer, scheme)
    row = (1, arguments.group_size or weight.shape[1])
    block = arguments.block_structure or (weight.shape if arguments.strategy == "tensor" else row)
    high, low = (sign * functional.max_pool2d(sign * weight[None], block, ceil_mode=True)[0] for sign in (1, -1))
    factor = generate_gparam(low.min(), high.max()) if hasattr(layer, "weight_global_scale") else None
    scales, zeros = calculate_qparams(low, high, arguments, factor)
    for name, value in (("weight_scale", scales), ("weight_zero_point", zeros), ("weight_global_scale", factor)):
        if hasattr(layer, name):
            getattr(layer, name).data = value.reshape(getattr(layer, name).shape).to(getattr(layer, name).dtype)
    compress_module(layer)
    tensors = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    if factor is not None:  # NVFP4, whose values `decompress_module` would round to bfloat16
        levels = unpack_fp4_from_uint8(tensors["weight_packed"], *weight.shape, torch.float32)
        return tensors, dequantize(levels, tensors["weight_scale"].float(), args=arguments, global_scale=factor)
    decompress_module(layer)
    return tensors, layer.weight.data.float()


def _compressed_format(preset, layout, **weights):
    group = {"targets": ["Linear"], "weights": {"symmetric": True, **weights}}
    config = {"quant_method": "compressed-tensors", "format": layout, "quantization_status": "compressed"}
    return Format(
        config | {"config_groups": {"group_0": group}, "ignore": ["lm_head"]}, partial(_compressed_tensors, preset)
    )


def _gptq_format(**changes):
    config = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
    config |= {"checkpoint_format": "gptq", **changes}
    return Format(config, partial(_gptq, config))


_FLOAT8, _FLOAT4, _INT4 = (
    {"num_bits": 8, "type": "float"},
    {"num_bits": 4, "type": "float"},
    {"num_bits": 4, "type": "int"},
)
FORMATS = {
    "fp8-block": Format(
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
        partial(_fp8, "weight_scale_inv", (128, 128)),
    ),
    "modelopt-fp8": Format({"quant_method": "modelopt", "quant_algo": "FP8"}, partial(_fp8, "weight_scale", None)),
    "modelopt-nvfp4": Format({"quant_method": "modelopt", "quant_algo": "NVFP4"}, _nvfp4),
    "awq": Format({"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"}, partial(_awq, 128)),
    "gptq": _gptq_format(),
    "gptq-act-order": _gptq_format(desc_act=True, sym=False, group_size=32),
    "gptq-int8": _gptq_format(bits=8, sym=False, group_size=-1, checkpoint_format="gptq_v2"),
    "ct-fp8-tensor": _compressed_format("FP8", "float-quantized", **_FLOAT8),
    "ct-fp8-channel": _compressed_format("FP8_DYNAMIC", "float-quantized", **_FLOAT8),
    "ct-fp8-block": _compressed_format("FP8_BLOCK", "float-quantized", **_FLOAT8, block_structure=[128, 128]),
    "ct-int8": _compressed_format("W8A8", "int-quantized", num_bits=8, type="int"),
    "ct-w8a16": _compressed_format("W8A16", "pack-quantized", num_bits=8, type="int", group_size=128),
    "ct-w4a16": _compressed_format("W4A16", "pack-quantized", **_INT4, group_size=128),
    "ct-w4a16-asym": _compressed_format("W4A16_ASYM", "pack-quantized", **_INT4, group_size=128, symmetric=False),
    "ct-nvfp4": _compressed_format("NVFP4A16", "nvfp4-pack-quantized", **_FLOAT4, group_size=16),
    "ct-mxfp4": _compressed_format("MXFP4A16", "mxfp4-pack-quantized", **_FLOAT4, group_size=32),
    "ct-mxfp8": _compressed_format("MXFP8A16", "mxfp8-quantized", **_FLOAT8, group_size=32),
}


def is_projection(layer):
    return layer.endswith(("_proj", ".w1", ".w2", ".w3", "_proj_with_mqa", "in_proj_qkv", "in_proj_z"))


def quantise_folder(source, folder, kind, chosen=is_projection):
    """Copies a checkpoint twice: to `folder`/quantised, and with the same values unquantised to `folder`/reference."""
    config, write = FORMATS[kind]
    quantised, reference = {}, load_file(Path(source, "model.safetensors"))
    for key, tensor in reference.items():
        if key.endswith(("experts.gate_up_proj", "experts.down_proj")):  # Llama 4's, which are quantised one by one
            quantised |= _split_experts(key, tensor, write)
            continue
        layer, _, part = key.rpartition(".")
        if part == "weight" and tensor.ndim == 2 and chosen(layer):
            tensors, reference[key] = write(tensor.float())
            quantised |= {f"{layer}.{name}": each for name, each in tensors.items()}
        else:
            quantised[key] = tensor
    return (
        copy_with(source, Path(folder, "quantised"), quantised, quantization_config=config),
        copy_with(source, Path(folder, "reference"), reference),
    )


def _split_experts(key, stacked, write):
    """Quantises [experts, inputs, outputs] as separate layers, and puts the values that they stand for in `stacked`."""
    block, _, kind = key.rpartition(".")
    names, tensors = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,), {}
    for index, matrix in enumerate(stacked.mT):
        for name, weight in zip(names, matrix.chunk(len(names)), strict=True):
            parts, weight[:] = write(weight.contiguous())
            tensors |= {f"{block}.{index}.{name}.{part}": each for part, each in parts.items()}
    return tensors


def quantise_gpt_oss(source, folder):
    """Like `quantise_folder`, for gpt-oss's own layout of MXFP4."""
    reference = load_file(Path(source, "model.safetensors"))
    quantised = dict(reference)
    for key in [key for key in reference if key.endswith("_proj")]:
        experts, _, outputs = quantised.pop(key).shape
        tensors, values = mxfp4(reference[key].mT.flatten(0, 1))
        quantised[f"{key}_blocks"] = tensors["weight"].reshape(experts, outputs, -1, 16)
        quantised[f"{key}_scales"] = tensors["weight_scale"].reshape(experts, outputs, -1)
        reference[key] = values.unflatten(0, (experts, outputs)).mT
    return (
        copy_with(source, Path(folder, "quantised"), quantised, quantization_config={"quant_method": "mxfp4"}),
        copy_with(source, Path(folder, "reference"), reference),
    )


def copy_with(source, folder, tensors, **config):
    """Copies a checkpoint, with other tensors and with changes to its config."""
    folder.mkdir(parents=True)
    for file in Path(source).iterdir():
        if file.suffix != ".safetensors":
            (folder / file.name).write_bytes(file.read_bytes())
    save_file({key: each.contiguous() for key, each in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads(Path(source, "config.json").read_text()) | config))
    return str(folder)
