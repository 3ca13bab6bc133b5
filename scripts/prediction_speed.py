#!/usr/bin/env python3
"""Time the rewriting of a 40-line file with no prediction, with the old file as one, and with useless ones.

Start the server with `minedraft serve --mode plain`. Every time includes the prefill, as each run has its own salt.
"""

import argparse
import difflib
import secrets
import statistics
import sys
import time

from minedraft.bench.report import table
from minedraft_client import Client, Completion

# The file and the request are model-written.
OLD_FILE = '''\
import json


class Inventory:
    """Counts the items in a shop."""

    def __init__(self):
        self.counts = {}

    def add(self, name, count):
        self.counts[name] = self.get(name) + count

    def remove(self, name, count):
        if self.get(name) < count:
            raise ValueError("not enough in stock")
        self.counts[name] -= count

    def get(self, name):
        return self.counts.get(name, 0)

    def total(self):
        return sum(self.counts.values())

    def save(self, path):
        with open(path, "w") as file:
            json.dump(self.counts, file)


def restock(shop, names):
    for name in names:
        if shop.get(name) < 5:
            shop.add(name, 20)


def main():
    shop = Inventory()
    restock(shop, ["tea", "rice", "salt"])
    shop.remove("tea", 2)
    restock(shop, ["tea", "flour"])
    shop.save("stock.json")
'''
REQUEST = f"```python\n{OLD_FILE}```\n\nRename the function `restock` to `order_more`. Reply with the whole file only."
# Code in the same style, so that it has many short matches that lead nowhere.
OTHER_CODE = '''\
import math


class Circle:
    """A shape in the plane."""

    def __init__(self, radius):
        self.radius = radius

    def area(self):
        return math.pi * self.radius**2

    def scale(self, factor):
        if factor < 0:
            raise TypeError("a factor must be positive")
        self.radius *= factor


def largest(circles):
    for circle in sorted(circles, key=Circle.area):
        print(circle.radius, circle.area())
'''
PROSE = "Rain fell on the harbour all night, and by morning every boat had been pulled up onto the stones. " * 10


def run(client: Client, prediction: str | None, flags: argparse.Namespace) -> tuple[float, Completion]:
    started = time.perf_counter()
    answer = client.chat(
        [{"role": "user", "content": REQUEST}],
        prediction=prediction,
        temperature=flags.temperature,
        seed=0,
        max_tokens=flags.max_tokens,
        cache_salt=secrets.token_hex(),
    )
    return time.perf_counter() - started, answer


def count_edits(answer: str) -> int:
    """Counts the runs of lines in which the answer's code differs from the old file."""
    code = answer.partition("```python\n")[2].partition("```")[0] or answer
    changes = difflib.SequenceMatcher(None, OLD_FILE.splitlines(), code.splitlines()).get_opcodes()
    return sum(kind != "equal" for kind, *_ in changes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="grpc://127.0.0.1:8001")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--max-tokens", type=int, default=400)
    parser.add_argument("--temperature", type=float, default=0.0, help="above 0, every run has the same seed")
    flags = parser.parse_args()
    predictions = {"none": None, "the old file": OLD_FILE, "other code": OTHER_CODE, "prose": PROSE}
    runs: dict[str, list[tuple[float, Completion]]] = {name: [] for name in predictions}
    with Client(flags.url) as client:
        for repeat in range(flags.repeats):
            for name in list(predictions)[:: -1 if repeat % 2 else 1]:
                runs[name].append(run(client, predictions[name], flags))
                print(f"{name}: {runs[name][-1][0]:.1f} s", file=sys.stderr)
    plain = runs["none"][0][1]
    if any(answer.token_ids != plain.token_ids for each in runs.values() for _, answer in each):
        raise SystemExit("A prediction changed the output.")
    print(f"{plain.prompt_tokens} prompt tokens, {plain.output_tokens} output tokens, {count_edits(plain.text)} edits")
    rows, baseline = [], statistics.median(seconds for seconds, _ in runs["none"])
    for name, each in runs.items():
        times, last = sorted(seconds for seconds, _ in each), each[-1][1]
        median = statistics.median(times)
        counts = last.accepted_tokens, last.draft_tokens - last.accepted_tokens
        rows.append(
            [name, f"{median:.1f} ({times[0]:.1f}-{times[-1]:.1f})", f"{baseline / median:.2f}", *map(str, counts)]
        )
    print(table(("prediction", "seconds", "speed-up", "accepted", "rejected"), rows))


if __name__ == "__main__":
    main()
