"""What the subcommands share: progress messages, argparse types and a few flags."""

import argparse
import contextlib
import json
import os
import re
import sys
from collections.abc import Callable
from decimal import Decimal
from typing import Any, TypeVar

from minedraft.settings import DEFAULT_TRITON_MODEL_NAME

Item = TypeVar("Item")


def report(message: str) -> None:
    """Prints a progress message on standard error. Standard output is only for a command's result."""
    print(message, file=sys.stderr, flush=True)


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("expected a JSON object")
    return value


def positive_int(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not '{text}'")
    return int(text)


def size(text: str) -> int:
    """A whole number above 0, with vLLM's suffixes: 8k is 8000, 25.6k is 25600 and 8K is 8192."""
    if match := re.fullmatch(r"(\d+)([KMG])", text):
        text = str(int(match[1]) * 1024 ** ("KMG".index(match[2]) + 1))
    elif match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmg])", text):
        text = str(int(Decimal(match[1]) * 1000 ** ("kmg".index(match[2]) + 1)))
    return positive_int(text)


def positive_float(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < float("inf"):
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a number above 0, not '{text}'")


def list_of(kind: Callable[[str], Item]) -> Callable[[str], list[Item]]:
    """An argparse type for comma-separated values of type `kind`."""
    return lambda text: [kind(part.strip()) for part in text.split(",")]


def add_api_key_argument(parser: argparse.ArgumentParser, help_text: str, *, several: bool = False) -> None:
    parser.add_argument(
        "--api-key",
        nargs="+" if several else None,
        default=os.environ.get("MINEDRAFT_API_KEY") or None,
        metavar="KEY",
        help=f"{help_text} (default: $MINEDRAFT_API_KEY)",
    )


def add_triton_model_name_argument(parser: argparse.ArgumentParser, help_text: str) -> None:
    parser.add_argument("--triton-model-name", metavar="NAME", help=f"{help_text} (default: orchestrator)")


def triton_model_name(arguments: argparse.Namespace) -> str:
    return arguments.triton_model_name or DEFAULT_TRITON_MODEL_NAME


def as_list(value: str | list[str] | None) -> list[str]:
    """The values of a flag that takes several, and whose default is one or none."""
    return [value] if isinstance(value, str) else value or []


def add_shutdown_timeout_argument(parser: argparse.ArgumentParser) -> None:
    help_text = "how long open requests may run after SIGTERM (default: %(default)s)"
    parser.add_argument("--shutdown-timeout", type=positive_float, default=30, metavar="SECONDS", help=help_text)
