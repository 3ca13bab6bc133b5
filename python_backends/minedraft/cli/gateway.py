"""Serve the OpenAI API in front of a running deployment."""

import argparse
import contextlib
import time

from minedraft.cli.values import add_api_key_argument, add_grace_argument
from minedraft.errors import MineDraftError
from minedraft.launch.addresses import listen, local_url


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--url", default="grpc://127.0.0.1:8001", help="grpc://HOST:PORT or http://HOST:PORT (default: %(default)s)")
    add("--host", default="127.0.0.1", help="default: %(default)s")
    add("--openai-port", type=int, default=9000, metavar="PORT", help="0 is any free one (default: %(default)s)")
    add("--served-model-name", help="default: the deployment's")
    add_api_key_argument(parser, "asked of clients, and sent to the deployment")
    add_grace_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    from minedraft.gateway.app import Gateway
    from minedraft.gateway.server import running_gateway

    try:
        gateway = Gateway(arguments.url, arguments.served_model_name, arguments.api_key)
    except ValueError as error:
        raise MineDraftError(str(error)) from None
    with (
        contextlib.suppress(KeyboardInterrupt),
        listen(arguments.host, arguments.openai_port, "openai") as listener,
        running_gateway(gateway, listener, arguments.shutdown_timeout) as server,
    ):
        print(f"Ready on {local_url('http', arguments.host, listener.getsockname()[1])}/v1", flush=True)
        while server.check():
            time.sleep(0.5)
