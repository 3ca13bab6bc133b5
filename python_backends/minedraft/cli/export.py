"""Write a model repository for a stock tritonserver."""

import argparse
from pathlib import Path

from minedraft.cli.deployment import add_deployment_arguments, deployment_from
from minedraft.launch.repository import write_repository


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", type=Path, metavar="DIR", help="a new or empty folder")
    add_deployment_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    from minedraft.launch.preflight import check_models

    # It may run on another machine, so no cores are pinned unless they are named.
    deployment = deployment_from(arguments, placed_as="sequential")
    check_models(deployment)
    write_repository(deployment, arguments.directory)
    workers = (("verifier", deployment.verifier), ("drafter", deployment.drafter))
    print(
        f"Wrote {arguments.directory}: {', '.join(f'{role} on {worker.device}' for role, worker in workers if worker)}."
    )
    print(f"With minedraft-triton in Triton's Python, run: tritonserver --model-repository {arguments.directory}")
