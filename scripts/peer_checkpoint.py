#!/usr/bin/env python3
"""Round a dense model's projections to the nearest level, and write a compressed-tensors checkpoint for vLLM."""

import argparse
import json
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

GROUP = 128


def w8a8(weight: Tensor) -> dict[str, Tensor]:
    scales = (weight.abs().amax(1, keepdim=True) / 127).bfloat16()
    return {"weight": (weight / scales).round().clamp(-127, 127).to(torch.int8), "weight_scale": scales}


def w4a16(weight: Tensor) -> dict[str, Tensor]:
    groups = weight.view(len(weight), -1, GROUP)
    scales = (groups.abs().amax(2, keepdim=True) / 7.5).bfloat16()
    codes = ((groups / scales).round().clamp(-8, 7) + 8).long().view(len(weight), -1, 8)
    packed = (codes << 4 * torch.arange(8)).sum(2).to(torch.int32)
    return {"weight_packed": packed, "weight_scale": scales[..., 0], "weight_shape": torch.tensor(weight.shape)}


def quantization_config(scheme: str) -> dict[str, Any]:
    def integers(bits: int, strategy: str) -> dict[str, Any]:
        dynamic = strategy == "token"
        return {"num_bits": bits, "type": "int", "symmetric": True, "strategy": strategy, "dynamic": dynamic}

    if scheme == "w8a8":
        layout, group = "int-quantized", {"weights": integers(8, "channel"), "input_activations": integers(8, "token")}
    else:
        layout, group = "pack-quantized", {"weights": integers(4, "group") | {"group_size": GROUP}}
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "config_groups": {"group_0": {"targets": ["Linear"], **group}},
        "ignore": ["lm_head"],
        "quantization_status": "compressed",
    }


def main() -> None:
    schemes = {"w8a8": w8a8, "w4a16": w4a16}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scheme", choices=schemes)
    parser.add_argument("model", type=Path, help="a folder with one model.safetensors")
    parser.add_argument("output", type=Path, help="a new folder")
    arguments = parser.parse_args()
    tensors = load_file(arguments.model / "model.safetensors")
    shutil.copytree(arguments.model, arguments.output, ignore=shutil.ignore_patterns("*.safetensors"))
    for key in [key for key in tensors if key.endswith("proj.weight")]:
        parts = schemes[arguments.scheme](tensors.pop(key).float())
        tensors |= {key.removesuffix("weight") + name: part for name, part in parts.items()}
    save_file(tensors, arguments.output / "model.safetensors", {"format": "pt"})
    config = arguments.output / "config.json"
    declared = {"quantization_config": quantization_config(arguments.scheme)}
    config.write_text(json.dumps(json.loads(config.read_bytes()) | declared, indent=2))


if __name__ == "__main__":
    main()
