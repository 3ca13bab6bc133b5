"""The structures and functions of csrc/, for ctypes."""

import ctypes
from ctypes import POINTER, Structure, c_float, c_int, c_int32, c_int64, c_long, c_void_p
from pathlib import Path
from typing import Any

import torch

from minedraft.runtime.layout import Layout
from minedraft.runtime.pages import Pages

KINDS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.int8: 3}
GROUP = 4  # panels in a task of linear.c
SLAB_GROUP_BYTES, PATCH_BYTES = 24, 8  # of slabs.h
SLAB_SPARE_BYTES = 16384  # the streams' skew, and a last slab that is unpacked as if it were whole


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Linear(Structure):
    _fields_ = _fields(c_void_p, "weight scale bias groups patches") + _fields(c_int32, "inputs outputs kind small_l1")


class Pass(Structure):
    _fields_ = _fields(c_void_p, "positions owners tables") + _fields(c_int32, "tokens table_width")

    @classmethod
    def of(cls, layout: Layout) -> "Pass":
        addresses = map(address, (layout.positions, layout.owners, layout.tables))
        return cls(*addresses, len(layout.positions), layout.tables.stride(0))


class Heads(Structure):
    _fields_ = (("data", c_void_p), ("stride", c_int64))


class Attention(Structure):
    _fields_ = (
        _fields(c_void_p, "keys values")
        + _fields(c_int32, "heads kv_heads head_dim block_size kind window")
        + _fields(c_float, "scale softcap")
    )

    @classmethod
    def of(cls, pages: Pages, heads: int = 0, scale: float = 0.0, softcap: float = 0.0) -> "Attention":
        _, kv_heads, head_dim, block_size = pages.keys.shape
        sizes = (heads, kv_heads, head_dim, block_size, KINDS[pages.keys.dtype], pages.window)
        return cls(pages.keys.data_ptr(), pages.values.data_ptr(), *sizes, scale, softcap)


class Layer(Structure):
    _fields_ = (
        _fields(c_void_p, "attention_norm mlp_norm query_norm key_norm")
        + _fields(Linear, "qkv output gate_up down")
        + _fields(Attention, "attention")
    )


class Llama(Structure):
    _fields_ = (
        ("layers", POINTER(Layer)),
        *_fields(c_void_p, "final_norm rotations taps"),
        ("head", Linear),
        *_fields(c_int32, "layer_count tap_count"),
        ("epsilon", c_float),
    )


def address(tensor: torch.Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def has_slabs(library: ctypes.CDLL) -> bool:
    """Whether its bfloat16 weights take the form of slabs.h."""
    return hasattr(library, "md_pack_slabs")


def open_library(path: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(path))
    pointer = c_void_p
    for name, result, arguments in (
        ("md_lanes", c_int, []),
        ("md_l1_bytes", c_long, []),
        ("md_team_open", pointer, [c_int]),
        ("md_team_close", None, [pointer]),
        ("md_linear", None, [pointer, POINTER(Linear), pointer, c_int, pointer, c_int]),
        ("md_plan_slabs", c_long, [pointer, pointer, c_int, c_int, pointer]),
        ("md_pack_slabs", None, [pointer, pointer, c_int, c_int, pointer, pointer, pointer, c_int]),
        ("md_store", None, [pointer, POINTER(Attention), POINTER(Pass), Heads, Heads]),
        ("md_attend", None, [pointer, POINTER(Attention), POINTER(Pass), Heads, pointer, pointer]),
        ("md_llama", None, [pointer, POINTER(Llama), POINTER(Pass), pointer, pointer, c_int, pointer, pointer]),
        ("md_pick", None, [pointer, pointer, c_int, c_long, c_int, pointer, pointer, pointer]),
    ):
        if name.endswith("slabs") and not has_slabs(library):
            continue
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library
