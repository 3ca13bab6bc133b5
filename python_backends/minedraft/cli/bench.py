"""Benchmark each mode on a real server, and optionally other servers too."""

import argparse
import importlib.util
import sys
from pathlib import Path
from typing import get_args

import msgspec

from minedraft.bench.report import describe
from minedraft.bench.results import Run
from minedraft.bench.timeline import write_trace
from minedraft.bench.workload import Case, Workload
from minedraft.cli.common import list_of, positive_float, positive_int, report
from minedraft.cli.deployment import add_deployment_arguments, add_tritonserver_argument, default_k, deployment_from
from minedraft.errors import MineDraftError
from minedraft.launch.addresses import Addresses
from minedraft.launch.server import running_server
from minedraft.output_files import check_outputs, replacing
from minedraft.prompt_files import read_prompts
from minedraft.settings import EngineSettings, ModeName

_DEFAULT_MODES = ["plain", "sequential", "parallel", "auto"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("what to compare (lists are separated by commas)").add_argument
    add(
        "--mode",
        "--modes",
        dest="modes",
        type=list_of(str),
        metavar="MODES",
        help=f"the modes to measure (default: {','.join(_DEFAULT_MODES)})",
    )
    add(
        "--num-speculative-tokens",
        "-k",
        dest="ks",
        type=list_of(positive_int),
        metavar="KS",
        help="numbers of draft tokens; auto uses the largest as its maximum",
    )
    add("--concurrency", type=list_of(positive_int), metavar="NS", help="numbers of concurrent requests (default: 4)")
    add(
        "--request-rate",
        type=list_of(positive_float),
        default=[],
        metavar="RATES",
        help="Poisson arrival rates, in requests per second",
    )
    add("--cases", type=list_of(str), metavar="MODE:K@N", help="run only these cases, instead of every combination")
    add(
        "--peer",
        action="append",
        default=[],
        metavar="[NAME=]URL",
        help="an OpenAI-compatible server to compare with; may be repeated",
    )
    add("--repeats", type=positive_int, default=3, metavar="N", help="runs of each case (default: %(default)s)")

    add = parser.add_argument_group("workload").add_argument
    add(
        "--dataset",
        default="built-in",
        metavar="FILE",
        help="Spec-Bench, ShareGPT, JSON Lines, CSV or text (default: built-in prompts)",
    )
    add(
        "--num-prompts",
        type=positive_int,
        metavar="N",
        help="requests in each run (default: twice the concurrency, at least 4)",
    )
    add("--min-prompt-tokens", type=positive_int, default=1, metavar="N", help="skip shorter prompts")
    add("--max-prompt-tokens", type=positive_int, metavar="N", help="skip longer prompts")
    add(
        "--output-tokens",
        type=positive_int,
        default=64,
        metavar="N",
        help="output tokens per request (default: %(default)s)",
    )
    add("--temperature", type=float, default=0.0, help="the sampling temperature (default: 0, which is greedy)")
    add("--seed", type=int, default=0, help="the seed for prompt order, arrival times and sampling")

    add = parser.add_argument_group("output").add_argument
    add("--json", type=Path, metavar="FILE", help="save every run, and a cost profile for `minedraft plan`")
    add("--chart", type=Path, metavar="PNG", help="save a bar chart of the throughput")
    add("--timeline", type=Path, metavar="PNG", help="save a picture of when each model is busy")
    add("--trace", type=Path, metavar="FILE", help="save the timeline as a trace for ui.perfetto.dev")
    add_deployment_arguments(parser, with_mode=False)
    add_tritonserver_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    _check_files(arguments)
    peers = {(name or url): url for name, _, url in (peer.rpartition("=") for peer in arguments.peer)}
    cases = _cases(arguments, list(peers))
    minedraft_cases = [case for case in cases if not case.peer]
    modes = {case.mode for case in minedraft_cases}
    deployment = deployment_from(
        arguments,
        placement_mode="parallel" if modes <= {"parallel", "ahead"} else "auto",
        mode="plain" if modes == {"plain"} else next(case.mode for case in minedraft_cases if case.mode != "plain"),
        num_speculative_tokens=max(case.k for case in minedraft_cases),
        max_num_seqs=arguments.max_num_seqs
        or max(EngineSettings().max_num_seqs, *(case.concurrency for case in minedraft_cases)),
        enable_prefix_caching=bool(arguments.enable_prefix_caching),  # off by default: the repeats share prompts
        bench_controls=True,
        max_queued_requests=sys.maxsize,  # the load is chosen by the user, and a rejection would end the run
        max_queued_tokens=sys.maxsize,
    )
    workload = Workload(*(getattr(arguments, name) for name in Workload.__struct_fields__))

    def progress(repeat: int, case: Case, run: Run) -> None:
        report(
            f"run {repeat + 1} of {arguments.repeats}: {case.engine}, load {case.load}: {run.throughput:.1f} tokens/s"
        )

    with running_server(deployment, Addresses(), report, arguments.tritonserver) as server:
        from minedraft.bench.runner import Benchmark  # imports transformers

        benchmark = Benchmark(server, workload, cases, peers)
        results = benchmark.run(arguments.repeats, progress)
    print(describe(results))
    if arguments.json:
        with replacing(arguments.json) as file:
            file.write_bytes(msgspec.json.format(msgspec.json.encode(results)))
    if arguments.trace:
        with replacing(arguments.trace) as file:
            write_trace(benchmark.timelines, file)
    if arguments.chart or arguments.timeline:
        from minedraft.bench import pictures

        if arguments.chart:
            with replacing(arguments.chart) as file:
                pictures.draw_chart(results, file)
        if arguments.timeline:
            with replacing(arguments.timeline) as file:
                pictures.draw_timeline(benchmark.timelines, file)


def _check_files(arguments: argparse.Namespace) -> None:
    """Checks the input and output files, so that a bad path fails before the measurements start."""
    dataset = None if arguments.dataset == "built-in" else arguments.dataset
    check_outputs(list(filter(None, (arguments.json, arguments.trace, arguments.chart, arguments.timeline))), dataset)
    if dataset and dataset != "-" and not Path(dataset).is_fifo():  # a pipe can be read only once
        read_prompts(dataset)
    for path in filter(None, (arguments.chart, arguments.timeline)):
        if path.suffix not in (".png", ".svg", ".pdf"):
            raise MineDraftError(f"Cannot draw '{path}': its name must end in .png, .svg or .pdf.")
        if importlib.util.find_spec("matplotlib") is None:
            raise MineDraftError("Pictures need matplotlib. Run `pip install matplotlib`.")


def _cases(arguments: argparse.Namespace, peers: list[str]) -> list[Case]:
    """The cases that the flags select, grouped by load. Each peer gets one case for each load."""

    def ks(mode: str) -> list[int]:
        configured = arguments.speculative_config.get("num_speculative_tokens")
        return arguments.ks or [configured or default_k(mode, arguments.quantization)]

    if arguments.cases:  # one that names no k is written MODE@N
        minedraft_cases = [Case.parse(text, max(ks(text.partition("@")[0]))) for text in arguments.cases]
    else:
        loads = [(count, 0.0) for count in arguments.concurrency or ([] if arguments.request_rate else [4])]
        loads += [(0, rate) for rate in arguments.request_rate]
        config = arguments.speculative_config
        drafter_named = (
            arguments.draft_model or config.get("model") or config.get("method") not in (None, "draft_model")
        )
        has_drafter = drafter_named or not arguments.model
        modes = arguments.modes or (_DEFAULT_MODES if has_drafter else ["plain"])
        minedraft_cases = [
            Case(mode, k, *load)
            for load in loads
            for mode in modes
            for k in {"plain": [0], "auto": [max(ks(mode))]}.get(mode, ks(mode))
        ]
    if unknown := {case.mode for case in minedraft_cases} - set(get_args(ModeName)):
        raise MineDraftError(f"There is no mode '{min(unknown)}'. Choose from {', '.join(get_args(ModeName))}.")
    by_load: dict[tuple[int, float], list[Case]] = {}
    for case in dict.fromkeys(minedraft_cases):
        by_load.setdefault((case.concurrency, case.request_rate), []).append(case)
    return [
        case
        for load, cases in by_load.items()
        for case in (*cases, *(Case(name, 0, *load, peer=True) for name in peers))
    ]
