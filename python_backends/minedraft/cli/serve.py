"""Start a server."""

import argparse
import contextlib
import signal
import time
from collections.abc import Callable

from minedraft.cli.deployment import add_deployment_arguments, add_tritonserver_argument, deployment_from
from minedraft.cli.progress import report
from minedraft.cli.values import add_api_key_argument, add_grace_argument
from minedraft.launch.access import Access
from minedraft.launch.addresses import Addresses, listen, local_url
from minedraft.launch.server import running_server
from minedraft.launch.supervision import LOOK_SECONDS, Supervisor

_GATEWAY_GRACE_SECONDS = 2  # its requests have ended by then; this is for slow readers


class _Terminated(KeyboardInterrupt):
    """By SIGTERM, which unlike Ctrl-C has a grace period."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_deployment_arguments(parser)
    group = parser.add_argument_group("where it listens (port 0 is any free one)")
    group.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    for service, port in (("http", 8000), ("grpc", 8001), ("metrics", 8002)):
        group.add_argument(f"--{service}-port", type=int, default=port, metavar="PORT", help="default: %(default)s")
    group.add_argument("--openai-port", type=int, metavar="PORT", help="also serve the OpenAI API")
    add_api_key_argument(parser, "asked of every client that generates")
    add_grace_argument(parser)
    add_tritonserver_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    signal.signal(signal.SIGTERM, _terminate)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        host, access = arguments.host, Access(arguments.api_key)
        listener = None
        if arguments.openai_port is not None:  # now, so that a port in use is reported before the slow start
            listener = stack.enter_context(listen(host, arguments.openai_port, "openai"))
        wanted = Addresses(host, arguments.http_port, arguments.grpc_port, arguments.metrics_port)
        deployment = deployment_from(arguments)
        server = stack.enter_context(running_server(deployment, wanted, report, arguments.tritonserver, access))
        supervisor = Supervisor(server, deployment.engine.worker_timeout)
        looks: list[Callable[[], object]] = [supervisor.look]
        http, grpc, metrics = map(server.addresses.url, ("http", "grpc", "metrics"))
        openai = ""
        if listener:
            from minedraft.gateway.app import Gateway
            from minedraft.gateway.server import running_gateway

            gateway = running_gateway(Gateway(grpc, None, access.api_key), listener, _GATEWAY_GRACE_SECONDS)
            looks.append(stack.enter_context(gateway).check)
            openai = f", the OpenAI API on {local_url('http', host, listener.getsockname()[1])}/v1"
        report(f"Triton's log is {server.log}")
        key = '-H "Authorization: Bearer $KEY" ' * bool(access.api_key)
        try:
            print(
                f"Ready on {http} and {grpc}, metrics on {metrics}/metrics{openai}. Try: "
                f"""curl {key}{http}/v2/models/orchestrator/generate -d """
                """'{"text_input": "Once upon a time", "max_tokens": 32}'""",
                flush=True,
            )
            while True:
                time.sleep(LOOK_SECONDS)
                for look in looks:
                    look()
        except KeyboardInterrupt as interrupt:
            report("stopping")
            supervisor.drain(arguments.shutdown_timeout if isinstance(interrupt, _Terminated) else 0)


def _terminate(*_: object) -> None:
    raise _Terminated
