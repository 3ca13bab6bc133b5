"""From the drafter's settings to a method that is ready to draft."""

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
from minedraft.drafters.draft_model import step_with_model
from minedraft.drafters.gemma4 import GemmaAssistant
from minedraft.drafters.loop_graphs import LoopGraphs
from minedraft.drafters.method import Method
from minedraft.drafters.native_mtp import NativeMtp
from minedraft.drafters.network import Network
from minedraft.drafters.ngram import Ngram
from minedraft.drafters.stepping import Stepping
from minedraft.drafters.weights import load_network
from minedraft.protocol import Batch, Needs, Row
from minedraft.runtime.assembly import assemble, check_weights_fit, report_loaded
from minedraft.runtime.host_guard import HostWorkError
from minedraft.runtime.layout import Span
from minedraft.runtime.linears import pack_linears
from minedraft.runtime.loading import load_at, read_weights
from minedraft.runtime.model import time_passes
from minedraft.runtime.site import Site, find_site
from minedraft.settings import WorkerSettings

logger = logging.getLogger(__name__)

# Their inputs differ in scale by orders of magnitude, which one int8 scale for each output cannot span.
_PRECISE_LAYERS = ("fc", "pre_projection")


def load_drafter(settings: WorkerSettings) -> Method:
    if settings.method == "ngram":
        return Ngram(settings)
    return load_stepping(find_site(settings, drafting=True), read_drafter(settings, settings.partner))


@torch.inference_mode()
def load_stepping(site: Site, checkpoint: Checkpoint) -> Stepping:
    if checkpoint.head and checkpoint.target:
        return _load_head(site, checkpoint, checkpoint.head, checkpoint.target)
    model = load_at(site, checkpoint, Needs())
    model.info = msgspec.structs.replace(model.info, method="draft_model")
    stepping = Stepping(model, partial(step_with_model, model))
    _capture_loops(site, stepping, None)
    return stepping


def _load_head(site: Site, checkpoint: Checkpoint, head: Head, target: Checkpoint) -> Stepping:
    started, settings = time.perf_counter(), site.settings
    dtype = sizing.weight_dtype(settings, head.architecture)
    logger.info("drafter: loading %s weights on %s", dtype, settings.device)
    check_weights_fit(site, checkpoint)
    try:
        network = _read_network(site, checkpoint, head, target).to(site.device)
    except UnsupportedHeadError as error:
        raise head_refusal(settings.model, settings.partner.model if settings.partner else "", str(error)) from None
    pack_linears(network, site.kernels, getattr(torch, dtype), _PRECISE_LAYERS)

    needs, served = head.needs, target.architecture
    width = (len(needs.taps) + (needs.final != "none")) * served.hidden_size
    width += sum(served.layers[layer].width for layer in needs.kv_layers)
    features = torch.zeros(1, width, dtype=getattr(torch, served.dtype), device=site.device)
    model = assemble(site, checkpoint, network, features)
    block = head.block.size if head.block else 0
    model.info = msgspec.structs.replace(
        model.info, method=head.method, needs=needs, most_drafts=head.most_drafts, block=block
    )
    stepping = Stepping(model, network.step, features)
    _capture_loops(site, stepping, features)
    if model.info.max_model_len > block:
        timings = time_passes(partial(_trial_round, stepping, features), settings.max_num_seqs * (block + 1))
        model.info = msgspec.structs.replace(model.info, pass_seconds=timings)
    report_loaded(site, model.info, f"{head.method} head", time.perf_counter() - started)
    return stepping


def _read_network(site: Site, checkpoint: Checkpoint, head: Head, target: Checkpoint) -> Network:
    name, config = site.settings.model, head.architecture.config
    dtype = getattr(torch, sizing.kv_dtype(site.settings, head.architecture))
    if head.network == "native_mtp":
        return NativeMtp(name, config, StoredTensors(name, checkpoint.folder), dtype, site.device)
    shared = StoredTensors(str(target.folder), target.folder)
    if head.network == "gemma4":
        assistant = read_weights(name, AutoModelForCausalLM, str(checkpoint.folder), config=config, dtype=dtype)
        return GemmaAssistant(head, assistant, shared.embeddings())
    activations = torch.float32 if site.kernels.packs_weights else dtype
    return load_network(head, StoredTensors(name, checkpoint.folder), shared, dtype, activations)


def _capture_loops(site: Site, stepping: Stepping, features: Tensor | None) -> None:
    model, settings = stepping.model, site.settings
    count = min(settings.num_speculative_tokens, model.info.most_drafts)
    if model.graphs is None or not count:
        return
    state = model.run(torch.zeros(1, dtype=torch.long, device=model.device), [Span(0, 1, [0], 1)], features).wanted
    try:
        stepping.loops = LoopGraphs(model, model.graphs, stepping.step, state, settings.max_num_seqs, count)
    except HostWorkError as reason:
        logger.warning("drafter: its loop runs without CUDA graphs, since in its code %s", reason)
    model.info = msgspec.structs.replace(model.info, graphs=len(model.graphs), stops_early=stepping.loops is None)


def _trial_round(stepping: Stepping, features: Tensor, tokens: int) -> None:
    """One draft for as many rows as make a pass of about `tokens`."""
    info = stepping.info
    rows = [Row(0, [0], list(range(info.block // info.block_size + 1)), picks=1)] * -(-tokens // (info.block + 1))
    stepping.draft(Batch(rows, target_vocab_size=info.vocab_size, feature_count=1), [features[0].view(torch.uint8)])
