"""Write a model repository for a stock tritonserver."""

import argparse
from pathlib import Path

from minedraft.cli.options import add_deployment_arguments, deployment_from
from minedraft.launch.repository import write_repository


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", type=Path, metavar="DIR", help="a new or empty folder")
    add_deployment_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    from minedraft.launch.preflight import check_models

    deployment = deployment_from(arguments, elsewhere=True)
    check_models(deployment)
    write_repository(deployment, arguments.directory)
    workers = (("verifier", deployment.verifier), ("drafter", deployment.drafter))
    print(
        f"Wrote {arguments.directory}: {', '.join(f'{role} on {worker.device}' for role, worker in workers if worker)}."
    )
    print(f"With minedraft-triton in Triton's Python, run: tritonserver --model-repository {arguments.directory}")
