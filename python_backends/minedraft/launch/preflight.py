"""Finds what would stop a start, before the slow parts of it: the weights' download and the server."""

from collections.abc import Callable
from pathlib import Path

import msgspec

from minedraft import machine
from minedraft.checkpoints import sizing
from minedraft.checkpoints.architecture import Architecture, read_architecture
from minedraft.checkpoints.hub import fetch
from minedraft.checkpoints.vocabulary import check_same_vocabulary, load_tokenizer
from minedraft.errors import StartupError
from minedraft.launch.placement import check_exists
from minedraft.settings import Deployment, WorkerSettings

_PROCESS_BYTES = 400_000_000  # a Python process with torch


def check_models(deployment: Deployment) -> list[tuple[WorkerSettings, Architecture]]:
    """What holds on any machine. Fetches configs and tokenizers only. The verifier comes first."""
    workers: list[tuple[WorkerSettings, Architecture]] = []
    tokenizers = []
    for settings in filter(None, (deployment.verifier, deployment.drafter)):
        folder = fetch(settings.model, settings.revision, weights=False)
        architecture = read_architecture(settings.model, folder, settings.hf_overrides)
        sizing.context_length(settings, architecture, drafting=bool(workers))
        workers.append((settings, architecture))
        tokenizers += [settings.model, load_tokenizer(settings.model, folder)]
    if deployment.drafter:
        check_same_vocabulary(*tokenizers)
    return workers


def prepare(deployment: Deployment, report: Callable[[str], None]) -> Deployment:
    """Checks this machine too and fetches the weights. In the result, models are local folders."""
    for settings in filter(None, (deployment.verifier, deployment.drafter)):
        check_exists(machine.Device.parse(settings.device))
    workers = check_models(deployment)
    folders = []
    for settings, _ in workers:
        report(f"fetching {settings.model}")
        folders.append(fetch(settings.model, settings.revision))
    check_memory(workers, folders, machine.available_memory())
    local = [
        msgspec.structs.replace(settings, model=str(folder), revision=None)
        for (settings, _), folder in zip(workers, folders, strict=True)
    ]
    return Deployment(deployment.engine, local[0], local[1] if deployment.drafter else None)


def check_memory(workers: list[tuple[WorkerSettings, Architecture]], folders: list[Path], available: int) -> None:
    on_cpu = [index for index, (settings, _) in enumerate(workers) if settings.device.startswith("cpu")]
    weights = sum(sizing.weight_bytes(*workers[index], folders[index]) for index in on_cpu)
    needed = weights + _PROCESS_BYTES * (len(workers) + 1)
    if needed > available:
        raise StartupError(
            f"Too little memory: the models need about {machine.gigabytes(needed)} "
            f"({machine.gigabytes(weights)} of weights) and {machine.gigabytes(available)} is available. "
            "Choose a smaller --model, or a narrower --dtype."
        )
    for index in on_cpu:
        sizing.size_pool(*workers[index], available - needed, drafting=bool(index))
