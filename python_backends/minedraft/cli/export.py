"""Write a model repository for a stock tritonserver."""

import argparse
import shlex
from pathlib import Path

from minedraft.cli.deployment import add_deployment_arguments, deployment_from
from minedraft.launch.access import Access
from minedraft.launch.repository import server_flags, write_repository


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", type=Path, metavar="DIR", help="a new or empty folder")
    add_deployment_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    from minedraft.launch.preflight import resolve

    # It may run on another machine, so no cores are pinned unless they are named.
    deployment = resolve(deployment_from(arguments, placed_as="sequential"))
    write_repository(deployment, arguments.directory)
    workers = (("verifier", deployment.verifier), ("drafter", deployment.drafter))
    print(
        f"Wrote {arguments.directory}: {', '.join(f'{role} on {worker.device}' for role, worker in workers if worker)}."
    )
    command = shlex.join(
        ["tritonserver", "--model-repository", str(arguments.directory), *server_flags(deployment), *Access().flags()]
    )
    print(f"With minedraft-triton in Triton's Python, run: {command}")
