#!/usr/bin/env python3
"""Measure a running server with NVIDIA's perf_analyzer, in tokens per second and time to first token.

perf_analyzer counts responses, and under speculation a response holds several tokens. So every
request asks for exactly --output-tokens, and the figures come from the profile export.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import Any

from minedraft.bench.report import table
from minedraft.bench.workload import BUILT_IN_PROMPTS
from minedraft.cli.common import positive_int
from minedraft.errors import MineDraftError
from minedraft.launch.installation import find_installation
from minedraft.prompt_files import read_prompts

# The tritonclient wheels up to 2.51 include a perf_analyzer that runs on glibc before 2.38. From 2.49 on, it exports
# uninitialised memory for outputs that a response omits, and truncates the export if that memory is a NaN.
PINNED_VERSION = "2.48.0"
PINNED_CLIENT = f"tritonclient=={PINNED_VERSION}"
# The shared libraries that this binary needs, and their file names in the nvidia-pytriton wheel.
LIBRARIES = {"libb64.so.0d": "libb64-*", "libcudart.so.12": "libcudart-*"}


def is_runnable(binary: str | Path, environment: dict[str, str]) -> bool:
    try:
        result = subprocess.run([binary, "--version"], env=environment, capture_output=True, text=True, check=False)
    except OSError:
        return False
    return "Perf Analyzer Version" in result.stdout + result.stderr


def find_binary() -> tuple[str, dict[str, str]]:
    """Returns a perf_analyzer and its environment: the one on PATH if it works, or else a cached download."""
    environment = dict(os.environ)
    if (installed := shutil.which("perf_analyzer")) and is_runnable(installed, environment):
        return installed, environment
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "minedraft" / "perf_analyzer"
    binary = folder / f"perf_analyzer-{PINNED_VERSION}"
    if not binary.exists():
        fetch(binary)
    bundled = find_installation().binary.parents[3] / "nvidia_pytriton.libs"
    for name, pattern in LIBRARIES.items():
        if not (folder / name).exists():
            shutil.copy(next(bundled.glob(pattern)), folder / name)
    environment["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, [str(folder), environment.get("LD_LIBRARY_PATH")]))
    if not is_runnable(binary, environment):
        raise MineDraftError(f"{binary} does not run here. Put a working perf_analyzer on PATH.")
    return str(binary), environment


def fetch(binary: Path) -> None:
    """Extracts perf_analyzer from the pinned tritonclient wheel, to the path `binary`."""
    print(f"fetching perf_analyzer from {PINNED_CLIENT}", file=sys.stderr)
    binary.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=binary.parent) as scratch:
        command = [
            sys.executable,
            "-m",
            "pip",
            "download",
            "--no-deps",
            "--only-binary=:all:",
            "-d",
            scratch,
            PINNED_CLIENT,
        ]
        if (result := subprocess.run(command, capture_output=True, text=True, check=False)).returncode:
            raise MineDraftError(f"pip could not download {PINNED_CLIENT}: {result.stderr.strip().splitlines()[-1]}")
        with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
            members = [member for member in wheel.infolist() if member.filename.endswith("/perf_analyzer")]
            if not members:
                raise MineDraftError(f"{PINNED_CLIENT} has no perf_analyzer for this platform. Put one on PATH.")
            extracted = Path(wheel.extract(max(members, key=lambda member: member.file_size), scratch))
        extracted.chmod(0o755)
        extracted.replace(binary)


def measure(model: str, arguments: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    """Runs perf_analyzer against one Triton model, and returns its figures."""
    streaming = model == "orchestrator"
    parameters = json.dumps(
        {"max_tokens": arguments.output_tokens, "ignore_eos": True, "temperature": arguments.temperature}
    )
    data = []
    for record in read_prompts(arguments.prompts):
        prompt = (
            {"text_input": [record.prompt]}
            if isinstance(record.prompt, str)
            else {"messages": [json.dumps(record.prompt)]}
        )
        data.append(
            {**prompt, "stream": [streaming], "exclude_input_in_output": [True], "sampling_parameters": [parameters]}
        )
    inputs, export = scratch / f"{model}-inputs.json", scratch / f"{model}.json"
    inputs.write_text(json.dumps({"data": data}))
    binary, environment = find_binary()
    transport = (
        ["-i", "grpc", "-u", arguments.grpc, "--async", "--streaming"]
        if streaming
        else ["-i", "http", "-u", arguments.http]
    )
    load = [
        "--concurrency-range",
        str(arguments.concurrency),
        "--request-count",
        str(arguments.requests or 4 * arguments.concurrency),
    ]
    command = [
        binary,
        "-m",
        model,
        *transport,
        *load,
        "--input-data",
        str(inputs),
        "--profile-export-file",
        str(export),
    ]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if result.returncode or not export.exists():
        raise MineDraftError(f"perf_analyzer failed on {model}: {(result.stderr or result.stdout).strip()[-600:]}")
    try:
        profile = json.loads(export.read_text(errors="replace"), strict=False)
    except json.JSONDecodeError:
        raise MineDraftError(
            f"{binary} left its export for {model} unfinished, as 2.49 to 2.51 do now and then. "
            f"Run this again, or take that binary off PATH to use {PINNED_VERSION}."
        ) from None
    return summarize(model, profile, arguments.output_tokens)


def summarize(model: str, export: dict[str, Any], output_tokens: int) -> dict[str, Any]:
    """Computes throughput and median latencies from perf_analyzer's profile export."""
    requests = export["experiments"][0]["requests"]
    sent = [request["timestamp"] / 1e9 for request in requests]
    first, last = ([request["response_timestamps"][index] / 1e9 for request in requests] for index in (0, -1))
    return {
        "model": model,
        "requests": len(requests),
        "tokens_per_second": len(requests) * output_tokens / (max(last) - min(sent)),
        # oneshot sends a single response, so there this equals the latency.
        "first_token_seconds": statistics.median(end - start for start, end in zip(sent, first, strict=True)),
        "latency_seconds": statistics.median(end - start for start, end in zip(sent, last, strict=True)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument(
        "--model",
        choices=("orchestrator", "oneshot", "both"),
        default="both",
        help="orchestrator streams over gRPC; oneshot uses HTTP",
    )
    parser.add_argument("--grpc", default="127.0.0.1:8001", metavar="HOST:PORT", help="the server's gRPC address")
    parser.add_argument("--http", default="127.0.0.1:8000", metavar="HOST:PORT", help="the server's HTTP address")
    parser.add_argument("--prompts", default=BUILT_IN_PROMPTS, metavar="FILE", help="text or JSON Lines")
    parser.add_argument("--concurrency", type=positive_int, default=4, help="concurrent requests")
    parser.add_argument("--requests", type=positive_int, help="total requests; four times the concurrency if not given")
    parser.add_argument("--output-tokens", type=positive_int, default=64, help="output tokens per request")
    parser.add_argument("--temperature", type=float, default=0.0, help="0 is greedy")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    arguments = parser.parse_args()
    try:
        with tempfile.TemporaryDirectory() as scratch:
            models = ("orchestrator", "oneshot") if arguments.model == "both" else (arguments.model,)
            results = [measure(model, arguments, Path(scratch)) for model in models]
    except MineDraftError as error:
        sys.exit(f"perf_analyzer.py: {error}")
    rows = [[f"{value:.2f}" if isinstance(value, float) else str(value) for value in each.values()] for each in results]
    print(
        json.dumps(results)
        if arguments.json
        else table(("model", "requests", "tokens/s", "first token s", "latency s"), rows)
    )


if __name__ == "__main__":
    main()
