"""Start a server. `minedraft serve MODEL` takes the command line of `vllm serve`."""

import argparse
import contextlib
import gc
import os
import signal
import socket
import time
from collections.abc import Callable

from minedraft.cli.common import (
    add_api_key_argument,
    add_shutdown_timeout_argument,
    add_triton_model_name_argument,
    as_list,
    report,
)
from minedraft.cli.deployment import add_tritonserver_argument
from minedraft.cli.gateway import add_http_arguments, http_options
from minedraft.cli.serving_flags import add_model_argument, add_serving_arguments, serving_deployment
from minedraft.errors import StartupError
from minedraft.imports import gc_paused
from minedraft.launch.access import Access
from minedraft.launch.addresses import Addresses, listen, local_url
from minedraft.launch.server import Server, running_server
from minedraft.launch.supervision import POLL_SECONDS, Supervisor

_GATEWAY_GRACE_SECONDS = 2  # generation has ended by then; this lets slow clients finish reading
_LOOPBACK = "127.0.0.1"
_VLLM_PORT = 8000


class _Terminated(KeyboardInterrupt):
    """Raised on SIGTERM. Unlike after Ctrl-C, open requests get time to finish."""


class _DefaultPort(int):
    """A port that the user did not choose."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [MODEL] [FLAGS]"
    add_model_argument(parser)
    add_serving_arguments(parser, several_names=True)
    add = parser.add_argument_group(
        "addresses (port 0 picks a free port)",
        "With MODEL, --port or --config, as in vLLM, the OpenAI API is on --host and --port, and Triton is on "
        "loopback, on free ports unless you name them. Otherwise Triton is on --host.",
    ).add_argument
    add("--host", default=_LOOPBACK, help="the address to listen on (default: %(default)s)")
    add("--port", type=int, metavar="PORT", help=f"the OpenAI API's port (default: {_VLLM_PORT})")
    for service, port in (("http", 8000), ("grpc", 8001), ("metrics", 8002)):
        help_text = f"Triton's {service} port (default: %(default)s)"
        add(f"--{service}-port", type=int, default=_DefaultPort(port), metavar="PORT", help=help_text)
    add("--triton-host", metavar="HOST", help="the address that Triton listens on, if it is another")
    add("--openai-port", type=int, metavar="PORT", help="serve the OpenAI API beside Triton's, on this port")
    add_triton_model_name_argument(parser, "the name that Triton's clients ask for")
    add_api_key_argument(parser, "the API keys that clients may send; Triton itself takes the first", several=True)
    add_shutdown_timeout_argument(parser)
    add_tritonserver_argument(parser)
    add_http_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    signal.signal(signal.SIGTERM, _terminate)
    addresses = apply_form(arguments)
    options, keys = http_options(arguments), as_list(arguments.api_key)
    access, *_ = [Access(key) for key in keys] or [Access()]  # each checks its key
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        listener = None
        if arguments.openai_port is not None:  # first, so that a port in use or a bad file fails before the models load
            options.check()
            service = "openai" if arguments.port is None else ""
            listener = stack.enter_context(listen(arguments.host, arguments.openai_port, service))
        elif options.ssl_certfile:
            raise StartupError("TLS is only for the OpenAI API, and this would not serve it. Add --port.")
        with gc_paused():
            deployment = serving_deployment(arguments)
            server = stack.enter_context(running_server(deployment, addresses, report, arguments.tritonserver, access))
            gc.freeze()  # or the next collections would scan all that was imported
        supervisor = Supervisor(server, deployment.engine.worker_timeout)
        checks: list[Callable[[], object]] = [supervisor.poll]
        if listener:
            from minedraft.gateway.app import Gateway
            from minedraft.gateway.server import running_gateway

            grpc, metrics = map(server.addresses.url, ("grpc", "metrics"))
            gateway = Gateway(
                grpc,
                arguments.served_model_name,
                keys,
                metrics,
                arguments.response_store_mib,
                server.model(),
                reason_by_default=bool(arguments.reasoning_parser),
            )
            checks.append(
                stack.enter_context(running_gateway(gateway, listener, _GATEWAY_GRACE_SECONDS, options)).check
            )
        report(f"Triton's log is {server.log}")
        try:
            print(_ready_line(arguments, server, listener), flush=True)
            while True:
                time.sleep(POLL_SECONDS)
                for check in checks:
                    check()
        except KeyboardInterrupt as interrupt:
            report("stopping")
            supervisor.drain(arguments.shutdown_timeout if isinstance(interrupt, _Terminated) else 0)


def apply_form(arguments: argparse.Namespace) -> Addresses:
    """Fills in the defaults of the form that the command line has, and returns Triton's addresses.

    vLLM's form is marked by arguments that the first release did not have, so its command lines keep their meaning.
    """
    ports = arguments.http_port, arguments.grpc_port, arguments.metrics_port
    if arguments.model_tag is None and arguments.port is None and arguments.config is None:
        return Addresses(arguments.triton_host or arguments.host, *ports)
    if arguments.openai_port is None:
        arguments.openai_port = arguments.port = _VLLM_PORT if arguments.port is None else arguments.port
    elif arguments.port not in (None, arguments.openai_port):
        raise StartupError("--port and --openai-port name the same port. Give only one.")
    arguments.generation_config = arguments.generation_config or "auto"
    arguments.api_key = arguments.api_key or os.environ.get("VLLM_API_KEY") or None
    return Addresses(
        arguments.triton_host or _LOOPBACK, *(0 if isinstance(each, _DefaultPort) else each for each in ports)
    )


def _ready_line(arguments: argparse.Namespace, server: Server, listener: socket.socket | None) -> str:
    http, grpc, metrics = map(server.addresses.url, ("http", "grpc", "metrics"))
    triton = f"{http} and {grpc}, metrics on {metrics}/metrics"
    curl = "curl " + '-H "Authorization: Bearer $KEY" ' * bool(arguments.api_key)
    openai = listener and f"{local_url(http_options(arguments).scheme, arguments.host, listener.getsockname()[1])}/v1"
    if arguments.port is not None:
        reach = " (this machine only; --host 0.0.0.0 opens it to others)" * (arguments.host == _LOOPBACK)
        return f"Ready on {openai}{reach}. Triton is on {triton}. Try: {curl}{openai}/models"
    return (
        f"Ready on {triton}{f', the OpenAI API on {openai}' if openai else ''}. "
        f"Try: {curl}{http}/v2/models/{server.model()}/generate -d "
        """'{"text_input": "Once upon a time", "max_tokens": 32}'"""
    )


def _terminate(*_: object) -> None:
    raise _Terminated
