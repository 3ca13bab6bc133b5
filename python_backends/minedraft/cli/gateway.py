"""Serve the OpenAI and Anthropic APIs in front of a running deployment."""

import argparse
import contextlib
import dataclasses
import time

import msgspec

from minedraft.cli.common import (
    add_api_key_argument,
    add_shutdown_timeout_argument,
    add_triton_model_name_argument,
    positive_int,
    triton_model_name,
)
from minedraft.errors import MineDraftError
from minedraft.gateway.options import RESPONSE_STORE_MIB, HttpOptions
from minedraft.launch.addresses import listen, local_url


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--url",
        default="grpc://127.0.0.1:8001",
        help="the server: grpc://HOST:PORT or http://HOST:PORT (default: %(default)s)",
    )
    add("--metrics-url", metavar="URL", help="the server's metrics, for /metrics (default: port 8002 of its host)")
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add(
        "--openai-port",
        "--port",
        type=int,
        default=9000,
        metavar="PORT",
        help="the port to listen on; 0 picks a free one (default: %(default)s)",
    )
    add(
        "--served-model-name",
        nargs="+",
        metavar="NAME",
        help="the model's names in the API; responses have the first (default: the server's name for it)",
    )
    add_api_key_argument(parser, "the API keys that clients may send; the first also goes to the server", several=True)
    add_triton_model_name_argument(parser, "the model to ask the server for")
    add_shutdown_timeout_argument(parser)
    add_http_arguments(parser)


def add_http_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds `--response-store-mib`, `--reasoning-parser`, and the flags that `http_options` reads."""
    add = parser.add_argument_group("the gateway's HTTP server").add_argument
    add(
        "--max-connections",
        type=positive_int,
        default=HttpOptions.max_connections,
        metavar="N",
        help="how many requests may be open; more get 503 (default: %(default)s, or what the file limit allows)",
    )
    add(
        "--response-store-mib",
        type=positive_int,
        default=RESPONSE_STORE_MIB,
        metavar="MIB",
        help="the memory for stored responses of /v1/responses (default: %(default)s)",
    )
    add(
        "--reasoning-parser",
        metavar="NAME",
        help="let the model reason before structured output by default; the chat template decides the format",
    )
    add("--root-path", metavar="PATH", help="a prefix that a proxy puts before every route")
    for name in ("origins", "methods", "headers"):
        add(
            f"--allowed-{name}",
            type=_json_strings,
            default=["*"],
            metavar="JSON",
            help=f'the {name} that CORS allows, as a JSON list (default: ["*"])',
        )
    add(
        "--allow-credentials",
        action=argparse.BooleanOptionalAction,
        default=False,
        help="whether CORS allows cookies",
    )
    add("--ssl-certfile", metavar="FILE", help="serve HTTPS with this certificate, in PEM format")
    add("--ssl-keyfile", metavar="FILE", help="its private key, unless the certificate's file has it")
    add("--ssl-ca-certs", metavar="FILE", help="the authorities that sign clients' certificates")
    add(
        "--ssl-cert-reqs",
        type=int,
        choices=(0, 1, 2),
        default=0,
        help="a client's certificate is 0: not asked for, 1: optional, 2: required (default: %(default)s)",
    )


def http_options(arguments: argparse.Namespace) -> HttpOptions:
    return HttpOptions(**{field.name: getattr(arguments, field.name) for field in dataclasses.fields(HttpOptions)})


def run(arguments: argparse.Namespace) -> None:
    from minedraft.gateway.app import Gateway
    from minedraft.gateway.server import running_gateway

    names, keys, options = arguments.served_model_name, arguments.api_key, http_options(arguments)
    try:
        gateway = Gateway(
            arguments.url,
            names,
            keys,
            arguments.metrics_url,
            arguments.response_store_mib,
            triton_model_name(arguments),
            reason_by_default=bool(arguments.reasoning_parser),
        )
    except ValueError as error:
        raise MineDraftError(str(error)) from None
    with (
        contextlib.suppress(KeyboardInterrupt),
        listen(arguments.host, arguments.openai_port, "openai") as listener,
        running_gateway(gateway, listener, arguments.shutdown_timeout, options) as server,
    ):
        print(f"Ready on {local_url(options.scheme, arguments.host, listener.getsockname()[1])}/v1", flush=True)
        while server.check():
            time.sleep(0.5)


def _json_strings(text: str) -> list[str]:
    try:
        return msgspec.json.decode(text, type=list[str])
    except ValueError:
        raise argparse.ArgumentTypeError(f"""expected a JSON list of strings, such as ["*"], not '{text}'""") from None
