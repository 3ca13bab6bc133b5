"""Loads the proposer that the drafter's settings name."""

import logging
import time
from functools import partial

import msgspec
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from minedraft.checkpoints import sizing
from minedraft.checkpoints.heads import Head, UnsupportedHeadError, head_refusal
from minedraft.checkpoints.tensors import StoredTensors
from minedraft.checkpoints.workers import Checkpoint, read_drafter
from minedraft.drafters.heads.base import DraftHead
from minedraft.drafters.heads.gemma4 import GemmaAssistant
from minedraft.drafters.heads.native_mtp import NativeMtp
from minedraft.drafters.heads.weights import load_llama_head
from minedraft.drafters.model_proposer import ModelProposer
from minedraft.drafters.ngram import NgramProposer
from minedraft.drafters.proposer import Proposer
from minedraft.errors import StartupError
from minedraft.protocol import DraftCommand, DraftRow, HiddenStateSpec, NewRequest, StateUpdate
from minedraft.runtime.builder import build_runner, check_weights_fit, report_loaded
from minedraft.runtime.cuda_graphs.host_guard import HostWorkError
from minedraft.runtime.device import DeviceContext, init_device
from minedraft.runtime.layers.fused import use_fused_ops
from minedraft.runtime.layers.latent import use_latent_cache
from minedraft.runtime.layers.linear import load_linear_layers
from minedraft.runtime.layers.qwen3_5 import fuse_qwen3_5
from minedraft.runtime.loader import load_on_device
from minedraft.runtime.model_runner import time_passes
from minedraft.runtime.quantization import quantize_layers
from minedraft.runtime.weights import read_weights
from minedraft.settings import DRAFT_VOCABULARY_REFUSAL, WorkerSettings

logger = logging.getLogger(__name__)

# These layers are never quantised. Their inputs differ in scale by orders of magnitude,
# which 8 bits cannot span.
_PRECISE_LAYERS = ("fc", "pre_projection")


def load_drafter(settings: WorkerSettings) -> Proposer:
    if settings.method == "ngram":
        return NgramProposer(settings)
    return load_model_proposer(init_device(settings, drafting=True), read_drafter(settings, settings.partner))


@torch.inference_mode()
def load_model_proposer(device_context: DeviceContext, checkpoint: Checkpoint) -> ModelProposer:
    if checkpoint.head and checkpoint.target:
        return _load_head(device_context, checkpoint, checkpoint.head, checkpoint.target)
    model = load_on_device(device_context, checkpoint, HiddenStateSpec())
    model.info = msgspec.structs.replace(model.info, method="draft_model")
    proposer = ModelProposer(model)
    _capture_loops(device_context, proposer)
    return proposer


def _load_head(device_context: DeviceContext, checkpoint: Checkpoint, head: Head, target: Checkpoint) -> ModelProposer:
    started, settings = time.perf_counter(), device_context.settings
    if settings.vocab_size:
        raise StartupError(DRAFT_VOCABULARY_REFUSAL)
    dtype = sizing.weight_dtype(settings, head.architecture)
    logger.info("drafter: loading %s weights on %s", sizing.precision(settings, head.architecture), settings.device)
    check_weights_fit(device_context, checkpoint)
    try:
        network = _read_network(device_context, checkpoint, head, target).to(device_context.device)
    except UnsupportedHeadError as error:
        raise head_refusal(settings.model, settings.partner.model if settings.partner else "", str(error)) from None
    if settings.quantization:
        quantize_layers(device_context, checkpoint, network, skip=_PRECISE_LAYERS)
    use_latent_cache(network, device_context.backend, getattr(torch, dtype))
    fuse_qwen3_5(network, device_context.backend, getattr(torch, dtype))
    load_linear_layers(network, device_context.backend, getattr(torch, dtype))
    use_fused_ops(network, device_context.backend)

    hidden_state_spec, served = head.hidden_state_spec, target.architecture
    width = (len(hidden_state_spec.aux_layers) + (hidden_state_spec.final != "none")) * served.hidden_size
    width += sum(served.layers[layer].width for layer in hidden_state_spec.kv_layers)
    example = torch.zeros(1, width, dtype=getattr(torch, served.dtype), device=device_context.device)
    model = build_runner(device_context, checkpoint, network, example)
    block = head.block.size if head.block else 0
    model.info = msgspec.structs.replace(
        model.info,
        method=head.method,
        hidden_state_spec=hidden_state_spec,
        max_drafts=head.max_drafts,
        draft_block_size=block,
    )
    proposer = ModelProposer(model, network.step, example)
    _capture_loops(device_context, proposer)
    if model.info.max_model_len > block:
        timings = time_passes(partial(_trial_round, proposer, example), settings.max_num_seqs * (block + 1))
        model.info = msgspec.structs.replace(model.info, pass_seconds=timings)
    report_loaded(device_context, model.info, f"{head.method} head", time.perf_counter() - started)
    return proposer


def _read_network(device_context: DeviceContext, checkpoint: Checkpoint, head: Head, target: Checkpoint) -> DraftHead:
    name, config = device_context.settings.model, head.architecture.config
    dtype = getattr(torch, sizing.kv_dtype(device_context.settings, head.architecture))
    if head.network == "native_mtp":
        return NativeMtp(name, config, StoredTensors(name, checkpoint.folder), dtype, device_context.device)
    shared = StoredTensors(str(target.folder), target.folder)
    if head.network == "gemma4":
        assistant = read_weights(name, AutoModelForCausalLM, str(checkpoint.folder), config=config, dtype=dtype)
        return GemmaAssistant(head, assistant, shared.embeddings())
    activations = device_context.backend.activation_dtype(dtype)
    return load_llama_head(head, StoredTensors(name, checkpoint.folder), shared, dtype, activations)


def _capture_loops(device_context: DeviceContext, proposer: ModelProposer) -> None:
    model = proposer.model
    max_drafts = min(device_context.settings.num_speculative_tokens, model.info.max_drafts)
    if model.graphs is None or not max_drafts:
        return
    try:
        proposer.capture_graphs(max_drafts)
    except HostWorkError as reason:
        logger.warning("drafter: its loop runs without CUDA graphs, since in its code %s", reason)
    model.info = msgspec.structs.replace(model.info, graphs=len(model.graphs), stops_early=proposer.graphs is None)


def _trial_round(proposer: ModelProposer, example: Tensor, num_tokens: int) -> None:
    """Makes one draft for enough rows to give a pass of about `num_tokens`. All rows share one made-up request."""
    info = proposer.info
    blocks = [(0, 0, index, index) for index in range(info.draft_block_size // info.block_size + 1)]
    update = StateUpdate(reset=True, new_requests=[NewRequest(0, [0, 0])], new_blocks=blocks)
    rows = [DraftRow(0, 0, 1, max_new_drafts=1)] * -(-num_tokens // (info.draft_block_size + 1))
    proposer.propose(DraftCommand(rows, update, info.vocab_size, num_hidden_states=1), [example[0].view(torch.uint8)])
