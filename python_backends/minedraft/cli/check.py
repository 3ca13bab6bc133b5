"""Say whether a model and its drafter can be served, and in how much memory, without downloading their weights."""

import argparse
from collections.abc import Iterator
from typing import TYPE_CHECKING

import msgspec

from minedraft.cli import serve
from minedraft.cli.serving_flags import serving_deployment

if TYPE_CHECKING:
    from minedraft.launch.assessment import Assessment, WorkerAssessment


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    serve.add_arguments(parser)  # so that a whole command line can be checked by changing one word


def run(arguments: argparse.Namespace) -> None:
    from minedraft.launch.assessment import assess

    serve.apply_form(arguments)
    result = assess(serving_deployment(arguments))
    print(msgspec.json.encode(result).decode() if arguments.json else "\n".join(_lines(result)))


def _lines(result: "Assessment") -> Iterator[str]:
    yield f"{result.target.model} can be served{f', drafting with {result.method}' if result.method else ''}."
    for role, worker in (("Target", result.target), ("Drafter", result.drafter)):
        if worker:
            yield f"\n{role}: {worker.model}"
            yield from (f"  {label:<10}{text}" for label, text in _rows(worker))
    yield ""
    if not result.tokenizer_checked:
        yield "The folder has only configs, so no tokenizer was checked."
    yield f"It would not start here. {result.problem_here}" if result.problem_here else "It fits here."


def _rows(worker: "WorkerAssessment") -> Iterator[tuple[str, str]]:
    each_rank = f" on each of {worker.ranks} ranks" if worker.ranks > 1 else ""
    windows = worker.kv_bytes_by_window
    growing = worker.kv_bytes_per_token - sum(windows.values())
    whole = growing * worker.context + sum(window * size for window, size in windows.items())
    per_token = [f"{_bytes(growing)} for each token"] * bool(growing)
    per_token += (f"{_bytes(size)} for each of the last {window:,} tokens" for window, size in windows.items())
    yield "model", f"{worker.family}, {_scaled(worker.parameters, ('', 'k', 'M', 'B', 'T'))} parameters"
    yield "path", f"{worker.path} on {worker.device}, {worker.kernels}"
    yield "weights", f"{_bytes(worker.weight_bytes)}{each_rank}, in {worker.precision}"
    yield "KV cache", " and ".join(per_token) + each_rank
    if worker.state_bytes_per_sequence:
        yield "state", f"{_bytes(worker.state_bytes_per_sequence)} for each sequence{each_rank}"
    yield "context", f"{worker.context:,} tokens, which take {_bytes(whole)}{each_rank}"


def _bytes(count: int) -> str:
    return _scaled(count, (" B", " kB", " MB", " GB", " TB"))


def _scaled(count: int, units: tuple[str, ...]) -> str:
    power = min((len(str(count)) - 1) // 3, len(units) - 1)
    return f"{count / 1000**power:.1f}{units[power]}" if power else f"{count}{units[0]}"
