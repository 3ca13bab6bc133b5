"""A model's passes as graphs: each batch is padded to a bucket of tokens, in static buffers."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from minedraft.protocol import WorkerInfo
from minedraft.runtime.graphs import Graphs, buckets
from minedraft.runtime.layout import Layout, Span
from minedraft.runtime.passes import Output

# Past these, launching kernels costs little beside running them.
_BUCKETS = (1, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 80, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512)


class PaddedPasses:
    """The padding is one more sequence, whose tokens all stand at position 0 of the spare block.

    `features` is one token's input for a head. An output is valid until the next pass.
    """

    def __init__(
        self,
        run: Callable[[Tensor, Layout, Tensor | None], Output],
        info: WorkerInfo,
        graphs: Graphs,
        features: Tensor | None,
        device: torch.device,
        most_tokens: int,
        most_sequences: int,
    ) -> None:
        self._run, self._graphs, self._spare = run, graphs, info.num_blocks
        self._buckets = buckets(_BUCKETS, most_tokens)
        most = self._buckets[-1]
        self._most_sequences = min(most, most_sequences)
        self._tokens = torch.zeros(most, dtype=torch.long, device=device)
        self._features = None if features is None else features.new_zeros(most, features.shape[1])
        # Positions, owners, starts and wanted, so that they go up in one copy.
        self._places = torch.zeros(4, most + 2, dtype=torch.int32, device=device)
        width = -(-info.max_model_len // info.block_size)
        self._tables = torch.zeros(self._most_sequences + 1, width, dtype=torch.int32, device=device)

        self._place([], most)
        self._outputs = [None if part is None else part.new_empty(part.shape) for part in self._compute(most)]
        graphs.check(partial(self._work, most))
        for size in reversed(self._buckets):  # the largest first: the others reuse its memory
            self._place([], size)
            graphs.capture(size, partial(self._work, size))

    def fits(self, tokens: int, sequences: int) -> bool:
        return tokens <= self._buckets[-1] and sequences <= self._most_sequences

    def __call__(self, tokens: Tensor, spans: Sequence[Span], features: Tensor | None) -> Output:
        count = len(tokens)
        size = next(size for size in self._buckets if size >= count)
        self._place(spans, size)
        self._tokens[:count] = tokens
        if self._features is not None and features is not None:
            self._features[:count] = features
        self._graphs.replay(size)
        wanted, made = self._outputs
        assert wanted is not None
        return Output(wanted[: sum(span.wanted for span in spans)], None if made is None else made[:count])

    def _place(self, spans: Sequence[Span], size: int) -> None:
        real = Layout.of([*spans, Span(0, 0, [self._spare], 0)])
        count = len(real.positions)
        places = torch.zeros(self._places.shape, dtype=torch.int32)
        positions, owners, starts, wanted = places
        owners[count:], starts[:], wanted[:] = len(spans), size, size - 1
        positions[:count], owners[:count] = real.positions, real.owners
        starts[: len(spans) + 1], wanted[: len(real.wanted)] = real.starts[:-1], real.wanted
        self._places.copy_(places, non_blocking=True)
        # Older entries stay in the rest of the tables, where no position reaches.
        tables = real.tables[:, : self._tables.shape[1]]
        self._tables[: len(tables), : tables.shape[1]].copy_(tables, non_blocking=True)

    def _compute(self, size: int) -> Output:
        positions, owners, starts, wanted = self._places
        sequences = min(size, self._most_sequences) + 1
        layout = Layout(
            positions[:size], owners[:size], starts[: sequences + 1], self._tables[:sequences], wanted[:size]
        )
        return self._run(self._tokens[:size], layout, None if self._features is None else self._features[:size])

    def _work(self, size: int) -> None:
        for buffer, result in zip(self._outputs, self._compute(size), strict=True):
            if buffer is not None and result is not None:
                buffer[:size].copy_(result)
