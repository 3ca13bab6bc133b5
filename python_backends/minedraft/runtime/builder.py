"""Builds a `ModelRunner` around a forward pass: sizes its KV cache to the free memory, and captures its graphs."""

import logging

import msgspec
import torch
from torch import Tensor

from minedraft import machine
from minedraft.checkpoints import sizing
from minedraft.checkpoints.architecture import Architecture
from minedraft.checkpoints.workers import Checkpoint, neighbour_footprint
from minedraft.protocol import MAX_DRAFTS, KVCacheGroup, WorkerInfo
from minedraft.runtime.attention_metadata import AttentionMetadata, SequenceSpan
from minedraft.runtime.cuda_graphs.capture import CudaGraphs
from minedraft.runtime.cuda_graphs.host_guard import HostWorkError
from minedraft.runtime.cuda_graphs.padded_forward import PaddedForward
from minedraft.runtime.device import DeviceContext
from minedraft.runtime.forward_context import Forward, ForwardContext, ModelOutput, SplitForward
from minedraft.runtime.gpu_driver import runs_processes_concurrently
from minedraft.runtime.gpu_memory import max_logit_rows, reserved_bytes
from minedraft.runtime.kv_cache import LayerCache, allocate_kv_cache
from minedraft.runtime.memory import release_freed_memory
from minedraft.runtime.model_runner import ModelRunner
from minedraft.runtime.models.llama import is_llama_shaped
from minedraft.settings import max_batched_tokens

logger = logging.getLogger(__name__)


def make_kv_cache(
    context: DeviceContext, architecture: Architecture, groups: tuple[KVCacheGroup, ...], block_size: int
) -> list[LayerCache]:
    """Allocates this rank's part of the KV cache."""
    num_ranks = context.settings.tensor_parallel_size
    layers = [layer.on_rank(num_ranks) for layer in architecture.layers]
    dtype = getattr(torch, sizing.kv_dtype(context.settings, architecture))
    keys_by_slot = context.backend.attention.keys_by_slot
    return allocate_kv_cache(
        layers, groups, block_size, dtype, context.device, keys_by_slot=keys_by_slot, drafting=context.drafting
    )


def check_weights_fit(context: DeviceContext, checkpoint: Checkpoint) -> None:
    if context.device.type == "cuda":
        needed = checkpoint.footprint(context.settings).weight_bytes
        sizing.check_weights_fit(
            context.settings, str(context.device), needed, *torch.cuda.mem_get_info(context.device)
        )


def build_runner(
    context: DeviceContext, checkpoint: Checkpoint, forward: Forward, example_hidden_state: Tensor | None = None
) -> ModelRunner:
    """For a draft head, `example_hidden_state` has the shape of one token's input."""
    settings, architecture = context.settings, checkpoint.architecture
    release_freed_memory()
    if context.device.type == "cuda":
        free_bytes = _gpu_cache_bytes(context, checkpoint, forward, example_hidden_state)
    else:
        free_bytes = machine.available_memory() // settings.tensor_parallel_size
    free_bytes = min(context.ranks.all_gather_int(free_bytes)) if context.ranks else free_bytes
    # Some heads place their windows differently from their layers' specs, so a head keeps all its blocks.
    size = sizing.size_cache(settings, architecture, free_bytes, drafting=context.drafting, windows=not checkpoint.head)
    footprint = checkpoint.footprint(settings)
    info = WorkerInfo(
        name=settings.model,
        folder=str(checkpoint.folder),
        device=str(machine.Device.parse(settings.device)),
        vocab_size=architecture.vocab_size,
        max_model_len=size.max_model_len,
        block_size=settings.block_size,
        num_blocks=size.num_blocks,
        cache_groups=size.groups if any(group.window or group.recurrent for group in size.groups) else (),
        max_drafts=min(MAX_DRAFTS, *(group.max_drafts for group in size.groups)),
        weight_bytes=footprint.weight_bytes * settings.tensor_parallel_size,
        kv_bytes_per_token=footprint.token_bytes * settings.tensor_parallel_size,
        torch_threads=context.threads if _multiplies_in_torch(context, architecture) else 1,
        takes_turns=context.device.type == "cuda" and not runs_processes_concurrently(context.device.index or 0),
        kernels=f"{sizing.precision(settings, architecture)}, {context.backend.description}",
    )
    kv_cache = make_kv_cache(context, architecture, size.groups, settings.block_size)
    hidden_size = (checkpoint.target or checkpoint).architecture.hidden_size
    dtype = kv_cache[0].keys.dtype
    model = ModelRunner(
        info, context.device, context.backend, forward, kv_cache, dtype, hidden_size, settings.max_num_seqs
    )
    if context.ranks:
        context.ranks.drop_graphs = model.drop_graphs
    if context.graphs:
        _capture_graphs(context, model, example_hidden_state)
    return model


def report_loaded(context: DeviceContext, info: WorkerInfo, what: str, seconds: float) -> None:
    graphs = f", {info.graphs} graphs" if info.graphs else ""
    sizes = f"context {info.max_model_len}, KV cache {info.num_blocks * info.block_size} tokens"
    logger.info(
        "%s: %s on %s%s; %s; loaded in %.0f s", context.role, what, context.backend.description, graphs, sizes, seconds
    )


def _multiplies_in_torch(context: DeviceContext, architecture: Architecture) -> bool:
    """Experts and quantised layers stay in torch, even beside the native kernels."""
    return context.device.type == "cpu" and not (context.backend.packs_weights and is_llama_shaped(architecture.config))


def _capture_graphs(context: DeviceContext, model: ModelRunner, example_hidden_state: Tensor | None) -> None:
    settings, graphs, forward = context.settings, CudaGraphs(context.device), model.forward
    # A draft head's forward computes no logits, so all of it goes in the graph.
    split = forward if isinstance(forward, SplitForward) and example_hidden_state is None else None

    def body(tokens: Tensor, metadata: AttentionMetadata, hidden_states: Tensor | None) -> ModelOutput:
        forward_context = model.forward_context(metadata)
        return split.forward_body(tokens, forward_context) if split else forward(tokens, forward_context, hidden_states)

    head = split.compute_logits if split else torch.nn.Identity()
    limits = max_batched_tokens(settings, settings.device), settings.max_num_seqs
    # FlashInfer runs the passes above 512 tokens, and cannot be captured.
    large = bool(split) and settings.attention_backend != "flashinfer"
    try:
        model.padded = PaddedForward(
            body, head, model.info, graphs, example_hidden_state, context.device, *limits, large_buckets=large
        )
    except HostWorkError as reason:
        logger.warning("%s: running without CUDA graphs, since in this model's code %s", context.role, reason)
    else:
        model.graphs, model.info = graphs, msgspec.structs.replace(model.info, graphs=len(graphs))


def _gpu_cache_bytes(
    context: DeviceContext, checkpoint: Checkpoint, forward: Forward, example_hidden_state: Tensor | None
) -> int:
    """Returns the memory left for the KV cache. To measure the rest, it runs the largest pass over one block."""
    settings, architecture, device = context.settings, checkpoint.architecture, context.device
    max_model_len = sizing.context_length(settings, architecture, drafting=context.drafting)
    tokens = max_batched_tokens(settings, settings.device)
    num_logits = max_logit_rows(settings)
    spans = [
        SequenceSpan(0, length, [0] * -(-length // settings.block_size), -(-length * num_logits // tokens))
        for length in (min(max_model_len, tokens - done) for done in range(0, tokens, max_model_len))
    ]
    kv_cache = make_kv_cache(context, architecture, (KVCacheGroup(1),), settings.block_size)
    forward_context = ForwardContext(context.backend, kv_cache, AttentionMetadata.of(spans, device))
    torch.cuda.reset_peak_memory_stats(device)
    example = example_hidden_state
    hidden_states = None if example is None else example.new_zeros(tokens, example.shape[1])
    forward(torch.zeros(tokens, dtype=torch.long, device=device), forward_context, hidden_states)
    torch.cuda.synchronize(device)
    peak = torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
    torch.cuda.empty_cache()
    sizes = len(architecture.layers), architecture.vocab_size, max_model_len
    reserved = reserved_bytes(settings, *sizes, drafting=context.drafting, graphs=context.graphs)
    # Graphs keep their memory apart from that of the larger passes, which run eagerly.
    working = peak * (1 + context.graphs) + reserved
    free, total = torch.cuda.mem_get_info(device)
    memory = sizing.GpuMemory(total, free, torch.cuda.memory_reserved(device), working)
    neighbour = neighbour_footprint(settings, device.index or 0, drafting=context.drafting)
    return sizing.gpu_cache_bytes(settings, memory, sizing.token_bytes(settings, architecture), neighbour)
