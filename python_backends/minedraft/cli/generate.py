"""Generate text for a prompt, or for a file of prompts."""

import argparse
import io
import sys
from pathlib import Path

from minedraft.cli.client import (
    add_client_arguments,
    connected,
    has_chat_template,
    parameters_from,
    prompt_from,
    stream_to_terminal,
)
from minedraft.cli.common import positive_int, report
from minedraft.errors import MineDraftError
from minedraft.output_files import check_outputs, replacing
from minedraft.prompt_files import read_prompts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("prompt", nargs="?", help="the prompt")
    source.add_argument(
        "--file", "-f", help="a file of prompts: one on each line, CSV or JSON Lines; - is standard input"
    )
    parser.add_argument(
        "--output", "-o", metavar="FILE", help="with --file, the JSON Lines file to write (default: standard output)"
    )
    parser.add_argument(
        "--concurrency",
        type=positive_int,
        default=16,
        metavar="N",
        help="with --file, the number of concurrent requests (default: %(default)s)",
    )
    parser.add_argument("--raw", action="store_true", help="continue the text, without the chat template")
    add_client_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.output and not arguments.file:
        raise MineDraftError("--output goes with --file.")
    if not arguments.file and not (arguments.prompt or "").strip():
        raise MineDraftError("The prompt is empty.")
    if arguments.file:
        return _answer_file(arguments)
    with connected(arguments) as client:
        arguments.raw = arguments.raw or not has_chat_template(client)
        prompt = prompt_from(arguments.prompt, arguments)
        report(stream_to_terminal(client, prompt, parameters_from(vars(arguments)))[1])
    return 0


def _answer_file(arguments: argparse.Namespace) -> int:
    from minedraft.cli.batch import answer_all, notes_on_keys  # imports llguidance

    path = Path(arguments.output) if arguments.output else None
    check_outputs([path] if path else [], arguments.file)
    records = read_prompts(arguments.file)
    for note in notes_on_keys(records):
        report(note)
    with connected(arguments) as client:
        arguments.raw = arguments.raw or not has_chat_template(client)
        if path is None:
            if isinstance(sys.stdout, io.TextIOWrapper):
                sys.stdout.reconfigure(encoding="utf-8")  # JSON Lines is UTF-8 in every locale
            return int(answer_all(client, records, arguments, sys.stdout) < len(records))
        with replacing(path, keep_partial=True) as written, written.open("w", encoding="utf-8") as output:
            answered = answer_all(client, records, arguments, output)
            if not answered and written != path:  # errors alone are no reason to replace earlier answers
                raise MineDraftError("No prompt was answered.")
    return int(answered < len(records))
