"""The structures and functions of csrc/, for ctypes."""

import ctypes
from ctypes import POINTER, Structure, c_float, c_int, c_int32, c_long, c_void_p
from pathlib import Path
from typing import Any

import torch

KINDS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.int8: 3}
GROUP = 4  # panels in a task of linear.c


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Linear(Structure):
    _fields_ = _fields(c_void_p, "weight scale bias") + _fields(c_int32, "inputs outputs kind")


class Pass(Structure):
    _fields_ = _fields(c_void_p, "positions owners tables") + _fields(c_int32, "tokens table_width")


class Attention(Structure):
    _fields_ = (
        _fields(c_void_p, "keys values")
        + _fields(c_int32, "heads kv_heads head_dim block_size kind window")
        + _fields(c_float, "scale softcap")
    )


class Layer(Structure):
    _fields_ = (
        _fields(c_void_p, "attention_norm mlp_norm query_norm key_norm")
        + _fields(Linear, "qkv output gate_up down")
        + _fields(Attention, "attention")
    )


class Llama(Structure):
    _fields_ = (
        ("layers", POINTER(Layer)),
        *_fields(c_void_p, "final_norm rotations"),
        ("head", Linear),
        ("layer_count", c_int32),
        ("epsilon", c_float),
    )


def address(tensor: torch.Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def open_library(path: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(path))
    pointer = c_void_p
    for name, result, arguments in (
        ("md_lanes", c_int, []),
        ("md_team_open", pointer, [c_int]),
        ("md_team_close", None, [pointer]),
        ("md_linear", None, [pointer, POINTER(Linear), pointer, c_int, pointer, c_int]),
        ("md_attention", None, [pointer, POINTER(Attention), POINTER(Pass), pointer, pointer]),
        ("md_llama", None, [pointer, POINTER(Llama), POINTER(Pass), pointer, pointer, c_int, pointer]),
        ("md_pick", None, [pointer, pointer, c_int, c_long, c_int, pointer, pointer, pointer]),
    ):
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library
