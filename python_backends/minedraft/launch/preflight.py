"""Checks a deployment before the slow parts of a start: downloading the weights and launching the server."""

import json
import os
import sys
from collections.abc import Callable

from msgspec.structs import replace

from minedraft import machine
from minedraft.checkpoints import sizing
from minedraft.checkpoints.hub import fetch_tokenizer, weight_files
from minedraft.checkpoints.sharding import sharding_plan
from minedraft.checkpoints.vocabulary import check_same_vocabulary
from minedraft.checkpoints.workers import Checkpoint, fetch_for, read_drafter, read_model
from minedraft.engine.inputs.served_tokenizer import load_served_tokenizer
from minedraft.errors import StartupError
from minedraft.launch.placement import check_exists
from minedraft.launch.sampling_defaults import with_sampling_defaults
from minedraft.machine import Device
from minedraft.runtime import gpu_driver
from minedraft.settings import Deployment, WorkerSettings, check_mode

_PROCESS_BYTES = 400_000_000  # a Python process with torch


def resolve(deployment: Deployment, *, tokenizers: bool = True) -> Deployment:
    """Runs the checks that do not depend on this machine, and fills in the settings that the checkpoints decide.

    It downloads configs and tokenizers, but no weights. With `tokenizers=False` it does not check those.
    """
    engine, verifier, drafter = deployment.engine, deployment.verifier, deployment.drafter
    target = read_model(verifier, weights=False)
    sizing.context_length(verifier, target.architecture, drafting=False)
    sizing.check_quantization(verifier, target.architecture)
    if verifier.tensor_parallel_size > 1:
        sharding_plan(verifier.model, target.architecture, verifier.tensor_parallel_size)
    if deployment.stated_quantization and not target.architecture.quantisation:
        raise StartupError(
            f"--quantization {deployment.stated_quantization} is not supported for '{verifier.model}', which is not "
            "quantised. Serve a checkpoint in that format, or on a CPU use --quantization int8 or int4."
        )
    _check_adapters(verifier, weights=False)
    engine = with_sampling_defaults(
        engine, deployment.generation_config, deployment.generation_overrides, target.folder
    )
    served = load_served_tokenizer(engine, verifier.model, target.folder) if tokenizers else None
    if drafter and drafter.method != "ngram":
        draft_checkpoint = read_drafter(drafter, verifier, weights=False)
        check_mode(engine.mode, draft_checkpoint.method)
        drafter = replace(drafter, method=draft_checkpoint.method)
        if draft_checkpoint.head is None and served:
            check_same_vocabulary(verifier.model, *served, drafter.model, draft_checkpoint.folder)
        elif draft_checkpoint.head and draft_checkpoint.head.block and not deployment.k_given:
            engine = replace(engine, num_speculative_tokens=draft_checkpoint.head.max_drafts)
    limits = {
        "max_num_seqs": engine.max_num_seqs,
        "max_num_batched_tokens": engine.max_num_batched_tokens,
        # The 1 is for `ahead` mode, which also drafts a guess at the verifier's bonus token.
        "num_speculative_tokens": engine.num_speculative_tokens + engine.extra_draft_tokens + 1 if drafter else 0,
    }
    return _link_workers(Deployment(engine, replace(verifier, **limits), drafter and replace(drafter, **limits)))


def _check_adapters(verifier: WorkerSettings, *, weights: bool) -> dict[str, str]:
    """Returns each LoRA adapter's local folder, by its name."""
    if not verifier.lora_modules:
        return {}
    from minedraft.checkpoints.lora_layers import check_adapters  # imports the model's code, which takes seconds

    adapters = check_adapters(verifier, read_model(verifier, weights=False).architecture, weights=weights)
    return {adapter.name: str(adapter.folder) for adapter in adapters}


def _link_workers(deployment: Deployment) -> Deployment:
    """Sets each worker's `transport`, and its `partner` if the drafter is a head or the two share a GPU."""
    verifier, drafter = replace(deployment.verifier, partner=None), deployment.drafter
    if drafter is None:
        return deployment
    drafter = replace(drafter, partner=None)
    target, draft = Device.parse(verifier.device), Device.parse(drafter.device)
    if target.kind != draft.kind:  # one worker is on the CPU, so tensors must pass through host memory
        verifier, drafter = replace(verifier, transport="host"), replace(drafter, transport="host")
    if drafter.method not in ("draft_model", "ngram") or (target.kind == "cuda" and target.overlaps(draft)):
        verifier, drafter = replace(verifier, partner=drafter), replace(drafter, partner=verifier)
    return Deployment(deployment.engine, verifier, drafter)


def prepare(deployment: Deployment, report: Callable[[str], None]) -> Deployment:
    """Runs `resolve`, checks this machine and downloads the weights. In the result, models are local folders."""
    for settings in filter(None, (deployment.verifier, deployment.drafter)):
        check_exists(Device.parse(settings.device))
    deployment = _check_gpus(resolve(deployment), report)
    check_memory(read_workers(deployment), machine.available_memory())

    def fetched(settings: WorkerSettings) -> WorkerSettings:
        report(f"fetching {settings.model}")
        return replace(settings, model=str(fetch_for(settings)), revision=None, download_dir=None)

    adapters = _check_adapters(deployment.verifier, weights=True)
    engine, verifier, drafter = deployment.engine, fetched(deployment.verifier), deployment.drafter
    verifier = replace(verifier, lora_modules=adapters)
    if engine.tokenizer:
        engine = replace(engine, tokenizer=str(fetch_tokenizer(engine.tokenizer, engine.tokenizer_revision)))
    if engine.default_sampling:
        report(f"sampling defaults: {json.dumps(engine.default_sampling)}")
    python = verifier.rank_python or sys.executable
    verifier = replace(verifier, rank_python=os.path.abspath(python) if os.sep in python else python)
    if drafter and drafter.method != "ngram":
        drafter = fetched(drafter)
    return _link_workers(Deployment(engine, verifier, drafter))


def read_workers(deployment: Deployment) -> list[tuple[WorkerSettings, Checkpoint]]:
    """The settings and configs of the verifier, and of the drafter if it has a checkpoint."""
    verifier, drafter = deployment.verifier, deployment.drafter
    workers = [(verifier, read_model(verifier, weights=False))]
    if drafter and drafter.method != "ngram":
        workers.append((drafter, read_drafter(drafter, verifier, weights=False)))
    return workers


def _check_gpus(deployment: Deployment, report: Callable[[str], None]) -> Deployment:
    """Checks the GPU driver, and falls back to host transport where Triton cannot pass GPU tensors."""
    workers = filter(None, (deployment.verifier, deployment.drafter))
    gpus = [device for device in (Device.parse(each.device) for each in workers) if device.kind == "cuda"]
    if gpus:
        import torch

        gpu_driver.check_driver_version(torch.version.cuda)
    if len(gpus) < 2:
        return deployment
    if gpus[0].overlaps(gpus[1]) and not gpu_driver.runs_processes_concurrently(gpus[1].indices[0]):
        report(
            f"the verifier and the drafter take turns on {gpus[1]}, so drafting cannot overlap verification. "
            "To let it, start NVIDIA's MPS before the server: nvidia-cuda-mps-control -d"
        )
    # The server's environment gives this library the name that Triton opens.
    if deployment.verifier.transport == "device" and (reason := gpu_driver.why_no_gpu_tensors("libcuda.so.1")):
        report(f"using --transport host, because {reason}")
        return with_host_transport(deployment)
    return deployment


def with_host_transport(deployment: Deployment) -> Deployment:
    verifier, drafter = (each and replace(each, transport="host") for each in (deployment.verifier, deployment.drafter))
    assert verifier
    return _link_workers(replace(deployment, verifier=verifier, drafter=drafter))


def check_memory(workers: list[tuple[WorkerSettings, Checkpoint]], available: int) -> None:
    """Raises `StartupError` if the workers need more than `available` bytes of host memory. The verifier is first."""
    on_cpu, weights = [], 0
    for drafting, (settings, checkpoint) in zip((False, True), workers, strict=False):
        size = _weight_bytes(settings, checkpoint, available, drafting=drafting)
        if settings.device.startswith("cpu"):
            on_cpu.append((settings, checkpoint, drafting))
            weights += size
    needed = weights + _PROCESS_BYTES * (sum(settings.tensor_parallel_size for settings, _ in workers) + 1)
    if needed > available:
        raise StartupError(
            f"Too little memory: the models need about {machine.gigabytes(needed)} "
            f"({machine.gigabytes(weights)} of weights) and {machine.gigabytes(available)} is available. "
            "Choose a smaller --model, or a narrower --dtype. "
            "On a CPU, --quantization int4 takes under a third of the memory."
        )
    for settings, checkpoint, drafting in on_cpu:
        room = (available - needed) // settings.tensor_parallel_size
        sizing.size_cache(settings, checkpoint.architecture, room, drafting=drafting)


def _weight_bytes(settings: WorkerSettings, checkpoint: Checkpoint, available: int, *, drafting: bool) -> int:
    """Estimates the weights of all ranks. Before a download, this also refuses a model that cannot be built."""
    # The estimate from the config imports the model's code, which takes seconds. Files that easily fit do not need it.
    stored = sum(file.stat().st_size for file in weight_files(checkpoint.folder))
    if stored and (4 * stored < available or not settings.device.startswith("cpu")):
        return stored
    from minedraft.runtime.device import plan_device

    context = plan_device(settings, drafting=drafting)
    return checkpoint.footprint(context.settings, context.packed_bits).weight_bytes * settings.tensor_parallel_size
