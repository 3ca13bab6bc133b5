"""A loaded model with its KV pool."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from minedraft.errors import WorkerError
from minedraft.protocol import WARM_UP_TOKENS, Row, WorkerInfo
from minedraft.runtime.graphs import Graphs
from minedraft.runtime.kernels import Kernels
from minedraft.runtime.layout import Layout, Span, upload
from minedraft.runtime.padding import PaddedPasses
from minedraft.runtime.pages import Pages
from minedraft.runtime.passes import Forward, Output, PagedPass
from minedraft.runtime.ranks import Leader


@dataclass
class Model:
    info: WorkerInfo
    device: torch.device
    kernels: Kernels
    forward: Forward
    pool: list[Pages]
    dtype: torch.dtype  # of its KV, and of the features that it sends
    hidden_size: int  # the target's
    graphs: Graphs | None = None
    padded: PaddedPasses | None = None
    leader: Leader | None = None  # if other ranks must repeat each pass

    def run(self, tokens: Tensor, spans: Sequence[Span], features: Tensor | None = None) -> Output:
        """Computes the packed `tokens`. The output is valid until the next pass."""
        self.check(spans, len(tokens))
        if self.leader is None:
            return self._run(tokens, spans, features)
        try:
            self.leader.announce(spans)
            self.leader.share(tokens)
            output = self._run(tokens, spans, features)
        except (OSError, RuntimeError) as error:
            raise self.leader.fail(str(error).splitlines()[0]) from error
        self.leader.wait()
        return output

    def _run(self, tokens: Tensor, spans: Sequence[Span], features: Tensor | None) -> Output:
        if self.padded and self.padded.fits(len(tokens), len(spans)):
            return self.padded(tokens, spans, features)
        return self.compute(tokens, Layout.of(spans, self.device), features)

    def compute(self, tokens: Tensor, layout: Layout, features: Tensor | None = None) -> Output:
        return self.forward(tokens, self.paged(layout), features)

    def paged(self, layout: Layout) -> PagedPass:
        return PagedPass(self.kernels, self.pool, layout)

    def current(self) -> AbstractContextManager[object]:
        """Kernels go to the thread's current GPU, whichever their tensors are on."""
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()

    def finish(self) -> None:
        """Waits for the device. Triton takes an input's buffer back without regard to kernels that still read it."""
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    def close(self) -> None:
        if self.leader:
            self.leader.close()

    def gather_tokens(self, rows: Sequence[Row], drafts: Sequence[Tensor]) -> Tensor:
        """Each row's tokens followed by its drafts, without bringing the drafts to the host."""
        own = upload([token for row in rows for token in row.tokens], self.device).long()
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
        if max(order) >= len(everything):  # on a GPU, a bad index would end the process's CUDA context
            raise WorkerError("a row names drafts that do not exist")
        return everything.index_select(0, upload(order, self.device))

    def trial_pass(self, count: int) -> None:
        span = Span(0, count, list(range(-(-count // self.info.block_size))), count)
        self.run(torch.arange(count, device=self.device) % self.info.vocab_size, [span])
        self.finish()

    def check(self, spans: Sequence[Span], tokens: int | None = None) -> None:
        """The kernels trust their indices."""
        info = self.info
        for start, end, blocks, wanted in spans:
            room = min(info.max_model_len, len(blocks) * info.block_size)
            if not (0 <= start < end <= room and 0 <= wanted <= end - start):
                raise WorkerError(f"positions {start}..{end} do not fit their blocks or the context")
            if min(blocks) < 0 or max(blocks) >= info.num_blocks:
                raise WorkerError("a row names blocks that do not exist")
        if tokens not in (None, sum(span.end - span.start for span in spans)):
            raise WorkerError("a row names drafts that do not exist")


def time_passes(
    run: Callable[[int], None], most: int, agree: Callable[[float], float] = float
) -> tuple[tuple[int, float], ...]:
    """Times passes of growing size, which gives the planner its first idea of the costs.

    `agree` makes one time of those that the ranks measured, so that all run the same passes.
    """
    timings: list[tuple[int, float]] = []
    for count in WARM_UP_TOKENS:
        if count > most or (timings and timings[-1][1] > 0.05 and count > 12):
            break
        seconds: list[float] = []
        while len(seconds) < 2 or (len(seconds) < 5 and sum(seconds) < 0.1):
            start = time.perf_counter()
            run(count)
            seconds.append(agree(time.perf_counter() - start))
        timings.append((count, min(seconds)))
    return tuple(timings)
