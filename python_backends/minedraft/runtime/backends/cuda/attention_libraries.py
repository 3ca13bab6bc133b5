"""Paged attention by FlashAttention 3 or FlashInfer, for `--attention-backend`. Neither is batch-invariant."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from minedraft.errors import StartupError
from minedraft.runtime.attention_metadata import AttentionMetadata
from minedraft.runtime.backends.cuda.attention import PREFILL_TOKENS
from minedraft.runtime.kv_cache import LayerCache

_FLASHINFER_WORKSPACE_BYTES = 256 << 20


class AttentionLibrary(ABC):
    """Causal attention over our KV cache by another package."""

    @abstractmethod
    def supports(self, cache: LayerCache, num_tokens: int) -> bool:
        """Whether it can compute this layer in a pass of this size. If not, our kernels do."""

    @abstractmethod
    def attend(
        self, cache: LayerCache, metadata: AttentionMetadata, queries: Tensor, scale: float, softcap: float
    ) -> Tensor:
        """Like `AttentionBackend.attend`."""


def _import(backend: str, module: str, package: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise StartupError(
            f"--attention-backend {backend} needs {package}, which cannot be imported ({error}). "
            "Install it, or leave out the flag."
        ) from error


def _context_lengths(metadata: AttentionMetadata) -> Tensor:
    """Each sequence's last position plus one. A sequence without tokens gets that of the one before it."""
    return metadata.positions.index_select(0, metadata.query_start_loc[1:] - 1) + 1


class FlashAttention(AttentionLibrary):
    """FlashAttention 3. Version 2 is not used, since it needs blocks of 256 tokens."""

    def __init__(self) -> None:
        self._package = _import("flash_attn", "flash_attn_interface", "FlashAttention 3")

    def supports(self, cache: LayerCache, num_tokens: int) -> bool:
        head_dim = cache.values.shape[3]
        return cache.values.element_size() == 2 and head_dim % 8 == 0 and head_dim <= 256

    def attend(
        self, cache: LayerCache, metadata: AttentionMetadata, queries: Tensor, scale: float, softcap: float
    ) -> Tensor:
        starts = metadata.query_start_loc
        output: Tensor = self._package.flash_attn_with_kvcache(
            queries,
            cache.keys.permute(0, 3, 1, 2),  # it takes [blocks, block_size, kv_heads, head_dim], with any strides
            cache.values.transpose(1, 2),
            cache_seqlens=_context_lengths(metadata) * (starts[1:] > starts[:-1]),
            page_table=metadata.block_tables[cache.group],
            cu_seqlens_q=starts,
            max_seqlen_q=len(queries),  # an upper bound that holds for every replay of a graph
            softmax_scale=scale,
            causal=True,
            window_size=(cache.window - 1, 0) if cache.window else (-1, -1),
            softcap=softcap,
        )
        return output


class FlashInfer(AttentionLibrary):
    """FlashInfer, for prefill only: it plans each pass on the host, which a CUDA graph cannot capture."""

    def __init__(self) -> None:
        self._package = _import("flashinfer", "flashinfer", "the flashinfer-python package")
        self._workspace: Tensor | None = None
        # For each kind of layer: its wrapper, and the pass that it was last planned for.
        self._plans: dict[tuple[object, ...], tuple[Any, AttentionMetadata]] = {}

    def supports(self, cache: LayerCache, num_tokens: int) -> bool:
        head_dim = cache.values.shape[3]
        return num_tokens > PREFILL_TOKENS and cache.values.element_size() == 2 and head_dim in (64, 128, 256)

    def attend(
        self, cache: LayerCache, metadata: AttentionMetadata, queries: Tensor, scale: float, softcap: float
    ) -> Tensor:
        kind = cache.group, cache.window, cache.values.shape, queries.shape[1], scale, softcap
        wrapper, planned = self._plans.get(kind) or (self._new_wrapper(queries.device), None)
        if planned is not metadata:
            _, kv_heads, block_size, head_dim = cache.values.shape
            lengths, tables = _context_lengths(metadata), metadata.block_tables[cache.group]
            counts = (lengths + block_size - 1) // block_size
            wrapper.plan(
                metadata.query_start_loc,
                torch.cat([counts.new_zeros(1), counts.cumsum(0, dtype=torch.int32)]),
                tables[torch.arange(tables.shape[1], device=tables.device) < counts[:, None]],
                (lengths - 1) % block_size + 1,
                *(queries.shape[1], kv_heads, head_dim, block_size),
                causal=True,
                sm_scale=scale,
                window_left=cache.window - 1,
                logits_soft_cap=softcap,
                q_data_type=queries.dtype,
                kv_data_type=cache.values.dtype,
            )
            self._plans[kind] = wrapper, metadata
        output: Tensor = wrapper.run(queries, (cache.keys.transpose(2, 3), cache.values))
        return output

    def _new_wrapper(self, device: torch.device) -> Any:
        if self._workspace is None:
            self._workspace = torch.zeros(_FLASHINFER_WORKSPACE_BYTES, dtype=torch.uint8, device=device)
        return self._package.BatchPrefillWithPagedKVCacheWrapper(self._workspace, "HND")


LIBRARIES: Mapping[str, Callable[[], AttentionLibrary]] = {"flash_attn": FlashAttention, "flashinfer": FlashInfer}
