"""Reads the tensors of a folder that gguf_folder.py wrote, under transformers' names and in its order of rows."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from minedraft.checkpoints.files import read_json
from minedraft.checkpoints.formats.ggml import read_blocks
from minedraft.checkpoints.formats.stored import StoredWeight

INDEX = "gguf_tensors.json"  # for each tensor: its type, its shape, and its offset and size in the file
FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def open_gguf(file: Path) -> dict[str, Callable[[], Tensor | StoredWeight]]:
    """Maps the file, and returns a function for each tensor. A quantised one is a `StoredWeight`."""
    config = read_json(file.parent / "config.json")
    data = torch.from_file(str(file), shared=False, size=file.stat().st_size, dtype=torch.uint8)
    readers: dict[str, Callable[[], Tensor | StoredWeight]] = {}
    for name, (kind, shape, offset, size) in read_json(file.parent / INDEX).items():
        own = data[offset : offset + size]
        if "{}" in name:
            for index, part in enumerate(own.view(shape[0], -1)):
                readers[name.format(index)] = partial(_read, config, name, part, kind, shape[1:])
        else:
            readers[name] = partial(_read, config, name, own, kind, shape)
    return readers


def _read(config: dict[str, Any], name: str, data: Tensor, kind: str, shape: list[int]) -> Tensor | StoredWeight:
    tensor = data.view(FLOATS[kind]).view(shape) if kind in FLOATS else read_blocks(data, kind, *shape)
    if config["model_type"] in ("llama", "mixtral") and (".q_proj." in name or ".k_proj." in name):
        # llama.cpp rotates neighbours, so its converter interleaves the two halves of each head.
        rows = torch.arange(shape[0]).view(-1, config["head_dim"] // 2, 2).mT.flatten()
        return tensor[rows] if isinstance(tensor, Tensor) else tensor.select(rows)
    if config["model_type"] == "gemma3_text" and name.endswith("norm.weight") and isinstance(tensor, Tensor):
        return tensor - 1  # Gemma scales by 1 + weight, and the converter stores that sum
    return tensor
