"""Write a model repository for a stock tritonserver."""

import argparse
import shlex
from pathlib import Path

from minedraft.cli.common import add_triton_model_name_argument
from minedraft.cli.serving_flags import add_serving_arguments, serving_deployment
from minedraft.launch.access import Access
from minedraft.launch.repository import server_flags, write_repository
from minedraft.launch.scratch import is_plain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directory", type=Path, metavar="DIR", help="a new or empty folder, or with --triton-model-name a repository"
    )
    add_serving_arguments(parser)
    add_triton_model_name_argument(parser, "the name that clients ask for, which also starts the other models' names")


def run(arguments: argparse.Namespace) -> None:
    from minedraft.launch.preflight import resolve

    if arguments.triton_model_name is None and arguments.config:
        arguments.triton_model_name = _vllm_backend_name(Path(arguments.config).absolute())
    # The repository may run on another machine, so pin no cores unless the flags name them.
    deployment = resolve(serving_deployment(arguments, placement_mode="sequential"))
    write_repository(deployment, arguments.directory)
    workers = (("verifier", deployment.verifier), ("drafter", deployment.drafter))
    devices = ", ".join(f"{role} on {worker.device}" for role, worker in workers if worker)
    print(f"Wrote {arguments.directory}: {devices}. Clients ask for {deployment.engine.triton_model_name}.")
    enter, directory = "", str(arguments.directory)
    if not is_plain(directory):  # Triton passes the path to bash without quotes
        enter, directory = f"cd {shlex.quote(directory)} && ", "."
    command = enter + shlex.join(
        ["tritonserver", "--model-repository", directory, *server_flags(deployment), *Access().flags()]
    )
    print(f"With minedraft-triton in Triton's Python, run: {command}")


def _vllm_backend_name(config: Path) -> str | None:
    """The name that vllm_backend's clients ask for, if this is its NAME/VERSION/model.json or a copy of that."""
    if config.name != "model.json":
        return None
    return config.parents[1].name if config.parent.name.isdecimal() else "vllm_model"
