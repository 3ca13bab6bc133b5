"""ctypes declarations of the structures and functions in csrc/. The fields must stay in the same order as there."""

import ctypes
from ctypes import POINTER, Structure, c_float, c_int, c_int32, c_int64, c_long, c_void_p
from typing import Any

import torch

from minedraft.runtime import attention_metadata
from minedraft.runtime.kv_cache import LayerCache

DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
QUANTIZED = 4  # the last `Dtype` of kernels.h
GROUP = 4  # GROUP in linear.h: the panels that one task computes
SLAB_GROUP_BYTES, PATCH_BYTES = 24, 8  # the sizes of SlabGroup and Patch in slabs.h
SLAB_SPARE_BYTES = 16384  # covers STREAM_SKEW, and reading a partial last slab as if it were whole


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Linear(Structure):
    _fields_ = _fields(c_void_p, "weight bias groups patches") + _fields(c_int32, "inputs outputs dtype small_l1")


class AttentionMetadata(Structure):
    _fields_ = (
        _fields(c_void_p, "positions request_indices block_tables")
        + _fields(c_int32, "tokens table_width group_stride siblings")
        + _fields(c_void_p, "sibling_kv")
    )

    @classmethod
    def of(
        cls, metadata: attention_metadata.AttentionMetadata, sibling_kv: torch.Tensor | None = None
    ) -> "AttentionMetadata":
        addresses = map(address, (metadata.positions, metadata.request_indices, metadata.block_tables))
        group_stride, table_width, _ = metadata.block_tables.stride()
        sizes = len(metadata.positions), table_width, group_stride, metadata.num_siblings
        return cls(*addresses, *sizes, address(sibling_kv))


class Heads(Structure):
    _fields_ = (("data", c_void_p), ("stride", c_int64))


class Attention(Structure):
    _fields_ = (
        _fields(c_void_p, "keys values")
        + _fields(c_int32, "heads kv_heads head_dim block_size dtype window group bf16_products")
        + _fields(c_float, "scale softcap")
        + _fields(c_void_p, "sinks")
    )

    @classmethod
    def of(
        cls, cache: LayerCache, heads: int = 0, scale: float = 0.0, softcap: float = 0.0, *, bf16_products: bool = False
    ) -> "Attention":
        _, kv_heads, head_dim, block_size = cache.keys.shape
        sizes = (heads, kv_heads, head_dim, block_size, DTYPES[cache.keys.dtype], cache.window, cache.group)
        return cls(cache.keys.data_ptr(), cache.values.data_ptr(), *sizes, bf16_products, scale, softcap)


class Layer(Structure):
    _fields_ = (
        _fields(c_void_p, "attention_norm mlp_norm query_norm key_norm")
        + _fields(c_void_p, "attention_output_norm mlp_output_norm cos_sin_cache delta_net moe latent")
        + _fields(Linear, "qkv_proj gates_proj o_proj gate_up_proj down_proj")
        + _fields(Attention, "attention")
        + _fields(c_void_p, "qkv_lora gates_lora o_lora gate_up_lora down_lora")
    )


class Llama(Structure):
    _fields_ = (
        ("layers", POINTER(Layer)),
        *_fields(c_void_p, "final_norm output_depths query_scales"),
        ("lm_head", Linear),
        *_fields(c_int32, "layer_count output_count rotary_dim activation gated_attention"),
        *_fields(c_float, "epsilon residual_scale logit_scale logit_softcap"),
        *_fields(c_void_p, "lm_head_lora token_adapters logit_adapters"),
    )


def address(tensor: torch.Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def has_slabs(library: ctypes.CDLL) -> bool:
    """Whether this build stores bfloat16 weights in the 12-bit layout of slabs.h."""
    return hasattr(library, "md_pack_slabs")


def declare_functions(library: ctypes.CDLL) -> ctypes.CDLL:
    """Sets the signatures of the library's functions, and returns it."""
    pointer = c_void_p
    for name, result, arguments in (
        ("md_lanes", c_int, []),
        ("md_l1_bytes", c_long, []),
        ("md_thread_pool_create", pointer, [c_int]),
        ("md_thread_pool_destroy", None, [pointer]),
        ("md_linear", None, [pointer, POINTER(Linear), pointer, c_int, pointer, c_int]),
        ("md_plan_slabs", c_long, [pointer, pointer, c_int, c_int, pointer]),
        ("md_pack_slabs", None, [pointer, pointer, c_int, c_int, pointer, pointer, pointer, c_int]),
        ("md_store", None, [pointer, POINTER(Attention), POINTER(AttentionMetadata), Heads, Heads]),
        ("md_attend", None, [pointer, POINTER(Attention), POINTER(AttentionMetadata), Heads, pointer, pointer]),
        (
            "md_llama",
            None,
            [pointer, POINTER(Llama), POINTER(AttentionMetadata), pointer, pointer, pointer, c_int, pointer, pointer],
        ),
        ("md_store_sibling", None, [pointer, POINTER(Llama), POINTER(AttentionMetadata), c_int]),
        ("md_penalize", None, [pointer, pointer, c_int, c_long, c_int, pointer, c_long, pointer, pointer]),
        ("md_sample", None, [pointer, pointer, c_int, c_long, c_int, pointer, pointer, pointer]),
    ):
        if name.endswith("slabs") and not has_slabs(library):
            continue
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library
