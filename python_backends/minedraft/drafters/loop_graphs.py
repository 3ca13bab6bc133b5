"""A drafter's whole loop of k steps, picks included, as one graph for each bucket of rows and of k."""

from functools import partial

import torch
from torch import Tensor

from minedraft.drafters.method import Drafted, State, Stepper, Turn
from minedraft.protocol import Batch, Row
from minedraft.runtime.graphs import Graphs, buckets
from minedraft.runtime.layout import Layout, block_tables, upload
from minedraft.runtime.model import Model
from minedraft.sampling.picking import Pick
from minedraft.sampling.static import StaticSampler

_ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_COUNTS = (1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 33)


class LoopGraphs:
    """Every row runs all the steps of its bucket. Past its own blocks it writes to the spare one, as padding rows do.

    `state` is one row of what the pass before the loop gives.
    """

    def __init__(
        self, model: Model, graphs: Graphs, step: Stepper, state: Tensor, most_rows: int, most_drafts: int
    ) -> None:
        self._model, self._graphs, self._step = model, graphs, step
        info, device = model.info, model.device
        self._rows, self._counts = buckets(_ROWS, most_rows), buckets(_COUNTS, min(most_drafts, info.max_model_len))
        rows, count = self._rows[-1], self._counts[-1]
        self._sampler = StaticSampler(model.kernels, rows, info.vocab_size, device)
        self._state = state.new_zeros(rows, state.shape[1])
        self._anchors = torch.zeros(rows, dtype=torch.long, device=device)
        self._lasts = torch.zeros(rows, dtype=torch.int32, device=device)
        width = -(-max(info.max_model_len, 1 + info.block) // info.block_size)
        self._tables = torch.full((rows, width), info.num_blocks, dtype=torch.int32, device=device)
        self._drafts = torch.zeros(rows, count, dtype=torch.long, device=device)
        self._confidences = torch.zeros(rows, count, device=device)

        graphs.check(partial(self._work, rows, min(2, count), True))
        for key in reversed(
            [(r, c, processed) for r in self._rows for c in self._counts for processed in (False, True)]
        ):
            graphs.capture(key, partial(self._work, *key))

    def fits(self, rows: list[Row]) -> bool:
        count = max(row.picks for row in rows)
        if len(rows) > self._rows[-1] or count > self._counts[-1]:
            return False
        return max(row.end for row in rows) + self._reach(count) <= self._model.info.max_model_len

    def __call__(self, batch: Batch, rows: list[Row], state: Tensor, anchors: Tensor, picks: list[Pick]) -> Drafted:
        info, real, wanted = self._model.info, len(rows), max(row.picks for row in rows)
        size, count = _bucket(self._rows, real), _bucket(self._counts, wanted)
        width = -(-(max(row.end for row in rows) + self._reach(wanted)) // info.block_size)
        tables = block_tables([row.blocks[:width] for row in rows] + [[]] * (size - real), info.num_blocks, width)
        self._tables[:size, :width].copy_(tables, non_blocking=True)
        self._lasts[:size].copy_(upload([row.end - 1 for row in rows] + [0] * (size - real), None), non_blocking=True)
        self._state[:real], self._anchors[:real] = state, anchors
        self._graphs.replay((size, count, self._sampler.load(picks, batch.target_vocab_size)))
        confidences = self._confidences[:real, :count].tolist()
        return self._drafts[:real, :count], [own[: row.picks] for own, row in zip(confidences, rows, strict=True)]

    def _reach(self, count: int) -> int:
        """Positions that the loop writes past a row's end."""
        return max(_bucket(self._counts, count) - 1, self._model.info.block)

    def _work(self, rows: int, count: int, processed: bool) -> None:
        state, previous = State((self._state[:rows],)), self._anchors[:rows]
        for depth in range(count):
            paged = self._model.paged(Layout.uniform(self._lasts[:rows] + depth, self._tables[:rows]))
            scores, state, stated = self._step(state, Turn(depth, count, previous, paged))
            previous, confidence = self._sampler.pick(scores, depth, processed)
            self._drafts[:rows, depth].copy_(previous)
            self._confidences[:rows, depth].copy_(confidence if stated is None else stated)


def _bucket(sizes: list[int], needed: int) -> int:
    return next(size for size in sizes if size >= needed)
