"""Runs forward passes as CUDA graphs, by padding each batch to a bucket of tokens in static buffers."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from minedraft.protocol import WorkerInfo
from minedraft.runtime.attention_metadata import AttentionMetadata
from minedraft.runtime.backends.reference_inputs import InputBuffers
from minedraft.runtime.cuda_graphs.capture import CudaGraphs, bucket_for, buckets
from minedraft.runtime.forward_context import ModelOutput
from minedraft.runtime.transfer import upload

_BUCKETS = (1, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 80, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512)
_LARGE_BUCKETS = (640, 768, 1024, 1280, 1536, 2048)
# A large bucket needs tokens x bytes of weights below this, which is an estimated 8 ms on an H100. A pass that takes
# longer hides the time to launch its kernels.
_MAX_WORK = 4e12


class PaddedForward:
    """The graphs run `body`, which has an output for every token. `head` then runs only on those that need logits.

    The padding is one more sequence, whose tokens are all at position 0 of the spare block.
    """

    def __init__(
        self,
        body: Callable[[Tensor, AttentionMetadata, Tensor | None], ModelOutput],
        head: Callable[[Tensor], Tensor],
        info: WorkerInfo,
        graphs: CudaGraphs,
        example_hidden_state: Tensor | None,
        device: torch.device,
        max_tokens: int,
        max_sequences: int,
        *,
        large_buckets: bool = False,
    ) -> None:
        """For a draft head, `example_hidden_state` has the shape of one token's input.

        With `large_buckets`, a small model has graphs above 512 tokens too.
        """
        self._body, self._head, self._graphs = body, head, graphs
        large = [size for size in _LARGE_BUCKETS if large_buckets and size * info.weight_bytes < _MAX_WORK]
        self.buckets = buckets([*_BUCKETS, *large], max_tokens)
        size = self.buckets[-1]
        self._max_sequences = min(size, max_sequences)
        zeros = partial(torch.zeros, dtype=torch.int32, device=device)
        self.inputs = InputBuffers(
            input_ids=torch.zeros(size, dtype=torch.long, device=device),
            positions=zeros(size),
            request_indices=zeros(size),
            query_start_loc=zeros(self._max_sequences + 2),
            block_tables=zeros(len(info.groups), self._max_sequences + 1, -(-info.max_model_len // info.block_size)),
            committed_ends=zeros(self._max_sequences + 1),
        )
        self.spare_blocks = upload([group.num_blocks for group in info.groups], device)
        example = example_hidden_state
        self._hidden_states = None if example is None else example.new_zeros(size, example.shape[1])
        self._all_tokens = torch.arange(size, dtype=torch.int32, device=device)

        self._pad(0, 0, size)
        self._outputs = [None if part is None else part.new_empty(part.shape) for part in self._run_body(size)]
        graphs.check(partial(self._work, size))
        for bucket in reversed(self.buckets):  # the largest first, so that the others can reuse its memory
            self._pad(0, 0, bucket)
            graphs.capture(bucket, partial(self._work, bucket))

    def fits(self, num_tokens: int, num_sequences: int) -> bool:
        return num_tokens <= self.buckets[-1] and num_sequences <= self._max_sequences

    def __call__(self, tokens: Tensor, metadata: AttentionMetadata, hidden_states: Tensor | None) -> ModelOutput:
        """Copies a batch to the static buffers, and runs it. The output's hidden states last until the next pass."""
        inputs, count, (_, num_sequences, width) = self.inputs, len(tokens), metadata.block_tables.shape
        inputs.input_ids[:count] = tokens
        inputs.positions[:count] = metadata.positions
        inputs.request_indices[:count] = metadata.request_indices
        inputs.query_start_loc[: num_sequences + 1] = metadata.query_start_loc
        inputs.committed_ends[:num_sequences] = 0 if metadata.committed_ends is None else metadata.committed_ends
        # Older entries stay in the rest of the tables, where no position reaches.
        inputs.block_tables[:, :num_sequences, :width] = metadata.block_tables[:, :, : inputs.block_tables.shape[2]]
        self._pad(count, num_sequences, bucket_for(self.buckets, count))
        for_drafter = self.replay(count, hidden_states)
        return ModelOutput(self.logits(metadata.logits_indices), for_drafter)

    def replay(self, num_tokens: int, hidden_states: Tensor | None) -> Tensor | None:
        """Runs `body` on the padded batch in `inputs`. Returns the hidden states for a draft head, if there is one."""
        if self._hidden_states is not None and hidden_states is not None:
            self._hidden_states[:num_tokens] = hidden_states
        self._graphs.replay(bucket_for(self.buckets, num_tokens))
        for_drafter = self._outputs[1]
        return None if for_drafter is None else for_drafter[:num_tokens]

    def logits(self, indices: Tensor) -> Tensor:
        """Runs `head` on these tokens of the last replay."""
        output = self._outputs[0]
        assert output is not None
        return self._head(output.index_select(0, indices))

    def _pad(self, num_tokens: int, num_sequences: int, size: int) -> None:
        inputs = self.inputs
        inputs.positions[num_tokens:size].zero_()
        inputs.request_indices[num_tokens:size].fill_(num_sequences)
        inputs.query_start_loc[num_sequences + 1 :].fill_(size)
        inputs.block_tables[:, num_sequences, 0] = self.spare_blocks

    def _run_body(self, size: int) -> ModelOutput:
        inputs, num_sequences = self.inputs, min(size, self._max_sequences) + 1
        metadata = AttentionMetadata(
            inputs.positions[:size],
            inputs.request_indices[:size],
            inputs.query_start_loc[: num_sequences + 1],
            inputs.block_tables[:, :num_sequences],
            self._all_tokens[:size],
            inputs.committed_ends[:num_sequences],
        )
        hidden_states = None if self._hidden_states is None else self._hidden_states[:size]
        return self._body(inputs.input_ids[:size], metadata, hidden_states)

    def _work(self, size: int) -> None:
        for buffer, result in zip(self._outputs, self._run_body(size), strict=True):
            if buffer is not None and result is not None:
                buffer[:size].copy_(result)
