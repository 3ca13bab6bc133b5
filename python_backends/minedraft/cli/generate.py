"""Answer a prompt, or a file of prompts."""

import argparse
import contextlib
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import TextIO

from tqdm import tqdm

from minedraft.cli.answering import (
    add_answer_arguments,
    connected,
    conversation,
    has_chat_template,
    parameters_from,
    print_answer,
    summary,
)
from minedraft.cli.progress import report
from minedraft.cli.values import positive
from minedraft.errors import MineDraftError
from minedraft.prompt_files import PromptRecord, read_prompts
from minedraft_client import Client, ClientError, Completion, Prompt, UnavailableError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("prompt", nargs="?")
    source.add_argument("--file", "-f", help="prompts, one to a line or as JSON Lines; - is standard input")
    parser.add_argument(
        "--output", "-o", metavar="FILE", help="where --file's answers go, as JSON Lines (default: standard output)"
    )
    parser.add_argument(
        "--concurrency", type=positive, default=16, metavar="N", help="of --file's prompts (default: %(default)s)"
    )
    parser.add_argument("--raw", action="store_true", help="continue the text, without the chat template")
    add_answer_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.output and not arguments.file:
        raise MineDraftError("--output goes with --file.")
    if not arguments.file and not arguments.prompt.strip():
        raise MineDraftError("The prompt is empty.")
    records = read_prompts(arguments.file) if arguments.file else []
    with (
        _open_output(arguments.output) as output,
        connected(arguments) as client,
    ):
        arguments.raw = arguments.raw or not has_chat_template(client)
        if records:
            return _answer_all(client, records, arguments, output)
        report(print_answer(client, _prompt(arguments.prompt, arguments), parameters_from(vars(arguments)))[1])
        return 0


def _open_output(name: str | None) -> contextlib.AbstractContextManager[TextIO]:
    try:
        return open(name, "w", encoding="utf-8") if name else contextlib.nullcontext(sys.stdout)
    except OSError as error:
        raise MineDraftError(f"Cannot write '{name}': {error.strerror}.") from None


def _prompt(given: Prompt, arguments: argparse.Namespace) -> Prompt:
    return conversation(arguments.system, given) if isinstance(given, str) and given and not arguments.raw else given


def _answer_all(client: Client, records: list[PromptRecord], arguments: argparse.Namespace, output: TextIO) -> int:
    """One line for each prompt, in the file's order. A prompt that fails does not stop the others."""
    started, answers = time.monotonic(), []
    progress = tqdm(total=len(records), unit="prompt", file=sys.stderr)

    def answer(record: PromptRecord) -> Completion | ClientError:
        try:
            return client.generate(
                _prompt(record.prompt, arguments), **parameters_from(vars(arguments) | record.fields)
            )
        except UnavailableError:
            raise
        except ClientError as error:
            return error
        finally:
            progress.update()

    pool = ThreadPoolExecutor(arguments.concurrency)
    try:
        for record, result in zip(records, pool.map(answer, records), strict=True):
            line = {**record.fields, "prompt" if isinstance(record.prompt, str) else "messages": record.prompt}
            if isinstance(result, ClientError):
                line["error"] = str(result)
                progress.write(f"{record.place}: {result}", file=sys.stderr)
            else:
                answers.append(result)
                line.update(
                    text=result.text,
                    finish_reason=result.finish_reason,
                    prompt_tokens=result.prompt_tokens,
                    output_tokens=result.output_tokens,
                )
                if len(result.choices) > 1:
                    line["texts"] = [choice.text for choice in result.choices]
            progress.write(json.dumps(line, ensure_ascii=False).encode(errors="backslashreplace").decode(), file=output)
            output.flush()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        progress.close()
    report(f"[{len(answers)} of {len(records)} prompts answered; {summary(answers, time.monotonic() - started)}]")
    return int(len(answers) < len(records))
