"""What `generate` and `chat` share: their flags, the connection to a server, and streaming to the terminal."""

import argparse
import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Any, cast

from minedraft.cli.common import (
    add_api_key_argument,
    add_triton_model_name_argument,
    positive_float,
    positive_int,
    report,
    triton_model_name,
)
from minedraft.cli.deployment import add_deployment_arguments, add_tritonserver_argument, deployment_from, flags_set
from minedraft.errors import MineDraftError
from minedraft.launch.addresses import Addresses
from minedraft.launch.server import running_server
from minedraft_client import Client, Completion, InvalidRequestError, Message, Parameters, Prompt


def add_client_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that name a server or start one, and the sampling flags."""
    parser.add_argument("--url", help="a running server: grpc://HOST:PORT or http://HOST:PORT (default: start one)")
    add_api_key_argument(parser, "the API key of the server at --url")
    add_triton_model_name_argument(parser, "the model to ask for")
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    add = parser.add_argument_group("sampling").add_argument
    add(
        "--max-tokens",
        type=positive_int,
        default=512,
        metavar="N",
        help="the maximum number of output tokens (default: %(default)s)",
    )
    add("--temperature", type=float, default=0.0, help="the sampling temperature (default: 0, which is greedy)")
    add("--top-p", type=float, help="sample from the most likely tokens up to this total probability")
    add("--top-k", type=int, help="sample from this many most likely tokens")
    add("--seed", type=int, help="the sampling seed (default: random)")
    add("--stop", action="append", metavar="TEXT", help="a stop string; may be repeated")
    add("--ignore-eos", action="store_true", default=None, help="keep generating after an EOS token")
    add("--timeout", type=positive_float, metavar="SECONDS", help="the time limit of each request")
    add_deployment_arguments(parser)
    add_tritonserver_argument(parser)


def parameters_from(values: dict[str, Any]) -> Parameters:
    """The request parameters among `values`, without those that are None."""
    return cast(Parameters, flags_set(values, Parameters.__annotations__))


@contextlib.contextmanager
def connected(arguments: argparse.Namespace) -> Iterator[Client]:
    """Yields a client of the server at --url. Without that flag, it runs a server for the duration of the block."""
    with contextlib.ExitStack() as stack:
        url = arguments.url
        if not url:
            server = running_server(deployment_from(arguments), Addresses(), report, arguments.tritonserver)
            url = stack.enter_context(server).addresses.url("grpc")
        elif arguments.model or arguments.draft_model or arguments.mode:
            raise MineDraftError("The server at --url has its models; leave out --model, --draft-model and --mode.")
        try:
            client = Client(
                url, timeout=arguments.timeout, api_key=arguments.api_key, model_name=triton_model_name(arguments)
            )
        except ValueError as error:
            raise MineDraftError(str(error)) from None
        yield stack.enter_context(client)


def conversation(system: str | None, text: str | None = None) -> list[Message]:
    """Chat messages for a system prompt and a user turn. Either may be None."""
    return [
        {"role": role, "content": content}
        for role, content in (("system", system), ("user", text))
        if content is not None
    ]


def prompt_from(prompt: Prompt, arguments: argparse.Namespace) -> Prompt:
    """Wraps text as a user message, unless --raw is set."""
    is_message = isinstance(prompt, str) and prompt and not arguments.raw
    return conversation(arguments.system, str(prompt)) if is_message else prompt


def has_chat_template(client: Client) -> bool:
    """Whether the served model has a chat template.

    It sends invalid messages, so nothing is generated, and tells from the error message.
    """
    try:
        client.generate([{}])
    except InvalidRequestError as error:
        return "needs a chat template" not in str(error)
    return True


def summary(answers: Sequence[Completion], seconds: float) -> str:
    """One line with the throughput and the acceptance rate."""
    tokens, drafts = sum(each.output_tokens for each in answers), sum(each.draft_tokens for each in answers)
    accepted = sum(each.accepted_tokens for each in answers)
    acceptance = f"acceptance {accepted / drafts:.0%} ({accepted} of {drafts} drafts)" if drafts else "no drafts"
    return f"{tokens} tokens in {seconds:.1f} s: {tokens / seconds:.1f} tokens/s, {acceptance}"


def stream_to_terminal(client: Client, prompt: Prompt, parameters: Parameters) -> tuple[Completion, str]:
    """Prints a completion as it is generated. Returns the completion and a line about its speed."""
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
