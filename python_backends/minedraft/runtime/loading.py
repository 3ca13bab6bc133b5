"""From a worker's settings to a model that is ready to run."""

import logging
import time
from typing import Any

import msgspec
import torch
from transformers import AutoModelForCausalLM

from minedraft import machine
from minedraft.checkpoints import sizing
from minedraft.checkpoints.architecture import Architecture, read_architecture, refusal
from minedraft.checkpoints.hub import fetch
from minedraft.errors import StartupError
from minedraft.protocol import WorkerInfo
from minedraft.runtime.attention import allocate_pool
from minedraft.runtime.fused import FusedForward, is_llama_shaped
from minedraft.runtime.generic import GenericForward, UnsupportedAttentionError
from minedraft.runtime.layout import Layout, Span
from minedraft.runtime.memory import release_freed_memory
from minedraft.runtime.model import Forward, Model
from minedraft.runtime.native.build import KernelsUnavailableError
from minedraft.runtime.native.kernels import Kernels, best_kernels
from minedraft.settings import WorkerSettings

logger = logging.getLogger(__name__)

_PROBE_TOKENS = 8


@torch.inference_mode()
def load_model(settings: WorkerSettings, *, drafting: bool = False, fuse: bool = True) -> Model:
    started = time.perf_counter()
    role = "drafter" if drafting else "verifier"
    placement = machine.Device.parse(settings.device)
    device = torch.device("cpu") if placement.kind == "cpu" else torch.device("cuda", placement.indices[0])
    kernels, engine = _choose_kernels(placement)
    settings = _choose_dtype(settings, kernels, drafting)
    folder = fetch(settings.model, settings.revision)
    architecture = read_architecture(settings.model, folder, settings.hf_overrides)
    positions = sizing.context_length(settings, architecture, drafting=drafting)
    dtype_name = sizing.weight_dtype(settings, architecture)
    weights, kv = getattr(torch, dtype_name), getattr(torch, sizing.kv_dtype(settings, architecture))

    logger.info("%s: loading %s weights on %s", role, dtype_name, placement)
    stock = _read_weights(settings.model, str(folder), architecture, kv).to(device)
    forward: Forward
    if kernels is not None and fuse and is_llama_shaped(architecture.config):
        forward, kind = FusedForward(stock, kernels, weights, positions), "fused"
    else:
        forward, kind = _checked_generic_forward(settings.model, stock, architecture, kernels, weights), "generic"
    del stock
    release_freed_memory()

    free = machine.available_memory() if device.type == "cpu" else torch.cuda.mem_get_info(device)[0]
    size = sizing.size_pool(settings, architecture, free, drafting=drafting)
    info = WorkerInfo(
        name=settings.model,
        folder=str(folder),
        device=str(placement),
        vocab_size=architecture.vocab_size,
        max_model_len=size.max_model_len,
        block_size=settings.block_size,
        num_blocks=size.num_blocks,
        weight_bytes=sizing.weight_bytes(settings, architecture, folder),
        kv_bytes_per_token=sizing.block_bytes(settings, architecture) // settings.block_size,
        kernels=f"{dtype_name}, {engine}",
    )
    model = Model(
        info, device, kernels, forward, allocate_pool(architecture, size.num_blocks, settings.block_size, kv, device)
    )
    model.info = msgspec.structs.replace(info, pass_seconds=model.warm_up())
    logger.info(
        "%s: %s forward on %s; context %d, pool %d tokens; loaded in %.0f s",
        *(role, kind, engine, size.max_model_len, size.num_blocks * settings.block_size, time.perf_counter() - started),
    )
    return model


def _choose_kernels(placement: machine.Device) -> tuple[Kernels | None, str]:
    if placement.kind != "cpu":
        return None, "plain torch"
    threads = machine.thread_count(placement.indices or machine.allowed_cores())
    try:
        kernels = best_kernels(threads)
    except KernelsUnavailableError as reason:
        return None, f"plain torch, which is slower ({reason})"
    return kernels, f"native {kernels.instruction_set} kernels, {threads} thread{'s' * (threads > 1)}"


def _choose_dtype(settings: WorkerSettings, kernels: Kernels | None, drafting: bool) -> WorkerSettings:
    if settings.dtype == "int8" and not drafting:
        raise StartupError("int8 would change the target's output; only the drafter may use it.")
    if drafting and settings.dtype in ("auto", "int8"):
        # Only the native kernels have int8, and a drafter's precision cannot change the output.
        return msgspec.structs.replace(settings, dtype="int8" if kernels else "auto")
    return settings


def _read_weights(name: str, folder: str, architecture: Architecture, dtype: torch.dtype) -> Any:
    try:
        model, report = AutoModelForCausalLM.from_pretrained(
            folder, config=architecture.config, dtype=dtype, attn_implementation="eager", output_loading_info=True
        )
    except Exception as error:  # a cut-off file, a wrong shape, a missing quantisation library
        raise StartupError(f"Cannot load the weights of '{name}': {str(error).strip().splitlines()[0]}") from error
    if report["missing_keys"]:
        raise refusal(name, f"its checkpoint lacks the tensor {min(report['missing_keys'])}")
    return model.eval().requires_grad_(False)


def _checked_generic_forward(
    name: str, stock: Any, architecture: Architecture, kernels: Kernels | None, weights: torch.dtype
) -> GenericForward:
    """Any family may come this way, so two paged passes must reproduce one stock pass."""
    count = min(_PROBE_TOKENS, architecture.context)
    tokens = torch.arange(count, device=stock.device).mul(37).add(11) % architecture.vocab_size
    pool = allocate_pool(architecture, 1, count, stock.dtype, stock.device)
    try:
        expected = stock(input_ids=tokens[None], use_cache=False).logits[0].float()
        forward = GenericForward(stock, kernels, weights)
        halves = [Span(0, count // 2, [0], count // 2), Span(count // 2, count, [0], count - count // 2)]
        got = torch.cat([forward(tokens[span.start : span.end], Layout.of([span]), pool) for span in halves])
    except UnsupportedAttentionError as error:
        raise refusal(name, str(error)) from None
    except Exception as error:
        raise refusal(name, f"its model code does not run on a packed batch ({error!r})") from error
    tolerance = 1e-3 if weights == torch.float32 else 0.15
    if weights != torch.int8 and not (got - expected).norm() <= tolerance * expected.norm():
        raise refusal(name, "with paged attention its logits differ from transformers' own")
    return forward
