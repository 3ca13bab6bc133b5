"""Draws the throughput chart and the timeline. Needs matplotlib, from the `charts` extra."""

import statistics
from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from minedraft.bench.results import Results
from minedraft.bench.timeline import LANES, intervals
from minedraft.bench.workload import Case
from minedraft.engine.metrics.recorder import StepTiming

_COLOURS = {"all requests": "#5b8e7d", "batch 0": "#2f6db5", "batch 1": "#e8983e", "with prefill": "#b0b0b0"}
_STEPS_SHOWN = 14


def draw_chart(results: Results, path: Path) -> None:
    """Draws each case's median throughput as a bar, with the range of its runs."""
    engines = list(dict.fromkeys(result.case.engine for result in results.cases))
    loads = list(dict.fromkeys(result.case.load for result in results.cases))
    figure = Figure(figsize=(9, 4.2), layout="constrained")
    axes = figure.subplots()
    width = 0.8 / len(engines)
    for index, engine in enumerate(engines):
        engine_results = [result for result in results.cases if result.case.engine == engine]
        medians = [result.throughput for result in engine_results]
        spread = [
            [abs(edge(run.throughput for run in result.runs) - result.throughput) for result in engine_results]
            for edge in (min, max)
        ]
        positions = [loads.index(result.case.load) + (index + 0.5) * width - 0.4 for result in engine_results]
        bars = axes.bar(positions, medians, width * 0.9, yerr=spread, label=engine, error_kw={"elinewidth": 0.8})
        axes.bar_label(bars, fmt="%.1f", fontsize=8, padding=2)
    axes.set_xticks(range(len(loads)), loads)
    axes.set(xlabel="concurrent requests, or arrivals a second", ylabel="output tokens a second (median and range)")
    axes.set_title(f"{results.profile.verifier.name}, {results.machine}", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=130)


def draw_timeline(timelines: Mapping[Case, list[StepTiming]], path: Path) -> None:
    """Draws when each model is busy, with one panel for each case and the same time span in every panel."""
    stretches = {case: _longest_steady_stretch(steps) for case, steps in timelines.items()}
    seconds = _STEPS_SHOWN * max(
        statistics.mean(step.ended - step.started for step in steps) for steps in stretches.values()
    )
    figure = Figure(figsize=(9, 0.7 + 1.5 * len(stretches)), layout="constrained")
    panels = figure.subplots(len(stretches), sharex=True, squeeze=False)[:, 0]
    used = set()
    for axes, (case, stretch) in zip(panels, stretches.items(), strict=True):
        origin = stretch[0].started
        for each in intervals([step for step in timelines[case] if 0 <= step.started - origin < seconds]):
            used.add(each.label)
            colour = _COLOURS.get(each.label, "black")
            edge = "black" if each.lane == "orchestrator" else "white"
            axes.barh(
                LANES.index(each.lane),
                each.end - each.start,
                0.7,
                each.start - origin,
                color=colour,
                edgecolor=edge,
                linewidth=0.6,
            )
        axes.set_yticks(range(len(LANES)), LANES)
        axes.set(xlim=(0, seconds), ylim=(len(LANES) - 0.5, -0.5))
        axes.set_title(f"{case.engine}, {case.load} requests", loc="left", fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlabel("seconds")
    handles = [Patch(color=colour, label=label) for label, colour in _COLOURS.items() if label in used]
    figure.legend(handles=handles, loc="outside upper right", ncols=len(handles), frameon=False)
    figure.savefig(path, dpi=130)


def _longest_steady_stretch(steps: list[StepTiming]) -> list[StepTiming]:
    """The longest run of consecutive steps at peak load without prefill, or all steps if there is none."""
    full = max(step.running for step in steps)
    stretches: list[list[StepTiming]] = [[]]
    for step in steps:
        if step.prefill or step.running < full:
            stretches.append([])
        else:
            stretches[-1].append(step)
    return max(stretches, key=len) or steps
