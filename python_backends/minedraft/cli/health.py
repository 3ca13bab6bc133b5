"""Check a server: exit with 0 if it can generate, and otherwise print the reason."""

import argparse
import time

from minedraft.cli.common import add_triton_model_name_argument, positive_float, triton_model_name
from minedraft.engine.metrics import definitions as names
from minedraft.errors import MineDraftError
from minedraft.launch.http import Scrape, read_url
from minedraft_client import AuthenticationError, Client


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--url",
        default="http://127.0.0.1:8000",
        help="the server: http://HOST:PORT or grpc://HOST:PORT (default: %(default)s)",
    )
    add(
        "--metrics-url",
        default="http://127.0.0.1:8002",
        help="the metrics endpoint, used if the server requires an API key (default: %(default)s)",
    )
    add(
        "--timeout", type=positive_float, default=5.0, metavar="SECONDS", help="how long to wait (default: %(default)s)"
    )
    add_triton_model_name_argument(parser, "the model to check")


def run(arguments: argparse.Namespace) -> None:
    try:
        with Client(arguments.url, model_name=triton_model_name(arguments)) as client:
            client.check_health(timeout=arguments.timeout)
    except AuthenticationError:
        _check_metrics(arguments.metrics_url, arguments.timeout)
    except ValueError as error:
        raise MineDraftError(str(error)) from None
    print("ready")


def _check_metrics(url: str, timeout: float) -> None:
    """Checks readiness through the metrics, which need no API key.

    It first waits for the heartbeat counter to advance, because Triton keeps serving a dead orchestrator's last values.
    """

    def scrape() -> Scrape:
        try:
            return Scrape(read_url(f"{url.rstrip('/').removesuffix('/metrics')}/metrics", timeout=timeout))
        except (OSError, ValueError) as error:
            raise MineDraftError(
                f"The server wants a key, and its metrics are not at {url}: {error}. Set --metrics-url."
            ) from None

    deadline, first = time.monotonic() + timeout, scrape().get(names.HEARTBEATS)
    while (latest := scrape()).get(names.HEARTBEATS) == first:
        if time.monotonic() > deadline:
            raise MineDraftError("the orchestrator does not answer")
        time.sleep(0.1)
    if not latest.get(names.READY):
        raise MineDraftError("the server is shutting down, or its verifier is down")
