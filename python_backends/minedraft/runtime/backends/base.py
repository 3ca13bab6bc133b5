"""The interfaces that each device implements, one for each operation, and the set of them that a worker uses."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import torch
from torch import Tensor

from minedraft.runtime.attention_metadata import AttentionMetadata
from minedraft.runtime.backends.cpu.library import Library
from minedraft.runtime.backends.experts import ExpertsBackend
from minedraft.runtime.backends.linear import DenseLinearMethod
from minedraft.runtime.backends.sampling import SamplingBackend
from minedraft.runtime.backends.weight_only import WeightOnlyLinearMethod
from minedraft.runtime.kv_cache import LayerCache


class AttentionBackend(ABC):
    """Writes the paged KV cache, and computes attention over it."""

    # The memory layout that it needs for keys. True: [block_size, head_dim], like values. False: the transpose.
    keys_by_slot = False

    @abstractmethod
    def store(self, cache: LayerCache, metadata: AttentionMetadata, keys: Tensor, values: Tensor) -> None:
        """Writes each token's keys and values, both [tokens, kv_heads, head_dim], to the slot of its position.

        A backend that masks with weights of 0 must store a value that is not finite as 0, and make its key NaN.
        Otherwise 0 times that value would also give NaN to the earlier tokens, which do not attend to it.

        In a latent cache, a value is the start of its key. The rest of that key is then what becomes NaN.
        """

    @abstractmethod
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
        """Computes attention over the cache. `queries` and the result are [tokens, heads, the width of a key or value].

        Attention is causal, within the layer's sliding window if it has one. `bounds`, int32 [tokens, 2], replaces
        that mask with the first and last position that each query sees. Neither bound may decrease along a sequence.
        `sinks`, [heads], is one more logit in each softmax. It is not scaled, and its value is zero.
        """


class FusedOps(ABC):
    """Kernels that each replace several torch operations of a decoder layer. They do not support autograd."""

    @abstractmethod
    def rms_norm(self, x: Tensor, weight: Tensor | None, epsilon: float, offset: float = 0.0) -> Tensor:
        """Normalises the last dimension of `x`, and multiplies it by `weight + offset`."""

    @abstractmethod
    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
        """Returns the `rms_norm` of `x + residual`, and that sum."""

    @abstractmethod
    def silu_and_mul(self, gate_up: Tensor) -> Tensor:
        """Returns the SiLU of each row's first half times its second half."""

    @abstractmethod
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
        """Normalises and rotates each head of the queries and keys, stores keys and values, and returns the queries.

        `qkv` is [tokens, heads + 2 * kv_heads, head_dim]. `norm_weights` are those of the queries and of the keys.
        If `gated`, a gate follows each query, and is skipped. `rotation` may cover only a head's start.
        """


@dataclass(frozen=True)
class Backend:
    """The implementation of each operation on one device. `layers.linear` chooses linear methods from it."""

    attention: AttentionBackend
    sampling: SamplingBackend
    description: str  # for logs and benchmark results
    supports_graphs: bool = False  # no operation reads a value back to the host, so a CUDA graph can capture them
    cpu_library: Library | None = None  # the native CPU kernels, if this backend runs on them
    dense_linear: DenseLinearMethod = field(default_factory=DenseLinearMethod)  # for unquantised, unpacked weights
    fused: FusedOps | None = None  # without them, the layers use torch's operations
    experts: ExpertsBackend = field(default_factory=ExpertsBackend)
    weight_only_linear: WeightOnlyLinearMethod = field(default_factory=WeightOnlyLinearMethod)  # quantised checkpoints

    @property
    def packs_weights(self) -> bool:
        """Whether dense weights are repacked for the native CPU kernels, which alone support int8."""
        return self.cpu_library is not None

    def activation_dtype(self, weight_dtype: torch.dtype) -> torch.dtype:
        """The dtype of activations in our own layers. The native CPU kernels take float32 for any weights."""
        return torch.float32 if self.packs_weights else weight_dtype


def flatten_heads(heads: Tensor) -> Tensor:
    """Turns [tokens, heads, head_dim] into [tokens, heads * head_dim] with contiguous rows. Copies only if it must."""
    rows = heads.flatten(1)
    return rows if rows.stride(1) == 1 else rows.contiguous()
