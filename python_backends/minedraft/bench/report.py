"""Formats benchmark results as tables."""

from collections.abc import Iterable, Sequence
from itertools import zip_longest

import numpy as np

from minedraft.bench.results import CaseResult, Results


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Formats a Markdown table, padded to line up in a terminal. Empty columns are left out."""
    columns = [column for column in zip(headings, *rows, strict=True) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    lines = [[cell.ljust(width) for cell, width in zip(row, widths, strict=True)] for row in zip(*columns, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def median_and_range(values: Sequence[float], digits: int) -> str:
    return f"{np.median(values):.{digits}f} ({min(values):.{digits}f}-{max(values):.{digits}f})"


def describe(results: Results) -> str:
    """Formats the setup, a table of client-side figures, and a table of server-side figures."""
    profile, workload = results.profile, results.workload
    runs = [run for result in results.cases for run in result.runs]
    prompt_tokens = sum(run.prompt_tokens for run in runs) / sum(run.requests for run in runs)
    workers = (("verifier", profile.verifier), ("drafter", profile.drafter))
    lines = [
        *(f"{role}: {worker.name} on {worker.device} ({worker.kernels})" for role, worker in workers if worker),
        f"{results.machine}; {workload.dataset} prompts of {prompt_tokens:.0f} tokens on average; "
        f"{workload.output_tokens} output tokens; temperature {workload.temperature:g}; "
        f"medians of {len(results.cases[0].runs)} interleaved runs",
        "",
        table(
            ("engine", "load", "tokens/s", "spread", "first token s", "ms/token", "latency s", "p99 s"),
            map(_client_row, results.cases),
        ),
    ]
    if minedraft_results := [result for result in results.cases if not result.case.peer]:
        headings = (
            "engine",
            "load",
            "verifier busy",
            "drafter busy",
            "tokens/round",
            "accepted by position",
            "step/slower",
            "loop ms",
            "peak GB",
        )
        lines += ["", table(headings, map(_server_row, minedraft_results))]
    return "\n".join(lines)


def _client_row(result: CaseResult) -> list[str]:
    rates = [run.throughput for run in result.runs]
    latencies = [value for run in result.runs for value in run.latencies]
    return [
        result.case.engine,
        result.case.load,
        f"{result.throughput:.1f}",
        f"{min(rates):.1f}-{max(rates):.1f}",
        f"{np.median([value for run in result.runs for value in run.first_token_times]):.2f}",
        f"{np.median([value for run in result.runs for value in run.token_times]) * 1e3:.0f}",
        f"{np.median(latencies):.1f}",
        f"{np.percentile(latencies, 99):.1f}",
    ]


def _server_row(result: CaseResult) -> list[str]:
    rounds = sum(run.verifications for run in result.runs)
    accepted = [sum(counts) for counts in zip_longest(*(run.accepted_by_position for run in result.runs), fillvalue=0)]
    ratio = result.median(lambda run: run.step_over_slower_worker)
    return [
        result.case.engine,
        result.case.load,
        f"{result.median(lambda run: run.verifier_busy):.2f}",
        f"{result.median(lambda run: run.drafter_busy):.2f}",
        f"{1 + sum(accepted) / rounds:.2f}" if rounds else "",
        " ".join(f"{count / rounds:.2f}" for count in accepted),
        f"{ratio:.3f}" if ratio else "",
        f"{(result.median(lambda run: run.orchestrator_seconds_per_step) or 0) * 1e3:.2f}",
        f"{max(sum(run.peak_memory.values()) for run in result.runs) / 1e9:.1f}",
    ]
