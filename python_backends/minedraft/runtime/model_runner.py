"""Runs a loaded model's forward pass over its KV cache."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from minedraft import machine
from minedraft.protocol import WARM_UP_TOKENS, WorkerInfo
from minedraft.runtime.attention_metadata import AttentionMetadata, SequenceSpan
from minedraft.runtime.backends.base import Backend
from minedraft.runtime.cuda_graphs.capture import CudaGraphs
from minedraft.runtime.cuda_graphs.padded_forward import PaddedForward
from minedraft.runtime.distributed.group import LeaderGroup, TensorParallelGroup
from minedraft.runtime.forward_context import Forward, ForwardContext, ModelOutput
from minedraft.runtime.kv_cache import LayerCache
from minedraft.runtime.layers.lora import Adapters
from minedraft.runtime.transfer import ComputeStream, CudaEvent, DeviceEvent, to_device

_REPEAT_SECONDS = 0.03  # a size is timed more than twice only while its passes have taken less than this
_QUICK_PASS_SECONDS = 0.05  # warm-up can always afford a larger pass after one this quick
_SLOW_PASS_SECONDS = 1.0  # and never after one this slow
_COMPUTE_BOUND_EXPONENT = 0.7  # time grows at least as this power of the tokens once arithmetic limits a pass


@dataclass
class ModelRunner:
    """A model on its device. It runs each pass eagerly or as a CUDA graph, and on every tensor-parallel rank."""

    info: WorkerInfo
    device: torch.device
    backend: Backend
    forward: Forward
    kv_cache: list[LayerCache]
    dtype: torch.dtype  # of its KV cache, and of the hidden states that it sends
    hidden_size: int  # the target's
    max_num_seqs: int
    graphs: CudaGraphs | None = None
    padded: PaddedForward | None = None
    leader: LeaderGroup | None = None  # set on rank 0 if other ranks must repeat each pass
    adapters: Adapters | None = None  # if it has any, call their `select` before each pass

    def __post_init__(self) -> None:
        # Not the default stream: Triton copies a call's tensors there, and would wait for every queued pass.
        self._stream = ComputeStream(self.device) if self.device.type == "cuda" else None

    def execute(self, tokens: Tensor, metadata: AttentionMetadata, hidden_states: Tensor | None = None) -> ModelOutput:
        """Queues a forward pass. The output is valid until the next pass."""
        if self.leader is None:
            return self._execute(tokens, metadata, hidden_states)
        try:
            parts = tokens.int(), *metadata.tensors()
            self.leader.send([[part.shape for part in parts], self.adapters.selection if self.adapters else []])
            self.leader.broadcast(torch.cat([part.flatten() for part in parts]))
            return self._execute(tokens, metadata, hidden_states)
        except (OSError, RuntimeError) as error:
            raise self.leader.abort(str(error).splitlines()[0]) from error

    def follow(self, ranks: TensorParallelGroup, message: list[list[list[int]]]) -> None:
        """Repeats the pass that rank 0 is starting. `message` is what its `execute` sent."""
        shapes, selection = message
        if self.adapters:
            self.adapters.select(*selection)
        sizes = [math.prod(shape) for shape in shapes]
        packed = torch.empty(sum(sizes), dtype=torch.int32, device=self.device)
        ranks.broadcast(packed)
        tokens, *metadata = (part.view(shape) for part, shape in zip(packed.split(sizes), shapes, strict=True))
        self.execute(tokens.long(), AttentionMetadata(*metadata))

    def run(self, tokens: Tensor, spans: Sequence[SequenceSpan], hidden_states: Tensor | None = None) -> ModelOutput:
        """Like `execute`, for sequences whose blocks the caller chooses. They have no adapter."""
        if self.adapters:
            self.adapters.select([0], [len(tokens)], [0])
        return self.execute(tokens, AttentionMetadata.of(spans, self.device, len(self.info.groups)), hidden_states)

    def forward_context(self, metadata: AttentionMetadata) -> ForwardContext:
        return ForwardContext(self.backend, self.kv_cache, metadata)

    def on_compute_stream(self) -> AbstractContextManager[object]:
        """Makes this model's GPU and its own stream current. That stream first waits for the default stream's work."""
        return self._stream or nullcontext()

    def copy_inputs(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], DeviceEvent]:
        """Queues copies for the compute stream to use. They run on the default stream, so behind no pass.

        The originals must stay valid until the event.
        """
        copies = [to_device(tensor, self.device, copy=True) for tensor in tensors]
        if self._stream is not None:
            for copy in copies:
                copy.record_stream(self._stream.stream)
        return copies, self.record_event()

    def record_event(self) -> DeviceEvent:
        return CudaEvent(self.device) if self.device.type == "cuda" else DeviceEvent()

    def wait(self, event: DeviceEvent) -> None:
        """Waits for the event. Raises if another rank is lost meanwhile."""
        if self.leader:
            self.leader.wait_for(event.wait)
        else:
            event.wait()

    def drop_graphs(self) -> None:
        """Destroys the CUDA graphs. NCCL cannot abort while a graph that captured a collective exists."""
        self.padded = None
        if self.graphs:
            self.graphs.clear()

    def close(self) -> None:
        if self.leader:
            self.leader.close()

    def trial_pass(self, num_tokens: int) -> None:
        """Runs a pass over made-up tokens, and waits for it. It overwrites the first blocks of the cache."""
        num_blocks = min(group.num_blocks for group in self.info.groups if not group.recurrent)
        blocks = [index % num_blocks for index in range(-(-num_tokens // self.info.block_size))]
        tokens = torch.arange(num_tokens, device=self.device) % self.info.vocab_size
        self.run(tokens, [SequenceSpan(0, num_tokens, blocks, num_tokens)])
        self.wait(self.record_event())

    def _execute(self, tokens: Tensor, metadata: AttentionMetadata, hidden_states: Tensor | None) -> ModelOutput:
        if self.padded and self.padded.fits(tokens.shape[0], metadata.block_tables.shape[1]):
            return self.padded(tokens, metadata, hidden_states)
        return self.forward(tokens, self.forward_context(metadata), hidden_states)


def time_passes(
    run: Callable[[int], None], max_tokens: int, across_ranks: Callable[[float], float] = float
) -> tuple[tuple[int, float], ...]:
    """Times passes of growing size, as the planner's first estimate of the costs.

    `across_ranks` turns each rank's time into one shared time, so that all ranks run the same passes.
    """
    timings: list[tuple[int, float]] = []
    for count in WARM_UP_TOKENS:
        if count > max_tokens or (count > 12 and _can_extrapolate(*timings[-2:])):
            break
        seconds: list[float] = []
        while len(seconds) < 2 or (len(seconds) < 5 and sum(seconds) < _REPEAT_SECONDS):
            elapsed, running_fraction = _time_pass(run, count)
            # The other worker may be loading on the same cores. That slows arithmetic in proportion, but hardly
            # slows the reading of the weights, which is all of the first pass's time.
            memory_seconds = min(elapsed, timings[0][1]) if timings else elapsed
            seconds.append(across_ranks(max(elapsed * running_fraction, memory_seconds)))
        timings.append((count, min(seconds)))
    return tuple(timings)


def _time_pass(run: Callable[[int], None], num_tokens: int) -> tuple[float, float]:
    """Returns a pass's seconds, and the fraction of their runnable time for which this process's threads had a core."""
    waited, ran, start = machine.run_queue_seconds(), time.process_time(), time.perf_counter()
    run(num_tokens)
    elapsed, ran = time.perf_counter() - start, time.process_time() - ran
    waited = machine.run_queue_seconds() - waited  # negative if a thread has ended
    return elapsed, ran / (ran + waited) if waited > 0 else 1.0


def _can_extrapolate(previous: tuple[int, float], last: tuple[int, float]) -> bool:
    """Returns whether to time no larger pass, given the tokens and seconds of the last two.

    A line through memory-bound passes makes large ones look cheap, so timing goes on until they are compute-bound.
    """
    (previous_tokens, previous_seconds), (tokens, seconds) = previous, last
    compute_bound = seconds > previous_seconds * math.pow(tokens / previous_tokens, _COMPUTE_BOUND_EXPONENT)
    return seconds > _SLOW_PASS_SECONDS or (seconds > _QUICK_PASS_SECONDS and compute_bound)
