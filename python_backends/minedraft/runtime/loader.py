"""Loads a language model: reads its weights, chooses its forward, and builds its `ModelRunner`."""

import logging
import time
from dataclasses import replace
from functools import partial

import msgspec
import torch
from transformers import AutoModelForCausalLM

from minedraft import machine, topology
from minedraft.checkpoints import sizing
from minedraft.checkpoints.lora import read_adapters
from minedraft.checkpoints.parameters import empty_model
from minedraft.checkpoints.sharding import sharding_plan
from minedraft.checkpoints.workers import Checkpoint, hidden_state_spec_of_partner, read_model
from minedraft.errors import StartupError
from minedraft.protocol import WARM_UP_TOKENS, HiddenStateSpec
from minedraft.runtime.backends.cpu.families import has_native_forward
from minedraft.runtime.backends.cpu.llama import NativeLlama
from minedraft.runtime.builder import build_runner, check_weights_fit, report_loaded
from minedraft.runtime.device import DeviceContext, init_device
from minedraft.runtime.distributed.group import LeaderGroup, TensorParallelGroup
from minedraft.runtime.distributed.sharding import gather_kv, shard_model
from minedraft.runtime.forward_context import Forward, SiblingForward
from minedraft.runtime.layers.fused import use_fused_ops
from minedraft.runtime.layers.llama4 import replace_llama4_moe
from minedraft.runtime.layers.lora import Adapters
from minedraft.runtime.lora_loading import check_adapted_layers, mark_adapted_layers
from minedraft.runtime.model_runner import ModelRunner, time_passes
from minedraft.runtime.models.generic import GenericForward
from minedraft.runtime.models.llama import TorchLlama, is_llama_shaped
from minedraft.runtime.models.llama_weights import load_llama_weights
from minedraft.runtime.models.probe import probe
from minedraft.runtime.quantization import quantize_model
from minedraft.runtime.weights import read_weights
from minedraft.settings import WorkerSettings, max_batched_tokens

logger = logging.getLogger(__name__)


def load_model(
    settings: WorkerSettings,
    *,
    hidden_state_spec: HiddenStateSpec | None = None,
    ranks: TensorParallelGroup | None = None,
) -> ModelRunner:
    """Loads the target model.

    `hidden_state_spec` defaults to what the drafter in `settings.partner` needs. Under tensor parallelism, a call
    without `ranks` becomes rank 0 and starts the other ranks.
    """
    checkpoint = read_model(settings)
    hidden_state_spec = hidden_state_spec_of_partner(settings) if hidden_state_spec is None else hidden_state_spec
    if ranks or settings.tensor_parallel_size == 1:
        return load_on_device(init_device(settings, drafting=False, ranks=ranks), checkpoint, hidden_state_spec)
    sharding_plan(settings.model, checkpoint.architecture, settings.tensor_parallel_size)
    leader = LeaderGroup(settings)
    try:
        model = load_on_device(init_device(settings, drafting=False, ranks=leader), checkpoint, hidden_state_spec)
    except BaseException:
        leader.close()
        raise
    model.leader = leader
    return model


@torch.inference_mode()
def load_on_device(
    device_context: DeviceContext, checkpoint: Checkpoint, hidden_state_spec: HiddenStateSpec, *, fuse: bool = True
) -> ModelRunner:
    """Loads a target or draft model and times some passes. `fuse=False` forces the generic forward.

    Under tensor parallelism every rank must call this, because it runs collectives.
    """
    started, settings, ranks = time.perf_counter(), device_context.settings, device_context.ranks
    dtype = sizing.weight_dtype(settings, checkpoint.architecture)
    precision = sizing.precision(settings, checkpoint.architecture)
    logger.info("%s: loading %s weights on %s", device_context.role, precision, settings.device)
    check_weights_fit(device_context, checkpoint)
    if ranks:
        _pin_rank(settings, ranks)
        ranks.connect(device_context.device)
    fuse = fuse and has_fused_forward(device_context, checkpoint)
    adapters = _new_adapters(device_context, checkpoint)
    try:
        forward, sharded_bytes, graph_error = _make_forward(
            device_context, checkpoint, hidden_state_spec, getattr(torch, dtype), fuse, adapters
        )
        if graph_error:
            logger.warning("%s: running without CUDA graphs, because %s", device_context.role, graph_error)
            device_context = replace(device_context, graphs=False)
        model = build_runner(device_context, checkpoint, forward)
    except torch.OutOfMemoryError as error:
        raise StartupError(
            f"'{settings.model}' does not fit on {device_context.device}: {str(error).split(' If ')[0]}"
        ) from error
    if adapters:
        model.adapters = adapters
        check_adapted_layers(model, adapters)

    def slowest(seconds: float) -> float:
        return max(ranks.all_gather_int(int(seconds * 1e9))) / 1e9 if ranks else seconds

    model.info = msgspec.structs.replace(
        model.info,
        hidden_state_spec=hidden_state_spec,
        adapters=adapters.names if adapters else (),
        torch_threads=1 if isinstance(forward, NativeLlama) else model.info.torch_threads,
        verifies_siblings=isinstance(forward, SiblingForward) and forward.takes_siblings,
        pass_seconds=time_passes(model.trial_pass, model.info.max_model_len, slowest),
        sharded_bytes=tuple(ranks.all_gather_int(sharded_bytes)) if ranks else (),
    )
    what = f"{'fused' if fuse else 'generic'} forward" + (f" in {ranks.size} ranks" if ranks else "")
    report_loaded(device_context, model.info, what, time.perf_counter() - started)
    return model


def _pin_rank(settings: WorkerSettings, ranks: TensorParallelGroup) -> None:
    """Keeps a CPU rank, and so the weights that it is about to pack, on one NUMA node."""
    device = machine.Device.parse(settings.device)
    if device.kind == "cpu" and len(topology.numa_nodes(device.indices)) > 1:
        machine.pin_to_cores(topology.rank_cores(device.indices, ranks.rank, ranks.size))


def _fuses_natively(device_context: DeviceContext) -> bool:
    """NativeLlama is a single C call, so it has no collectives and no separate `compute_logits` for graphs."""
    one_rank = device_context.settings.tensor_parallel_size == 1
    return bool(device_context.backend.cpu_library) and one_rank and not device_context.graphs


def has_fused_forward(device_context: DeviceContext, checkpoint: Checkpoint) -> bool:
    if not _fuses_natively(device_context):
        return is_llama_shaped(checkpoint.architecture.config)
    unquantized_target = not (device_context.drafting or device_context.settings.quantization)
    return has_native_forward(checkpoint.architecture.config, keep_seeded_tokens=unquantized_target)


def _new_adapters(device_context: DeviceContext, checkpoint: Checkpoint) -> Adapters | None:
    settings = device_context.settings
    if not settings.lora_modules:
        return None
    dtype = getattr(torch, sizing.kv_dtype(settings, checkpoint.architecture))
    max_tokens = max(max_batched_tokens(settings, settings.device), *WARM_UP_TOKENS)
    return Adapters(read_adapters(settings), device_context, dtype, max_tokens)


def _make_forward(
    device_context: DeviceContext,
    checkpoint: Checkpoint,
    hidden_state_spec: HiddenStateSpec,
    dtype: torch.dtype,
    fuse: bool,
    adapters: Adapters | None,
) -> tuple[Forward, int, str | None]:
    """Returns the forward, the bytes of this rank's shard, and why CUDA graphs cannot be used, if they cannot."""
    settings, backend, ranks = device_context.settings, device_context.backend, device_context.ranks
    architecture = checkpoint.architecture
    options = {"config": architecture.config, "dtype": getattr(torch, sizing.kv_dtype(settings, architecture))}
    if architecture.quantisation:  # quantised layers are created on their device, and cannot be moved
        options["device_map"] = device_context.device
    model = read_weights(settings.model, AutoModelForCausalLM, str(checkpoint.folder), **options)
    if not (ranks or architecture.quantisation):
        model.to(device_context.device)
    replace_llama4_moe(model, backend)
    if adapters:
        mark_adapted_layers(adapters, model, empty_model(settings.model, architecture.config))
    quantize_model(device_context, checkpoint, model, load_now=not fuse and not ranks)
    check = None if fuse else probe(device_context, architecture, model)
    sharded_bytes = 0
    if ranks:  # shard on the host, where the whole model is only memory-mapped
        plan = sharding_plan(settings.model, architecture, ranks.size)
        sharded_bytes = shard_model(model, architecture, plan, ranks, backend, dtype)
        model.to(device_context.device)
        ranks.barrier()
    if check:
        gather = [partial(gather_kv, ranks, architecture)] if ranks else []
        generic = GenericForward(model, backend, dtype, hidden_state_spec, *gather)
        return generic, sharded_bytes, check(generic, dtype)
    weights = load_llama_weights(model, backend, dtype, settings.tensor_parallel_size)
    if backend.cpu_library and _fuses_natively(device_context):
        max_model_len = sizing.context_length(settings, architecture, drafting=device_context.drafting)
        return (
            NativeLlama(weights, backend.cpu_library, max_model_len, hidden_state_spec, adapters),
            sharded_bytes,
            None,
        )
    return use_fused_ops(TorchLlama(weights, hidden_state_spec), backend), sharded_bytes, None
