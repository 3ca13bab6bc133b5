"""A loaded model with its KV pool."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from minedraft.errors import WorkerError
from minedraft.protocol import WARM_UP_TOKENS, Row, WorkerInfo
from minedraft.runtime.attention import Pages
from minedraft.runtime.layout import Layout, Span
from minedraft.runtime.native.kernels import Kernels

Forward = Callable[[Tensor, Layout, list[Pages]], Tensor]


@dataclass
class Model:
    info: WorkerInfo
    device: torch.device
    kernels: Kernels | None
    forward: Forward
    pool: list[Pages]

    def run(self, tokens: Tensor, spans: Sequence[Span]) -> Tensor:
        """Computes the packed `tokens`; returns float32 logits[wanted tokens, vocabulary]."""
        layout = Layout.of(spans)
        self._check(layout, len(tokens))
        return self.forward(tokens, layout, self.pool)

    def gather_tokens(self, rows: Sequence[Row], drafts: Sequence[Tensor]) -> Tensor:
        """Each row's tokens followed by its drafts, without bringing the drafts to the host."""
        own = torch.tensor([token for row in rows for token in row.tokens], device=self.device)
        if not drafts:
            return own
        order: list[int] = []
        done = 0
        for row in rows:
            first_draft = len(own) + row.draft_offset
            order += range(done, done + len(row.tokens))
            order += range(first_draft, first_draft + row.num_drafts)
            done += len(row.tokens)
        everything = torch.cat([own, *(tensor.to(self.device, torch.long) for tensor in drafts)])
        return everything[torch.tensor(order, device=self.device)]

    def warm_up(self) -> tuple[tuple[int, float], ...]:
        """Times passes of growing size, which gives the planner its first idea of the costs."""
        timings: list[tuple[int, float]] = []
        size = self.info.block_size
        for count in WARM_UP_TOKENS:
            if count > self.info.max_model_len or (timings and timings[-1][1] > 0.05 and count > 12):
                break
            span = Span(0, count, list(range(-(-count // size))), count)
            tokens = torch.arange(count, device=self.device) % self.info.vocab_size
            seconds: list[float] = []
            while len(seconds) < 2 or (len(seconds) < 5 and sum(seconds) < 0.1):
                start = time.perf_counter()
                self.run(tokens, [span])[0, 0].item()  # reading a value waits for a GPU
                seconds.append(time.perf_counter() - start)
            timings.append((count, min(seconds)))
        return tuple(timings)

    def _check(self, layout: Layout, tokens: int) -> None:
        # The native kernels trust their indices.
        info = self.info
        for span in layout.spans:
            room = min(info.max_model_len, len(span.blocks) * info.block_size)
            if not (0 <= span.start < span.end <= room and 0 <= span.logits <= span.end - span.start):
                raise WorkerError(f"positions {span.start}..{span.end} do not fit their blocks or the context")
        if tokens != len(layout.positions) or layout.tables.min() < 0 or layout.tables.max() >= info.num_blocks:
            raise WorkerError("a row names drafts or blocks that do not exist")
