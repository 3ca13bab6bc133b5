#!/usr/bin/env python3
"""Time `minedraft serve` with an empty cache of quantised weights, and again with the cache that it wrote.

A start lasts from the command until its "Ready" line. Other arguments go to `serve`, for example: -q int4
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from minedraft.bench.report import median_and_range, table
from minedraft.launch.start_monitor import model_processes
from minedraft.runtime.backends.cpu.quant_cache import FOLDER_VARIABLE

FREE_PORTS = ("--http-port=0", "--grpc-port=0", "--metrics-port=0")


class Start(NamedTuple):
    seconds: float
    peak_bytes: int  # the verifier's resident memory


def start(flags: list[str], cache: str) -> Start:
    command = [sys.executable, "-m", "minedraft", "serve", *FREE_PORTS, *flags]
    environment, began = {**os.environ, FOLDER_VARIABLE: cache}, time.perf_counter()
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as serve:
        try:
            assert serve.stdout
            if not serve.stdout.readline().startswith("Ready"):
                raise SystemExit("The server did not start.")
            seconds = time.perf_counter() - began
            verifier = model_processes(psutil.Process(serve.pid).children(recursive=True))["verifier"]
            (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{verifier.pid}/status").read_text())
            return Start(seconds, int(kibibytes) * 1024)
        finally:
            serve.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--pairs", type=int, default=5, help="of a first and a second start (default: %(default)s)")
    arguments, flags = parser.parse_known_args()
    start(flags, "")  # downloads the models, compiles the kernels and fills the page cache
    pairs = []
    for _ in range(arguments.pairs):
        with tempfile.TemporaryDirectory() as cache:
            pairs.append((start(flags, cache), start(flags, cache)))
    rows = [
        [
            name,
            median_and_range([each.seconds for each in starts], 1),
            median_and_range([each.peak_bytes / 1e9 for each in starts], 2),
        ]
        for name, starts in zip(("first", "second"), zip(*pairs, strict=True), strict=True)
    ]
    print(table(["Start", "Seconds", "Verifier's peak, GB"], rows))
    print("Second over first:", median_and_range([second.seconds / first.seconds for first, second in pairs], 2))


if __name__ == "__main__":
    main()
