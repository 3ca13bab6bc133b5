"""The backend on the GPU kernels. They are registered as torch operators, so they also run on the meta device."""

from torch import Tensor

from minedraft.runtime.attention_metadata import AttentionMetadata
from minedraft.runtime.backends.base import AttentionBackend, Backend, FusedOps, flatten_heads
from minedraft.runtime.backends.cuda import attention, kv_write, rowwise
from minedraft.runtime.backends.cuda.attention_libraries import LIBRARIES, AttentionLibrary
from minedraft.runtime.backends.cuda.experts import TritonExperts
from minedraft.runtime.backends.cuda.linear import BatchInvariantLinearMethod
from minedraft.runtime.backends.cuda.sampling import TritonSampling
from minedraft.runtime.backends.cuda.weight_only import TritonWeightOnlyLinearMethod
from minedraft.runtime.backends.linear import DenseLinearMethod
from minedraft.runtime.kv_cache import LayerCache


class TritonAttention(AttentionBackend):
    """Paged attention by our kernels, or by `library` in the calls that it supports."""

    keys_by_slot = True

    def __init__(self, library: AttentionLibrary | None = None) -> None:
        self._library = library

    def store(self, cache: LayerCache, metadata: AttentionMetadata, keys: Tensor, values: Tensor) -> None:
        if cache.latent:
            whole_rows, _, *indices = _write_arguments(cache, metadata)
            kv_write.store_latent(flatten_heads(keys), values.shape[2], whole_rows, *indices)
        else:
            kv_write.store(flatten_heads(keys), flatten_heads(values), *_write_arguments(cache, metadata))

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
        rows = flatten_heads(queries).to(cache.keys.dtype)
        ordinary = bounds is None and sinks is None and not cache.latent
        if self._library and ordinary and self._library.supports(cache, len(rows)):
            output = self._library.attend(cache, metadata, rows.view(queries.shape), scale, float(softcap))
        else:
            indices = metadata.positions, bounds, metadata.query_start_loc, metadata.block_tables[cache.group]
            options = cache.window, scale, float(softcap), sinks, queries.shape[2] - cache.values.shape[3]
            output = attention.attend(rows, cache.keys, cache.values, *indices, *options)
        return output.view(*queries.shape[:2], cache.values.shape[3]).to(queries.dtype)


class TritonFusedOps(FusedOps):
    def rms_norm(self, x: Tensor, weight: Tensor | None, epsilon: float, offset: float = 0.0) -> Tensor:
        normed: Tensor = rowwise.rms_norm(x, weight, epsilon, offset)
        return normed

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
        outputs: tuple[Tensor, Tensor] = rowwise.add_rms_norm(x, residual, weight, epsilon)
        return outputs

    def silu_and_mul(self, gate_up: Tensor) -> Tensor:
        activated: Tensor = rowwise.silu_and_mul(gate_up)
        return activated

    def rotate_and_store(
        self,
        cache: LayerCache,
        metadata: AttentionMetadata,
        qkv: Tensor,
        rotation: tuple[Tensor, Tensor],
        norm_weights: tuple[Tensor, Tensor] | None,
        epsilon: float,
        *,
        gated: bool = False,
    ) -> Tensor:
        queries: Tensor = kv_write.rotate_and_store(
            qkv, *_write_arguments(cache, metadata), *rotation, *(norm_weights or (None, None)), epsilon, gated
        )
        return queries


def _write_arguments(cache: LayerCache, metadata: AttentionMetadata) -> tuple[Tensor, ...]:
    return cache.keys, cache.values, metadata.positions, metadata.request_indices, metadata.block_tables[cache.group]


def triton_backend(*, batch_invariant: bool = True, attention_backend: str = "triton") -> Backend:
    """Raises a `StartupError` if `attention_backend` names a library that cannot be used."""
    library = None if attention_backend == "triton" else LIBRARIES[attention_backend]()
    description = "Triton kernels" + (f" with {attention_backend}" if library else "")
    return Backend(
        TritonAttention(library),
        TritonSampling(),
        description if batch_invariant else f"{description}, not batch-invariant",
        supports_graphs=True,
        dense_linear=BatchInvariantLinearMethod() if batch_invariant else DenseLinearMethod(),
        fused=TritonFusedOps(),
        experts=TritonExperts(),
        weight_only_linear=TritonWeightOnlyLinearMethod(),
    )
