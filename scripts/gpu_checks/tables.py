"""Formats a report as Markdown tables, which go into the docs as they are."""

import operator
from collections import defaultdict
from collections.abc import Callable
from functools import partial

from gpu_checks.report import PartResult, Report
from minedraft.bench.report import table

_COMPARISONS = {"≥": operator.ge, "≤": operator.le, ">": operator.gt, "<": operator.lt}
_ONE, _FULL = "one request", "full batch"


def format_report(report: Report) -> str:
    machine = report.machine
    gpus = f"{len(machine.gpus)} x {machine.gpus[0]}, MPS {'on' if machine.mps else 'off'}" if machine.gpus else None
    versions = ", ".join(f"{name} {version}" for name, version in machine.versions.items())
    statuses = ([name, part.status, f"{part.seconds:.0f}", _tests(part)] for name, part in report.parts.items())
    sections = [
        f"{gpus or 'A rehearsal without a GPU, so no figure means anything'}; {machine.cpu}.\n"
        f"{versions}; {machine.tritonserver_path or 'the bundled tritonserver'}.\nModels: {report.models}.",
    ]
    for name, part in report.parts.items():
        if tables := _figure_tables(part):
            sections += [f"### {name}", *tables]
    sections += ["### Summary", table(("part", "result", "seconds", "tests"), statuses)]
    if "speed" in report.parts:
        rows = (row if machine.gpus else [*row[:3], ""] for row in target_rows(report))
        sections.append(table(("measure", "target on an H100", "measured", "result"), rows))
    failures = (
        f"- {name}, {what}: {text.strip().splitlines()[-1][:200]}"
        for name, part in report.parts.items()
        for what, text in list(part.errors.items())[:10]
    )
    return "\n\n".join(filter(None, [*sections, "\n".join(failures)]))


def target_rows(report: Report) -> list[list[str]]:
    """One row for each target, and for each cost of a default that has no target."""

    def figure(part: str, measurement: str, name: str) -> float:
        return report.parts[part].figures[measurement][name]

    def step(load: str, part: str = "speed") -> float:
        return figure(part, f"plain, {load}", "ms_per_step")

    def eagle_round(load: str, part: str = "speed") -> float:
        return figure(part, f"EAGLE-3, {load}", "ms_per_round")

    def prefill(part: str = "speed") -> float:
        return figure(part, "prefill", "share_of_limit")

    def idle() -> float:
        return max(value for name, value in report.parts["speed"].figures[f"plain, {_FULL}"].items() if "idle" in name)

    def for_both_loads(measure: str, target: str, value: Callable[[str], float]) -> list[list[str]]:
        return [_row(f"{measure}, {load}", target, partial(value, load)) for load in (_ONE, _FULL)]

    return [
        *for_both_loads(
            "`plain` over the bandwidth limit",
            "≥ 0.75",
            lambda load: figure("speed", f"plain, {load}", "share_of_limit"),
        ),
        *for_both_loads(
            "`plain` over compiled transformers",
            "> 1",
            lambda load: figure("baseline", load, "ms_per_step") / step(load),
        ),
        _row("prefill over the cuBLAS rate", "≥ 0.7", prefill),
        _row(f"the GPU's idle share in `plain`, {_FULL}", "< 0.05", idle),
        _row(f"an EAGLE-3 round in plain steps, {_ONE}", "≤ 1.35", lambda: eagle_round(_ONE) / step(_ONE)),
        *for_both_loads(
            "a step's time over that without the same bits", "", lambda load: step(load) / step(load, "options")
        ),
        _row("prefill's time over that without the same bits", "", lambda: prefill("options") / prefill()),
        *for_both_loads(
            "a round's time over that with host transport",
            "",
            lambda load: eagle_round(load) / eagle_round(load, "options"),
        ),
    ]


def _row(measure: str, target: str, value: Callable[[], float]) -> list[str]:
    try:
        measured = value()
    except KeyError:
        return [measure, target, "", "not measured"]
    if not target:
        return [measure, target, f"{measured:.3f}", ""]
    sign, bound = target.split()
    return [measure, target, f"{measured:.3f}", "met" if _COMPARISONS[sign](measured, float(bound)) else "MISSED"]


def _tests(part: PartResult) -> str:
    return ", ".join(f"{count:.0f} {outcome}" for outcome, count in part.figures.get("tests", {}).items() if count)


def _figure_tables(part: PartResult) -> list[str]:
    """One table for each set of measurements that have the same figures."""
    rows = defaultdict(list)
    for name, figures in part.figures.items():
        if name != "tests":
            cells = (f"{value:.0f}" if value >= 100 else f"{value:.3g}" for value in figures.values())
            rows[tuple(figures)].append([name, *cells])
    return [table(("", *(name.replace("_", " ") for name in names)), own) for names, own in rows.items()]
