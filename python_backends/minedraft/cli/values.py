"""Parsers for the values of flags, and flags that unlike commands share."""

import argparse
import contextlib
import json
import os
from collections.abc import Callable
from typing import Any, TypeVar

Item = TypeVar("Item")


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("expected a JSON object")
    return value


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not '{text}'")
    return int(text)


def positive_number(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < float("inf"):
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a number above 0, not '{text}'")


def list_of(kind: Callable[[str], Item]) -> Callable[[str], list[Item]]:
    return lambda text: [kind(part.strip()) for part in text.split(",")]


def add_api_key_argument(parser: argparse.ArgumentParser, meaning: str) -> None:
    default = os.environ.get("MINEDRAFT_API_KEY") or None
    parser.add_argument("--api-key", default=default, metavar="KEY", help=f"{meaning} (default: $MINEDRAFT_API_KEY)")


def add_grace_argument(parser: argparse.ArgumentParser) -> None:
    meaning = "that open requests get after SIGTERM (default: %(default)s)"
    parser.add_argument("--shutdown-timeout", type=positive_number, default=30, metavar="SECONDS", help=meaning)
