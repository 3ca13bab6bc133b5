"""Finds what would stop a start, before the slow parts of it: the weights' download and the server."""

import sys
from collections.abc import Callable

from msgspec.structs import replace

from minedraft import machine
from minedraft.checkpoints import sizing
from minedraft.checkpoints.hub import fetch
from minedraft.checkpoints.sharding import sharding_plan
from minedraft.checkpoints.vocabulary import check_same_vocabulary, load_tokenizer
from minedraft.checkpoints.workers import Checkpoint, read_drafter, read_model
from minedraft.errors import StartupError
from minedraft.launch.placement import check_exists
from minedraft.machine import Device
from minedraft.settings import Deployment, WorkerSettings, check_mode

_PROCESS_BYTES = 400_000_000  # a Python process with torch


def resolve(deployment: Deployment) -> Deployment:
    """Checks what holds on any machine, and fills in what the checkpoints decide. Fetches configs and tokenizers."""
    engine, verifier, drafter = deployment.engine, deployment.verifier, deployment.drafter
    target = read_model(verifier, weights=False)
    sizing.context_length(verifier, target.architecture, drafting=False)
    if verifier.tensor_parallel_size > 1:
        sharding_plan(verifier.model, target.architecture, verifier.tensor_parallel_size)
    tokenizer = load_tokenizer(verifier.model, target.folder)
    if drafter and drafter.method != "ngram":
        own = read_drafter(drafter, verifier, weights=False)
        check_mode(engine.mode, own.method)
        drafter = replace(drafter, method=own.method)
        if own.head is None:
            check_same_vocabulary(verifier.model, tokenizer, drafter.model, load_tokenizer(drafter.model, own.folder))
        elif own.head.block and not deployment.k_given:
            engine = replace(engine, num_speculative_tokens=own.head.most_drafts)
    limits = {
        "max_num_seqs": engine.max_num_seqs,
        "max_num_batched_tokens": engine.max_num_batched_tokens,
        # `ahead` drafts one more.
        "num_speculative_tokens": engine.num_speculative_tokens + engine.extra_draft_tokens + 1 if drafter else 0,
    }
    return _partnered(Deployment(engine, replace(verifier, **limits), drafter and replace(drafter, **limits)))


def _partnered(deployment: Deployment) -> Deployment:
    verifier, drafter = replace(deployment.verifier, partner=None), deployment.drafter
    if drafter is None:
        return deployment
    drafter = replace(drafter, partner=None)
    target, draft = Device.parse(verifier.device), Device.parse(drafter.device)
    if target.kind != draft.kind:  # one of them is on the host anyway
        verifier, drafter = replace(verifier, transport="host"), replace(drafter, transport="host")
    if drafter.method not in ("draft_model", "ngram") or (target.kind == "cuda" and target.overlaps(draft)):
        verifier, drafter = replace(verifier, partner=drafter), replace(drafter, partner=verifier)
    return Deployment(deployment.engine, verifier, drafter)


def prepare(deployment: Deployment, report: Callable[[str], None]) -> Deployment:
    """Checks this machine too and fetches the weights. In the result, models are local folders."""
    for settings in filter(None, (deployment.verifier, deployment.drafter)):
        check_exists(Device.parse(settings.device))
    deployment = resolve(deployment)

    def fetched(settings: WorkerSettings) -> WorkerSettings:
        report(f"fetching {settings.model}")
        return replace(settings, model=str(fetch(settings.model, settings.revision)), revision=None)

    verifier, drafter = fetched(deployment.verifier), deployment.drafter
    verifier = replace(verifier, rank_python=verifier.rank_python or sys.executable)
    workers = [(deployment.verifier, read_model(verifier))]
    if drafter and drafter.method != "ngram":
        named, drafter = drafter, fetched(drafter)
        workers.append((named, read_drafter(drafter, verifier)))
    check_memory(workers, machine.available_memory())
    return _partnered(Deployment(deployment.engine, verifier, drafter))


def check_memory(workers: list[tuple[WorkerSettings, Checkpoint]], available: int) -> None:
    """Of the host. The verifier comes first."""
    on_cpu = [(settings, checkpoint) for settings, checkpoint in workers if settings.device.startswith("cpu")]
    weights = sum(checkpoint.footprint(each).weight_bytes * each.tensor_parallel_size for each, checkpoint in on_cpu)
    needed = weights + _PROCESS_BYTES * (sum(settings.tensor_parallel_size for settings, _ in workers) + 1)
    if needed > available:
        raise StartupError(
            f"Too little memory: the models need about {machine.gigabytes(needed)} "
            f"({machine.gigabytes(weights)} of weights) and {machine.gigabytes(available)} is available. "
            "Choose a smaller --model, or a narrower --dtype."
        )
    for settings, checkpoint in on_cpu:
        room = (available - needed) // settings.tensor_parallel_size
        sizing.size_pool(settings, checkpoint.architecture, room, drafting=settings is not workers[0][0])
