"""Works out from configs alone how a deployment would be served, with the functions that a real start uses."""

from collections import Counter

import msgspec
import torch

from minedraft import machine
from minedraft.checkpoints import sizing
from minedraft.checkpoints.files import read_json
from minedraft.checkpoints.head_formats import detect_method
from minedraft.checkpoints.hub import weight_files
from minedraft.checkpoints.workers import Checkpoint, fetch_for
from minedraft.errors import StartupError
from minedraft.launch import preflight
from minedraft.launch.placement import check_exists
from minedraft.runtime.device import plan_device
from minedraft.runtime.loader import has_fused_forward
from minedraft.settings import Deployment, WorkerSettings


class WorkerAssessment(msgspec.Struct):
    """How one model would run. The sizes are bytes on each rank."""

    model: str
    family: str
    parameters: int
    path: str  # the forward pass, or the kind of head
    device: str
    ranks: int
    kernels: str
    precision: str
    weight_bytes: int
    kv_bytes_per_token: int
    kv_bytes_by_window: dict[int, int]  # the part of that which is freed outside each sliding window
    state_bytes_per_sequence: int
    context: int


class Assessment(msgspec.Struct):
    target: WorkerAssessment
    drafter: WorkerAssessment | None  # None without a drafter, and for n-gram lookup
    method: str | None
    tokenizer_checked: bool  # false if a folder has only configs
    problem_here: str | None  # why this machine cannot start it


def assess(deployment: Deployment) -> Assessment:
    """Raises the `StartupError` that `serve` would, if no machine can serve the deployment."""
    tokenizers = bool(deployment.engine.tokenizer) or not _has_only_configs(deployment.verifier)
    deployment = preflight.resolve(_assume_eagle(deployment), tokenizers=tokenizers)
    drafter, workers = deployment.drafter, preflight.read_workers(deployment)
    target, *others = (_assess_worker(*worker, drafting=bool(index)) for index, worker in enumerate(workers))
    method = drafter.method if drafter else None
    return Assessment(target, next(iter(others), None), method, tokenizers, _problem_here(workers))


def _has_only_configs(settings: WorkerSettings) -> bool:
    names = (file.name for file in fetch_for(settings, weights=False).iterdir())
    return all("config" in name and "tokenizer" not in name for name in names)


def _assume_eagle(deployment: Deployment) -> Deployment:
    """Only its tensors tell an EAGLE head from a language model of one layer. Without them, it is taken for a head."""
    drafter = deployment.drafter
    if drafter is None or drafter.method != "auto" or weight_files(folder := fetch_for(drafter, weights=False)):
        return deployment
    config = read_json(folder / "config.json")
    if detect_method(config) or config.get("num_hidden_layers") != 1:
        return deployment
    return msgspec.structs.replace(deployment, drafter=msgspec.structs.replace(drafter, method="eagle"))


def _assess_worker(settings: WorkerSettings, checkpoint: Checkpoint, *, drafting: bool) -> WorkerAssessment:
    context, architecture = plan_device(settings, drafting=drafting), checkpoint.architecture
    settings = context.settings
    fused = not checkpoint.head and has_fused_forward(context, checkpoint)
    footprint = checkpoint.footprint(settings, context.packed_bits, fused=fused)
    length = sizing.context_length(settings, architecture, drafting=drafting)
    by_window: Counter[int] = Counter()
    for layer in architecture.layers:
        if 0 < layer.window < length and not checkpoint.head:
            by_window[layer.window] += sizing.layer_token_bytes(settings, architecture, layer)
    forward = "fused forward" if fused else "generic forward"
    stored = architecture.quantisation
    return WorkerAssessment(
        model=settings.model,
        family=architecture.config.model_type,
        parameters=sum(each.size for each in checkpoint.parameters if each.kind != "tied_head"),
        path=f"{checkpoint.method} head" if checkpoint.head else forward,
        device=settings.device,
        ranks=settings.tensor_parallel_size,
        kernels=context.backend.description.partition(",")[0],
        precision=stored or sizing.precision(settings, architecture),
        weight_bytes=footprint.weight_bytes,
        kv_bytes_per_token=footprint.token_bytes,
        kv_bytes_by_window=dict(by_window),
        state_bytes_per_sequence=sizing.state_bytes(settings, architecture, drafting=drafting),
        context=length,
    )


def _problem_here(workers: list[tuple[WorkerSettings, Checkpoint]]) -> str | None:
    try:
        for settings, checkpoint in workers:
            check_exists(device := machine.Device.parse(settings.device))
            for gpu in device.indices if device.kind == "cuda" else ():
                needed = checkpoint.footprint(settings).weight_bytes
                sizing.check_weights_fit(settings, f"cuda:{gpu}", needed, *torch.cuda.mem_get_info(gpu))
        preflight.check_memory(workers, machine.available_memory())
    except StartupError as error:
        return str(error)
    return None
