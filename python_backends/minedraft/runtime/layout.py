"""Where each token of a packed batch stands."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from minedraft.runtime.native import abi


class Span(NamedTuple):
    """Positions start..end of one sequence. The pass returns logits for its last `logits` tokens."""

    start: int
    end: int
    blocks: list[int]
    logits: int


@dataclass(frozen=True)
class Layout:
    spans: Sequence[Span]
    positions: NDArray[np.int32]  # [tokens]
    owners: NDArray[np.int32]  # [tokens]: the index of the span
    tables: NDArray[np.int32]  # [spans, most blocks]
    wanted: NDArray[np.int32]  # the tokens whose logits are returned

    @classmethod
    def of(cls, spans: Sequence[Span]) -> "Layout":
        positions: list[int] = []
        owners: list[int] = []
        wanted: list[int] = []
        tables = np.zeros((len(spans), max(len(span.blocks) for span in spans)), np.int32)
        for index, span in enumerate(spans):
            positions += range(span.start, span.end)
            owners += [index] * (span.end - span.start)
            wanted += range(len(positions) - span.logits, len(positions))
            tables[index, : len(span.blocks)] = span.blocks
        return cls(spans, np.array(positions, np.int32), np.array(owners, np.int32), tables, np.array(wanted, np.int32))

    @cached_property
    def native(self) -> abi.Pass:
        addresses = (array.ctypes.data for array in (self.positions, self.owners, self.tables))
        return abi.Pass(*addresses, len(self.positions), self.tables.shape[1])
