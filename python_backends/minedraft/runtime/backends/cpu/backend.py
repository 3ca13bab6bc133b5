"""The backend on the native CPU kernels, and the choice of their instruction set."""

import logging
import os

import torch
from torch import Tensor

from minedraft.errors import StartupError
from minedraft.runtime.attention_metadata import AttentionMetadata
from minedraft.runtime.backends.base import AttentionBackend, Backend, flatten_heads
from minedraft.runtime.backends.cpu import abi
from minedraft.runtime.backends.cpu.build import INSTRUCTION_SETS, KernelsUnavailableError, supported_instruction_sets
from minedraft.runtime.backends.cpu.experts import CpuExperts
from minedraft.runtime.backends.cpu.library import Library
from minedraft.runtime.backends.cpu.sampling import CpuSampling
from minedraft.runtime.kv_cache import LayerCache

logger = logging.getLogger(__name__)


class CpuAttention(AttentionBackend):
    """Paged attention by csrc/attention.c. `bf16_products` is the field of `Attention` in csrc/kernels.h."""

    def __init__(self, library: Library, *, bf16_products: bool = False) -> None:
        self._library, self._bf16_products = library, bf16_products

    def store(self, cache: LayerCache, metadata: AttentionMetadata, keys: Tensor, values: Tensor) -> None:
        keys = flatten_heads(keys.float())
        values = keys if cache.latent else flatten_heads(values.float())
        self._library.functions.md_store(
            self._library.thread_pool,
            abi.Attention.of(cache),
            abi.AttentionMetadata.of(metadata),
            _heads(keys),
            _heads(values),
        )

    def attend(
        self,
        cache: LayerCache,
        metadata: AttentionMetadata,
        queries: Tensor,
        scale: float,
        softcap: float = 0.0,
        bounds: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        rows, out = flatten_heads(queries.float()), torch.empty(queries.shape, dtype=torch.float32)
        attention = abi.Attention.of(cache, queries.shape[1], scale, softcap, bf16_products=self._bf16_products)
        sinks = None if sinks is None else sinks.float()
        attention.sinks = abi.address(sinks)
        self._library.functions.md_attend(
            self._library.thread_pool,
            attention,
            abi.AttentionMetadata.of(metadata),
            _heads(rows),
            abi.address(bounds),
            out.data_ptr(),
        )
        return out[..., : cache.values.shape[3]].to(queries.dtype)  # the kernel takes all of a latent row as its value


def _heads(rows: Tensor) -> abi.Heads:
    return abi.Heads(rows.data_ptr(), rows.stride(0))


def cpu_backend(instruction_set: str, threads: int) -> Backend:
    """Builds the kernels for `instruction_set` if they are not cached, and starts their thread pool."""
    library = Library(instruction_set, threads)
    description = f"native {instruction_set} kernels, {threads} thread{'s' * (threads > 1)}"
    experts = CpuExperts(library, threads)
    return Backend(CpuAttention(library), CpuSampling(library), description, cpu_library=library, experts=experts)


def best_cpu_backend(threads: int) -> Backend:
    """Uses the instruction set that MINEDRAFT_KERNELS names, or else the fastest that this CPU and compiler support."""
    supported = supported_instruction_sets()
    wanted = os.environ.get("MINEDRAFT_KERNELS", "")
    if wanted and wanted not in supported:
        choose = "choose amx, avx512, avx512_vnni, avx512f, avx_vnni, avx2 or torch"
        problem = "this CPU lacks those instructions" if wanted in INSTRUCTION_SETS else choose
        raise StartupError(f"MINEDRAFT_KERNELS={wanted}: {problem}.")
    candidates = [wanted] if wanted else [name for name in supported if not name.endswith("emulated")]
    failures: list[KernelsUnavailableError] = []
    for name in candidates:
        try:
            backend = cpu_backend(name, threads)
        except KernelsUnavailableError as error:
            failures.append(error)
            continue
        if failures:
            logger.warning(
                "WARNING: using the slower %s kernels, because the %s kernels are unavailable: %s. %s",
                *(name, candidates[0], failures[0], failures[0].remedy),
            )
        return backend
    if failures:
        raise failures[-1]
    raise KernelsUnavailableError("this CPU has neither AVX-512 nor AVX2", "Use an x86-64 CPU with AVX2, or a GPU.")
