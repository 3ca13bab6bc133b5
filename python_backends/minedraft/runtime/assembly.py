"""From a forward pass to a model: its pool, sized to the memory that is left, and its graphs."""

import logging

import msgspec
import torch
from torch import Tensor

from minedraft import machine
from minedraft.checkpoints import sizing
from minedraft.checkpoints.architecture import Architecture
from minedraft.checkpoints.workers import Checkpoint, neighbour_footprint
from minedraft.protocol import WorkerInfo
from minedraft.runtime.graphs import Graphs
from minedraft.runtime.host_guard import HostWorkError
from minedraft.runtime.layout import Layout, Span
from minedraft.runtime.llama import is_llama_shaped
from minedraft.runtime.memory import release_freed_memory
from minedraft.runtime.model import Model
from minedraft.runtime.padding import PaddedPasses
from minedraft.runtime.pages import Pages, allocate_pool
from minedraft.runtime.passes import Forward, PagedPass
from minedraft.runtime.site import Site
from minedraft.settings import pass_tokens

logger = logging.getLogger(__name__)

_LOGIT_COPIES = 4  # that sampling may hold at once


def make_pool(site: Site, architecture: Architecture, blocks: int, block_size: int) -> list[Pages]:
    ranks = site.settings.tensor_parallel_size
    layers = [layer._replace(kv_heads=layer.kv_heads // ranks) for layer in architecture.layers]
    dtype = getattr(torch, sizing.kv_dtype(site.settings, architecture))
    return allocate_pool(layers, blocks, block_size, dtype, site.device, keys_by_slot=site.kernels.keys_by_slot)


def check_weights_fit(site: Site, checkpoint: Checkpoint) -> None:
    if site.device.type == "cuda":
        needed = checkpoint.footprint(site.settings).weight_bytes
        sizing.check_weights_fit(site.settings, str(site.device), needed, *torch.cuda.mem_get_info(site.device))


def assemble(site: Site, checkpoint: Checkpoint, forward: Forward, features: Tensor | None = None) -> Model:
    """`features` is one token's input, if `forward` is a head's."""
    settings, architecture = site.settings, checkpoint.architecture
    release_freed_memory()
    if site.device.type == "cuda":
        room = _gpu_room(site, checkpoint, forward, features)
    else:
        room = machine.available_memory() // settings.tensor_parallel_size
    room = min(site.ranks.counts(room)) if site.ranks else room
    size = sizing.size_pool(settings, architecture, room, drafting=site.drafting)
    footprint = checkpoint.footprint(settings)
    info = WorkerInfo(
        name=settings.model,
        folder=str(checkpoint.folder),
        device=str(machine.Device.parse(settings.device)),
        vocab_size=architecture.vocab_size,
        max_model_len=size.max_model_len,
        block_size=settings.block_size,
        num_blocks=size.num_blocks,
        weight_bytes=footprint.weight_bytes * settings.tensor_parallel_size,
        kv_bytes_per_token=footprint.token_bytes * settings.tensor_parallel_size,
        torch_threads=site.threads if _multiplies_in_torch(site, architecture) else 1,
        kernels=f"{sizing.weight_dtype(settings, architecture)}, {site.kernels.description}",
    )
    pool = make_pool(site, architecture, size.num_blocks, settings.block_size)
    hidden_size = (checkpoint.target or checkpoint).architecture.hidden_size
    model = Model(info, site.device, site.kernels, forward, pool, pool[0].keys.dtype, hidden_size)
    if site.graphs:
        _capture(site, model, features)
    return model


def _multiplies_in_torch(site: Site, architecture: Architecture) -> bool:
    """Experts and quantised layers stay in torch beside the native kernels."""
    return site.device.type == "cpu" and not (site.kernels.packs_weights and is_llama_shaped(architecture.config))


def _capture(site: Site, model: Model, features: Tensor | None) -> None:
    settings, graphs = site.settings, Graphs(site.device)
    most = pass_tokens(settings, settings.device), settings.max_num_seqs
    try:
        model.padded = PaddedPasses(model.compute, model.info, graphs, features, site.device, *most)
    except HostWorkError as reason:
        logger.warning("%s: running without CUDA graphs, since in this model's code %s", site.role, reason)
    else:
        model.graphs, model.info = graphs, msgspec.structs.replace(model.info, graphs=len(graphs))


def _gpu_room(site: Site, checkpoint: Checkpoint, forward: Forward, features: Tensor | None) -> int:
    """Runs the largest pass over a pool of one block, to see what memory that takes."""
    settings, architecture, device = site.settings, checkpoint.architecture, site.device
    context = sizing.context_length(settings, architecture, drafting=site.drafting)
    tokens = pass_tokens(settings, settings.device)
    rows = min(tokens, settings.max_num_seqs * (settings.num_speculative_tokens + 1))
    lengths = [min(context, tokens - done) for done in range(0, tokens, context)]
    spans = [Span(0, each, [0] * -(-each // settings.block_size), -(-each * rows // tokens)) for each in lengths]
    paged = PagedPass(site.kernels, make_pool(site, architecture, 1, settings.block_size), Layout.of(spans, device))
    torch.cuda.reset_peak_memory_stats(device)
    given = None if features is None else features.new_zeros(tokens, features.shape[1])
    forward(torch.zeros(tokens, dtype=torch.long, device=device), paged, given)
    torch.cuda.synchronize(device)
    peak = torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
    torch.cuda.empty_cache()
    # Graphs keep their memory apart from that of the larger passes, which run eagerly.
    working = peak * (1 + site.graphs) + _LOGIT_COPIES * rows * architecture.vocab_size * 4
    free, total = torch.cuda.mem_get_info(device)
    memory = sizing.GpuMemory(total, free, torch.cuda.memory_reserved(device), working)
    neighbour = neighbour_footprint(settings, device.index or 0, drafting=site.drafting)
    return sizing.gpu_room(settings, memory, sizing.token_bytes(settings, architecture), neighbour)


def report_loaded(site: Site, info: WorkerInfo, what: str, seconds: float) -> None:
    graphs = f", {info.graphs} graphs" if info.graphs else ""
    logger.info(
        "%s: %s on %s%s; context %d, pool %d tokens; loaded in %.0f s",
        *(
            site.role,
            what,
            site.kernels.description,
            graphs,
            info.max_model_len,
            info.num_blocks * info.block_size,
            seconds,
        ),
    )
