"""What a forward pass is given, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from minedraft.runtime.kernels import Kernels
from minedraft.runtime.layout import Layout
from minedraft.runtime.pages import Pages


class Context(Protocol):
    """Where attention layers keep their KV: in pages when serving, in plain tensors when training."""

    @property
    def positions(self) -> Tensor: ...

    def store(self, layer: int, keys: Tensor, values: Tensor) -> None: ...

    def attend(
        self, layer: int, queries: Tensor, scale: float, softcap: float = 0.0, bounds: Tensor | None = None
    ) -> Tensor: ...


@dataclass(frozen=True)
class PagedPass:
    kernels: Kernels
    pool: list[Pages]
    layout: Layout

    @property
    def positions(self) -> Tensor:
        return self.layout.positions

    def store(self, layer: int, keys: Tensor, values: Tensor) -> None:
        self.kernels.store(self.pool[layer], self.layout, keys, values)

    def attend(
        self, layer: int, queries: Tensor, scale: float, softcap: float = 0.0, bounds: Tensor | None = None
    ) -> Tensor:
        return self.kernels.attend(self.pool[layer], self.layout, queries, scale, softcap, bounds)


class Output(NamedTuple):
    wanted: Tensor  # for each wanted token: a model's float32 logits, or a head's state
    features: Tensor | None = None  # of every token, as the drafter's `Needs` lays them out


# (tokens, the pass, the target's features for each token if this is a head) -> output
Forward = Callable[[Tensor, PagedPass, Tensor | None], Output]
