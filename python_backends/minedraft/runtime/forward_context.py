"""The interface of a forward pass: what it is given, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

from torch import Tensor

from minedraft.runtime.attention_metadata import AttentionMetadata
from minedraft.runtime.backends.base import Backend
from minedraft.runtime.kv_cache import LayerCache


class AttentionContext(Protocol):
    """Stores and attends to KV for the attention layers: in a paged cache, or in plain tensors for training."""

    @property
    def positions(self) -> Tensor: ...

    def store(self, layer: int, keys: Tensor, values: Tensor) -> None: ...

    def attend(
        self, layer: int, queries: Tensor, scale: float, softcap: float = 0.0, bounds: Tensor | None = None
    ) -> Tensor: ...


@dataclass(frozen=True)
class ForwardContext:
    """The `AttentionContext` of one pass over the paged KV cache."""

    backend: Backend
    kv_cache: list[LayerCache]
    metadata: AttentionMetadata

    @property
    def positions(self) -> Tensor:
        return self.metadata.positions

    def store(self, layer: int, keys: Tensor, values: Tensor) -> None:
        self.backend.attention.store(self.kv_cache[layer], self.metadata, keys, values)

    def attend(
        self, layer: int, queries: Tensor, scale: float, softcap: float = 0.0, bounds: Tensor | None = None
    ) -> Tensor:
        return self.backend.attention.attend(self.kv_cache[layer], self.metadata, queries, scale, softcap, bounds)


class ModelOutput(NamedTuple):
    logits: Tensor  # float32, for each of `logits_indices`. A draft head returns its own hidden state here instead.
    hidden_states: Tensor | None = None  # for a draft head: every token's, laid out as its `HiddenStateSpec` says


# (input ids, context, the target's hidden state for each token if this is a draft head) -> output
Forward = Callable[[Tensor, ForwardContext, Tensor | None], ModelOutput]


@runtime_checkable
class SiblingForward(Protocol):
    """A forward that may take siblings. A sibling sees the positions before its own, and its KV is not cached."""

    takes_siblings: bool

    def store_sibling(self, metadata: AttentionMetadata, token_index: int) -> None:
        """Caches the KV of a sibling of the last pass, in place of the draft at its position."""


@runtime_checkable
class SplitForward(Protocol):
    """A language model whose output head can run separately, outside a CUDA graph."""

    def forward_body(self, tokens: Tensor, forward_context: ForwardContext) -> ModelOutput: ...

    def compute_logits(self, hidden: Tensor) -> Tensor: ...
