"""Parses the command line, and turns failures into one message."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version

from minedraft.cli import bench, chat, export, gateway, generate, health, plan, serve, train_head
from minedraft.errors import MineDraftError
from minedraft_client import ClientError

_COMMANDS = {
    "serve": serve,
    "gateway": gateway,
    "health": health,
    "generate": generate,
    "chat": chat,
    "export": export,
    "bench": bench,
    "plan": plan,
    "train-head": train_head,
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="minedraft", description="Batch parallel speculative decoding on Triton Inference Server."
    )
    parser.add_argument("--version", action="version", version=version("minedraft-triton"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        # No abbreviations: a new flag could make a script's one ambiguous.
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    # Every way of being told to stop unwinds like Ctrl-C, so that a server we started is stopped too.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    try:
        return int(arguments.run(arguments) or 0)
    except (MineDraftError, ClientError) as error:
        print(f"minedraft: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
