"""Finds and runs the fuzz targets, and has the mutations that they share.

Each fuzz_*.py here has `TARGETS`, which maps a name to a hypothesis strategy and a function of one drawn value. The
function raises unless the parser gives a right result or a clear error.
"""

import importlib
from pathlib import Path

from hypothesis import HealthCheck, Phase, given, seed, settings

NUMBERS = (0, 1, -1, 2, 3, 7, 255, 256, 257, 4096, 2**31 - 1, 2**31, 2**63 - 1, -(2**63), 2**64 - 1, 0.5, -0.0, 1e308)


def targets():
    modules = sorted(Path(__file__).parent.glob("fuzz_*.py"))
    return {
        name: target
        for module in modules
        for name, target in importlib.import_module(f"support.{module.stem}").TARGETS.items()
    }


def run(target, examples, seed_value):
    """Runs a target on values that depend only on the seed, and returns the number of executions."""
    (strategy, check), executions = target, []

    @seed(seed_value)
    @settings(
        max_examples=examples,
        derandomize=False,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(strategy)
    def execute(value):
        executions.append(None)
        check(value)

    execute()
    return len(executions)


def mutate_bytes(rng, data, pieces=()):
    """Makes a few edits: it cuts, repeats or overwrites a span, or inserts one of `pieces`."""
    for _ in range(rng.randint(1, 4)):
        start = rng.randint(0, len(data))
        end = min(len(data), start + rng.choice([0, 0, 1, 1, 2, 8, len(data)]))
        piece = rng.choice(pieces) * rng.choice([1, 1, 1, 2, 1200]) if pieces else b""
        data = data[:start] + rng.choice([b"", data[start:end] * 2, rng.randbytes(1), piece, piece]) + data[end:]
    return data


def mutate_value(rng, value, leaves):
    """Returns a copy of nested lists and dicts in which one part is dropped, repeated or replaced by a leaf."""
    if not (isinstance(value, list | dict) and value) or rng.random() < 0.05:
        nudge = type(value) is int and abs(value) < 2**62 and rng.random() < 0.5
        return value + rng.choice([-8, -2, -1, 1, 2, 8]) if nudge else rng.choice(leaves)
    copy = value.copy()
    key, edit = rng.choice(list(copy) if isinstance(copy, dict) else range(len(copy))), rng.random()
    if edit < 0.08:
        del copy[key]
    elif edit < 0.16 and isinstance(copy, list):
        copy.append(copy[key])
    else:
        copy[key] = mutate_value(rng, copy[key], leaves)
    return copy
