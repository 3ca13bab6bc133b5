"""Simulate ways to place the models on some GPUs, with the best mode and k for each, from a cost profile."""

import argparse
from pathlib import Path

from minedraft.bench.placements import Estimate, Hardware, estimate, placements, replay
from minedraft.bench.report import table
from minedraft.bench.results import Profile, Results, read_stored
from minedraft.bench.simulation import Traffic
from minedraft.cli.common import positive_float, positive_int
from minedraft.errors import MineDraftError

_DRAFTERS = {"none": "none", "shared": "shares a GPU", "dedicated": "own GPU"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("profile", type=Path, help="the output of `minedraft bench --json`, or a profile as in docs/benchmarking.md")
    add(
        "--gpus",
        type=positive_int,
        metavar="N",
        help="the number of GPUs, each like the profile's device (default: replay the measured cases)",
    )
    add(
        "--gpu-memory",
        type=positive_float,
        default=80,
        metavar="GB",
        help="the memory of each GPU (default: %(default)s)",
    )
    add(
        "--gpu-memory-utilization",
        type=positive_float,
        default=0.9,
        metavar="SHARE",
        help="the fraction of that memory to use (default: %(default)s)",
    )
    add(
        "--tensor-parallel-efficiency",
        type=positive_float,
        default=0.7,
        metavar="SHARE",
        help="the speed that each extra rank adds, as a fraction of one GPU (default: %(default)s)",
    )
    add(
        "--concurrency",
        type=positive_int,
        default=16,
        metavar="N",
        help="concurrent requests, over all replicas (default: %(default)s)",
    )
    add(
        "--prompt-tokens",
        type=positive_int,
        default=256,
        metavar="N",
        help="prompt tokens per request (default: %(default)s)",
    )
    add(
        "--output-tokens",
        type=positive_int,
        default=128,
        metavar="N",
        help="output tokens per request (default: %(default)s)",
    )
    add(
        "--acceptance",
        type=positive_float,
        metavar="SHARE",
        help="the acceptance rate of draft tokens (default: the profile's)",
    )
    add(
        "--num-speculative-tokens",
        "-k",
        type=positive_int,
        default=6,
        metavar="K",
        help="the largest k to try (default: %(default)s)",
    )


def run(arguments: argparse.Namespace) -> None:
    for name in ("gpu_memory_utilization", "tensor_parallel_efficiency", "acceptance"):
        if (getattr(arguments, name) or 0) > 1:
            raise MineDraftError(f"--{name.replace('_', '-')} is a share, so it cannot be above 1.")
    stored = read_stored(arguments.profile)
    if arguments.gpus:
        print(_compare_placements(stored.profile if isinstance(stored, Results) else stored, arguments))
    elif isinstance(stored, Results):
        print(_replay_cases(stored))
    else:
        raise MineDraftError("Say how many GPUs to plan for, with --gpus.")


def _replay_cases(results: Results) -> str:
    rows = []
    for result in results.cases:
        if result.case.concurrency and not result.case.peer:
            simulated = replay(results.profile, result)
            rows.append(
                [
                    result.case.engine,
                    result.case.load,
                    f"{simulated:.1f}",
                    f"{result.throughput:.1f}",
                    f"{simulated / result.throughput - 1:+.0%}",
                ]
            )
    if not rows:
        raise MineDraftError("These results have no closed-loop case to replay. Plan a deployment with --gpus.")
    return (
        "SIMULATED from the measured costs, beside what was measured. Add --gpus N to compare placements.\n\n"
        + table(("engine", "load", "simulated tokens/s", "measured tokens/s", "error"), rows)
    )


def _compare_placements(profile: Profile, arguments: argparse.Namespace) -> str:
    hardware = Hardware(
        arguments.gpus,
        arguments.gpu_memory * 1e9 * arguments.gpu_memory_utilization,
        arguments.tensor_parallel_efficiency,
    )
    acceptance = arguments.acceptance or profile.acceptance
    traffic = Traffic(arguments.concurrency, 0, arguments.prompt_tokens, arguments.output_tokens, acceptance)
    estimates = [
        estimate(placement, profile, hardware, traffic, arguments.num_speculative_tokens)
        for placement in placements(hardware.gpus, bool(profile.drafter))
    ]
    estimates.sort(key=lambda each: -each.throughput)
    headings = (
        "replicas",
        "tensor parallel",
        "drafter",
        "GPUs",
        "mode",
        "k",
        "tokens/s",
        "per GPU",
        "KV tokens a replica",
    )
    return (
        f"SIMULATED, not measured: {hardware.gpus} GPUs of {arguments.gpu_memory:g} GB, "
        f"{traffic.concurrency} requests of {traffic.prompt_tokens} + {traffic.output_tokens} tokens, "
        f"acceptance {acceptance:.2f}, "
        f"each further rank assumed to add {hardware.tensor_parallel_efficiency:g} of a GPU. "
        "Fastest first.\n\n"
    ) + table(headings, map(_row, estimates))


def _row(estimate: Estimate) -> list[str]:
    placement = estimate.placement
    rates = (
        f"{rate:.1f}" if estimate.mode else "" for rate in (estimate.throughput, estimate.throughput / placement.gpus)
    )
    shape = (str(placement.replicas), str(placement.ranks), _DRAFTERS[placement.drafter], str(placement.gpus))
    return [*shape, estimate.mode or "does not fit", str(estimate.k or ""), *rates, f"{estimate.kv_tokens:,}"]
