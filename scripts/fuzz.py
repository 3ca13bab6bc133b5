#!/usr/bin/env python3
"""Fuzz the parsers: files of prompts, request parameters, worker messages, tool calls and reasoning.

The targets are in tests/support/fuzz_*.py. A failure prints its input, and the --seed that repeats it.
"""

import argparse
import faulthandler
import importlib
import signal
import sys
import time
from pathlib import Path

_EXAMPLES = 200  # for each seed


def main() -> None:
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    fuzzing = importlib.import_module("support.fuzzing")
    targets = fuzzing.targets()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="TARGET", help=f"some of {', '.join(targets)} (default: all)")
    parser.add_argument("--seconds", type=float, default=600, help="CPU time for each target (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=1, help="the first seed (default: %(default)s)")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(targets):
        parser.error(f"there is no target '{min(unknown)}'")
    faulthandler.enable()  # for a crash in the native kernels
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for name in arguments.names or targets:
        started, seed, executions = time.process_time(), arguments.seed, 0
        outcome = "stopped after"
        try:
            while time.process_time() - started < arguments.seconds:
                executions += fuzzing.run(targets[name], _EXAMPLES, seed)
                seed += 1
            outcome = "passed"
        finally:
            seconds = time.process_time() - started
            print(f"{name}: {outcome} {executions} executions in {seconds:.0f} s of CPU; go on with --seed {seed}")


if __name__ == "__main__":
    main()
