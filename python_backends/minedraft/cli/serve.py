"""Start a server."""

import argparse
import contextlib
import time

from minedraft.cli.deployment import add_deployment_arguments, add_tritonserver_argument, deployment_from
from minedraft.cli.progress import report
from minedraft.launch.addresses import Addresses
from minedraft.launch.server import running_server


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_deployment_arguments(parser)
    add = parser.add_argument_group("where it listens (port 0 is any free one)").add_argument
    add("--host", default="127.0.0.1", help="default: %(default)s")
    for service, port in (("http", 8000), ("grpc", 8001), ("metrics", 8002)):
        add(f"--{service}-port", type=int, default=port, metavar="PORT", help="default: %(default)s")
    add_tritonserver_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    wanted = Addresses(arguments.host, arguments.http_port, arguments.grpc_port, arguments.metrics_port)
    with (
        contextlib.suppress(KeyboardInterrupt),
        running_server(deployment_from(arguments), wanted, report, arguments.tritonserver) as server,
    ):
        http, grpc, metrics = map(server.addresses.url, ("http", "grpc", "metrics"))
        report(f"Triton's log is {server.log}")
        print(
            f"Ready on {http} and {grpc}, metrics on {metrics}/metrics. Try: "
            f"""curl {http}/v2/models/orchestrator/generate -d """
            """'{"text_input": "Once upon a time", "max_tokens": 32}'""",
            flush=True,
        )
        try:
            while server.check("stopped"):
                time.sleep(0.5)
        except KeyboardInterrupt:
            report("stopping")
