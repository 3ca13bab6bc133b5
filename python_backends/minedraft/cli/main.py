"""The entry point: parses the command line, runs a subcommand, and prints errors without a traceback."""

import argparse
import contextlib
import os
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version

from minedraft.cli import bench, chat, check, export, gateway, generate, health, plan, quality, serve, train_head
from minedraft.cli.parser import CommandParser
from minedraft.errors import MineDraftError
from minedraft_client import ClientError

_COMMANDS = {
    "serve": serve,
    "check": check,
    "gateway": gateway,
    "health": health,
    "generate": generate,
    "chat": chat,
    "export": export,
    "bench": bench,
    "plan": plan,
    "quality": quality,
    "train-head": train_head,
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="minedraft", description="Batch parallel speculative decoding on Triton Inference Server."
    )
    parser.add_argument("--version", action="version", version=version("minedraft-triton"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND", parser_class=CommandParser)
    for name, module in _COMMANDS.items():
        # Abbreviations are off, because a flag added later could make one in a user's script ambiguous.
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    # Every termination signal raises KeyboardInterrupt, so that a server that this command started is stopped too.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores SIGHUP
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    try:
        status = int(arguments.run(arguments) or 0)
        sys.stdout.flush()
        return status
    except (MineDraftError, ClientError) as error:
        print(f"minedraft: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:  # as when standard output is a full disk
        place = f" '{error.filename}'" if error.filename else ""
        print(f"minedraft: {error.strerror or error}{place}.", file=sys.stderr)
        with contextlib.suppress(OSError):
            sys.stdout.flush()
            return 1
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python would flush it again at exit
        return 1
