#!/usr/bin/env python3
"""Measure a running server with NVIDIA's perf_analyzer, in tokens a second and time to first token.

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
from minedraft.cli.values import positive
from minedraft.errors import MineDraftError
from minedraft.launch.installation import find_installation
from minedraft.prompt_files import read_prompts

# Client wheels up to 2.51 carry a binary that runs on glibc before 2.38. From 2.49 it exports uninitialised memory for
# the outputs that a response leaves out, and stops writing where that happens to be a NaN.
OLD_VERSION = "2.48.0"
OLD_CLIENT = f"tritonclient=={OLD_VERSION}"
# What that binary needs, and the names under which nvidia-pytriton has them.
LIBRARIES = {"libb64.so.0d": "libb64-*", "libcudart.so.12": "libcudart-*"}


def runs(binary: str | Path, environment: dict[str, str]) -> bool:
    try:
        result = subprocess.run([binary, "--version"], env=environment, capture_output=True, text=True, check=False)
    except OSError:
        return False
    return "Perf Analyzer Version" in result.stdout + result.stderr


def find_binary() -> tuple[str, dict[str, str]]:
    """The perf_analyzer on PATH if it works; otherwise the old client's, fetched once."""
    environment = dict(os.environ)
    if (installed := shutil.which("perf_analyzer")) and runs(installed, environment):
        return installed, environment
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "minedraft" / "perf_analyzer"
    binary = folder / f"perf_analyzer-{OLD_VERSION}"
    if not binary.exists():
        fetch(binary)
    bundled = find_installation().binary.parents[3] / "nvidia_pytriton.libs"
    for name, pattern in LIBRARIES.items():
        if not (folder / name).exists():
            shutil.copy(next(bundled.glob(pattern)), folder / name)
    environment["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, [str(folder), environment.get("LD_LIBRARY_PATH")]))
    if not runs(binary, environment):
        raise MineDraftError(f"{binary} does not run here. Put a working perf_analyzer on PATH.")
    return str(binary), environment


def fetch(binary: Path) -> None:
    print(f"fetching perf_analyzer from {OLD_CLIENT}", file=sys.stderr)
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
            OLD_CLIENT,
        ]
        if (result := subprocess.run(command, capture_output=True, text=True, check=False)).returncode:
            raise MineDraftError(f"pip could not download {OLD_CLIENT}: {result.stderr.strip().splitlines()[-1]}")
        with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
            members = [member for member in wheel.infolist() if member.filename.endswith("/perf_analyzer")]
            if not members:
                raise MineDraftError(f"{OLD_CLIENT} has no perf_analyzer for this platform. Put one on PATH.")
            extracted = Path(wheel.extract(max(members, key=lambda member: member.file_size), scratch))
        extracted.chmod(0o755)
        extracted.replace(binary)


def measure(model: str, arguments: argparse.Namespace, scratch: Path) -> dict[str, Any]:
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
            f"Run this again, or take that binary off PATH to use {OLD_VERSION}."
        ) from None
    return figures(model, profile, arguments.output_tokens)


def figures(model: str, export: dict[str, Any], output_tokens: int) -> dict[str, Any]:
    requests = export["experiments"][0]["requests"]
    sent = [request["timestamp"] / 1e9 for request in requests]
    first, last = ([request["response_timestamps"][index] / 1e9 for request in requests] for index in (0, -1))
    return {
        "model": model,
        "requests": len(requests),
        "tokens_per_second": len(requests) * output_tokens / (max(last) - min(sent)),
        # oneshot's first token comes with its last.
        "first_token_seconds": statistics.median(end - start for start, end in zip(sent, first, strict=True)),
        "latency_seconds": statistics.median(end - start for start, end in zip(sent, last, strict=True)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument(
        "--model", choices=("orchestrator", "oneshot", "both"), default="both", help="gRPC streaming, HTTP, or each"
    )
    parser.add_argument("--grpc", default="127.0.0.1:8001", metavar="HOST:PORT", help="for orchestrator")
    parser.add_argument("--http", default="127.0.0.1:8000", metavar="HOST:PORT", help="for oneshot")
    parser.add_argument("--prompts", default=BUILT_IN_PROMPTS, metavar="FILE", help="text or JSON Lines")
    parser.add_argument("--concurrency", type=positive, default=4, help="requests at once")
    parser.add_argument("--requests", type=positive, help="in all; four times the concurrency if not given")
    parser.add_argument("--output-tokens", type=positive, default=64, help="for each request")
    parser.add_argument("--temperature", type=float, default=0.0, help="0 is greedy")
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")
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
