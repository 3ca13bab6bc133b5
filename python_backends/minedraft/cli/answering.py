"""What `generate` and `chat` share: their flags, their server, and streaming an answer to the terminal."""

import argparse
import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Any, cast

from minedraft.cli.deployment import add_deployment_arguments, add_tritonserver_argument, deployment_from, given
from minedraft.cli.progress import report
from minedraft.cli.values import add_api_key_argument, positive, positive_number
from minedraft.errors import MineDraftError
from minedraft.launch.addresses import Addresses
from minedraft.launch.server import running_server
from minedraft_client import Client, Completion, InvalidRequestError, Message, Parameters, Prompt


def add_answer_arguments(parser: argparse.ArgumentParser) -> None:
    """For the commands that ask a server for answers, and start one if none is named."""
    parser.add_argument("--url", help="a running server: grpc://HOST:PORT or http://HOST:PORT (default: start one)")
    add_api_key_argument(parser, "of the server at --url")
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    add = parser.add_argument_group("sampling").add_argument
    add("--max-tokens", type=positive, default=512, metavar="N", help="default: %(default)s")
    add("--temperature", type=float, default=0.0, help="default: 0, which is greedy")
    add("--top-p", type=float)
    add("--top-k", type=int)
    add("--seed", type=int)
    add("--stop", action="append", metavar="TEXT", help="may be repeated")
    add("--ignore-eos", action="store_true", default=None)
    add("--timeout", type=positive_number, metavar="SECONDS", help="for each request")
    add_deployment_arguments(parser)
    add_tritonserver_argument(parser)


def parameters_from(values: dict[str, Any]) -> Parameters:
    return cast(Parameters, given(values, Parameters.__annotations__))


@contextlib.contextmanager
def connected(arguments: argparse.Namespace) -> Iterator[Client]:
    """A client of the server that --url names, or of one that lives as long as the block."""
    with contextlib.ExitStack() as stack:
        url = arguments.url
        if not url:
            server = running_server(deployment_from(arguments), Addresses(), report, arguments.tritonserver)
            url = stack.enter_context(server).addresses.url("grpc")
        elif arguments.model or arguments.draft_model or arguments.mode:
            raise MineDraftError("The server at --url has its models; leave out --model, --draft-model and --mode.")
        try:
            client = Client(url, timeout=arguments.timeout, api_key=arguments.api_key)
        except ValueError as error:
            raise MineDraftError(str(error)) from None
        yield stack.enter_context(client)


def conversation(system: str | None, text: str | None = None) -> list[Message]:
    return [
        {"role": role, "content": content}
        for role, content in (("system", system), ("user", text))
        if content is not None
    ]


def has_chat_template(client: Client) -> bool:
    """Asks with messages that any server refuses, so nothing is computed: only the reason tells."""
    try:
        client.generate([{}])
    except InvalidRequestError as error:
        return "needs a chat template" not in str(error)
    return True


def summary(answers: Sequence[Completion], seconds: float) -> str:
    tokens, drafts = sum(each.output_tokens for each in answers), sum(each.draft_tokens for each in answers)
    accepted = sum(each.accepted_tokens for each in answers)
    acceptance = f"acceptance {accepted / drafts:.0%} ({accepted} of {drafts} drafts)" if drafts else "no drafts"
    return f"{tokens} tokens in {seconds:.1f} s: {tokens / seconds:.1f} tokens/s, {acceptance}"


def print_answer(client: Client, prompt: Prompt, parameters: Parameters) -> tuple[Completion, str]:
    """Returns the answer and a line about its speed."""
    started, chunks = time.monotonic(), []
    try:
        with client.stream(prompt, **parameters) as stream:
            for chunk in stream:
                print(chunk.text, end="", flush=True)
                chunks.append(chunk)
    finally:
        if chunks:
            print(flush=True)
    answer = Completion.join(chunks)
    cut = "; cut off by --max-tokens or the context" if answer.finish_reason == "length" else ""
    return answer, f"[{summary([answer], time.monotonic() - started)}{cut}]"
