"""Measure each mode through a real server, beside other servers if you like."""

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
from minedraft.cli.deployment import add_deployment_arguments, add_tritonserver_argument, deployment_from
from minedraft.cli.progress import report
from minedraft.cli.values import list_of, positive, positive_number
from minedraft.errors import MineDraftError
from minedraft.launch.addresses import Addresses
from minedraft.launch.server import running_server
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
        help=f"default: {','.join(_DEFAULT_MODES)}",
    )
    add(
        "--num-speculative-tokens",
        "-k",
        dest="ks",
        type=list_of(positive),
        metavar="KS",
        help="auto takes the largest as its ceiling",
    )
    add("--concurrency", type=list_of(positive), metavar="NS", help="requests in a closed loop (default: 4)")
    add("--request-rate", type=list_of(positive_number), default=[], metavar="RATES", help="Poisson arrivals a second")
    add("--cases", type=list_of(str), metavar="MODE:K@N", help="exactly these, in place of every combination")
    add(
        "--peer", action="append", default=[], metavar="[NAME=]URL", help="an OpenAI-compatible server; may be repeated"
    )
    add("--repeats", type=positive, default=3, metavar="N", help="default: %(default)s")

    add = parser.add_argument_group("workload").add_argument
    add(
        "--dataset",
        default="built-in",
        metavar="FILE",
        help="Spec-Bench, ShareGPT, JSON Lines or text (default: built-in prompts)",
    )
    add("--num-prompts", type=positive, metavar="N", help="in each run (default: twice the concurrency, at least 4)")
    add("--min-prompt-tokens", type=positive, default=1, metavar="N")
    add("--max-prompt-tokens", type=positive, metavar="N")
    add("--output-tokens", type=positive, default=64, metavar="N", help="default: %(default)s")
    add("--temperature", type=float, default=0.0)
    add("--seed", type=int, default=0, help="for the prompts' order, the arrivals and sampling")

    add = parser.add_argument_group("output").add_argument
    add("--json", type=Path, metavar="FILE", help="every run, and a cost profile for `minedraft plan`")
    add("--chart", type=Path, metavar="PNG")
    add("--timeline", type=Path, metavar="PNG", help="drafter, verifier and orchestrator over time")
    add("--trace", type=Path, metavar="FILE", help="the same for ui.perfetto.dev")
    add_deployment_arguments(parser, with_plan=False)
    add_tritonserver_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    _check_files(arguments)
    peers = {(name or url): url for name, _, url in (peer.rpartition("=") for peer in arguments.peer)}
    cases = _cases(arguments, list(peers))
    own = [case for case in cases if not case.peer]
    modes = {case.mode for case in own}
    deployment = deployment_from(
        arguments,
        placed_as="parallel" if modes <= {"parallel", "ahead"} else "auto",
        mode="plain" if modes == {"plain"} else next(case.mode for case in own if case.mode != "plain"),
        num_speculative_tokens=max(case.k for case in own),
        max_num_seqs=arguments.max_num_seqs or max(EngineSettings().max_num_seqs, *(case.concurrency for case in own)),
        enable_prefix_caching=bool(arguments.enable_prefix_caching),  # or each repeat would find the last one's prompts
        bench_controls=True,
        max_queued_requests=sys.maxsize,  # the load is the user's own, and a refusal would end the run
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
        arguments.json.write_bytes(msgspec.json.format(msgspec.json.encode(results)))
    if arguments.trace:
        write_trace(benchmark.timelines, arguments.trace)
    if arguments.chart or arguments.timeline:
        from minedraft.bench import pictures

        if arguments.chart:
            pictures.draw_chart(results, arguments.chart)
        if arguments.timeline:
            pictures.draw_timeline(benchmark.timelines, arguments.timeline)


def _check_files(arguments: argparse.Namespace) -> None:
    """Now, rather than after the measurements."""
    if arguments.dataset != "built-in":
        read_prompts(arguments.dataset)
    for path in filter(None, (arguments.json, arguments.trace, arguments.chart, arguments.timeline)):
        if not path.parent.is_dir() or path.is_dir():
            raise MineDraftError(f"Cannot write '{path}': it must be a file in a folder that exists.")
    for path in filter(None, (arguments.chart, arguments.timeline)):
        if path.suffix not in (".png", ".svg", ".pdf"):
            raise MineDraftError(f"Cannot draw '{path}': its name must end in .png, .svg or .pdf.")
        if importlib.util.find_spec("matplotlib") is None:
            raise MineDraftError("Pictures need matplotlib. Run `pip install matplotlib`.")


def _cases(arguments: argparse.Namespace, peers: list[str]) -> list[Case]:
    ks = arguments.ks or [
        arguments.speculative_config.get("num_speculative_tokens") or EngineSettings().num_speculative_tokens
    ]
    if arguments.cases:
        own = [Case.parse(text, max(ks)) for text in arguments.cases]
    else:
        loads = [(count, 0.0) for count in arguments.concurrency or ([] if arguments.request_rate else [4])]
        loads += [(0, rate) for rate in arguments.request_rate]
        config = arguments.speculative_config
        named = arguments.draft_model or config.get("model") or config.get("method") not in (None, "draft_model")
        has_drafter = named or not arguments.model
        modes = arguments.modes or (_DEFAULT_MODES if has_drafter else ["plain"])
        own = [
            Case(mode, k, *load)
            for load in loads
            for mode in modes
            for k in {"plain": [0], "auto": [max(ks)]}.get(mode, ks)
        ]
    if unknown := {case.mode for case in own} - set(get_args(ModeName)):
        raise MineDraftError(f"There is no mode '{min(unknown)}'. Choose from {', '.join(get_args(ModeName))}.")
    by_load: dict[tuple[int, float], list[Case]] = {}
    for case in dict.fromkeys(own):
        by_load.setdefault((case.concurrency, case.request_rate), []).append(case)
    return [
        case
        for load, cases in by_load.items()
        for case in (*cases, *(Case(name, 0, *load, peer=True) for name in peers))
    ]
