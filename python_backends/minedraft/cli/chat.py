"""Chat with a model in the terminal."""

import argparse
import contextlib
import sys

from minedraft.cli.client import (
    add_client_arguments,
    connected,
    conversation,
    has_chat_template,
    parameters_from,
    stream_to_terminal,
)
from minedraft.cli.common import report
from minedraft.errors import MineDraftError
from minedraft_client import DeadlineExceededError, InvalidRequestError

add_arguments = add_client_arguments


def run(arguments: argparse.Namespace) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (importing it gives input() line editing and history)
    with connected(arguments) as client:
        if not has_chat_template(client):
            raise MineDraftError("This model has no chat template. Use `minedraft generate` to continue a text.")
        report("/clear starts again, /quit or Ctrl-D leaves, Ctrl-C stops an answer.")
        history = conversation(arguments.system)
        while (text := _read_line()) not in ("/quit", "/exit"):
            if text == "/clear":
                history = conversation(arguments.system)
            elif text:
                messages = [*history, *conversation(None, text)]
                try:
                    answer, speed = stream_to_terminal(client, messages, parameters_from(vars(arguments)))
                except KeyboardInterrupt:
                    report("[stopped; that turn is forgotten]")
                except (InvalidRequestError, DeadlineExceededError) as error:
                    report(f"[{error}; /clear starts again]")
                else:
                    history = [*messages, {"role": "assistant", "content": answer.text}]
                    report(speed)


def _read_line() -> str:
    try:
        return input("> " if sys.stdin.isatty() else "").strip()
    except EOFError:
        return "/quit"
