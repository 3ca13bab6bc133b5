"""Distil a drafting head from a model's own answers to a file of prompts."""

import argparse
import os
from pathlib import Path

from minedraft import machine
from minedraft.cli.deployment import given
from minedraft.cli.progress import report
from minedraft.cli.values import list_of, positive, positive_number
from minedraft.errors import MineDraftError
from minedraft.launch.placement import check_exists, gpu_count
from minedraft.prompt_files import read_prompts
from minedraft.protocol import MOST_DRAFTS
from minedraft.settings import DEFAULT_MODEL, WorkerSettings, validated

_METHODS = ("eagle", "eagle3", "mtp", "dflash", "dspark")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompts", metavar="PROMPTS", help="a text, JSON Lines, Spec-Bench or ShareGPT file")
    add("--output", "-o", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    methods = f"{', '.join(_METHODS)}; several get a folder each (default: eagle3)"
    add("--method", type=list_of(str), default=["eagle3"], metavar="METHODS", help=methods)
    add("--model", default=DEFAULT_MODEL, help="the target: a hub id or folder (default: %(default)s)")
    add("--revision", help="the model's branch, tag or commit")
    add(
        "--dtype",
        choices=("auto", "float32", "bfloat16", "float16"),
        default="auto",
        help="of the target and the saved head",
    )
    add("--target-device", metavar="DEVICE", help="for answering and training (default: cuda:0 if there is one)")

    add = parser.add_argument_group("answers").add_argument
    add("--max-tokens", type=positive, default=192, metavar="N", help="default: %(default)s")
    add("--temperature", type=float, default=0.7, help="default: %(default)s")
    add("--seed", type=int, default=0)

    add = parser.add_argument_group("training").add_argument
    add(
        "--num-speculative-tokens",
        "-k",
        type=positive,
        default=3,
        metavar="K",
        help="drafts to learn (default: %(default)s)",
    )
    add("--num-layers", type=positive, default=1, metavar="N", help="of a dflash or dspark head (default: %(default)s)")
    add(
        "--draft-vocab-size",
        type=positive,
        default=8192,
        metavar="N",
        help="the commonest tokens (default: %(default)s)",
    )
    add("--epochs", type=positive_number, default=2.0, help="default: %(default)s")
    add("--learning-rate", type=positive_number, default=1e-3, help="default: %(default)s")
    add("--batch-size", type=positive, default=1, metavar="N", help="answers in a step (default: %(default)s)")


def run(arguments: argparse.Namespace) -> None:
    methods, output = list(dict.fromkeys(arguments.method)), arguments.output
    if unknown := set(methods) - set(_METHODS):
        raise MineDraftError(f"There is no trainable method '{min(unknown)}'. Choose from {', '.join(_METHODS)}.")
    if (
        arguments.num_speculative_tokens > MOST_DRAFTS
        or not 0 <= arguments.temperature <= 100
        or arguments.max_tokens < 2
    ):
        raise MineDraftError(f"-k can be at most {MOST_DRAFTS}, --temperature 0 to 100, and --max-tokens at least 2.")
    records = read_prompts(arguments.prompts)
    _claim(output)
    device = machine.Device.parse(arguments.target_device or ("cuda:0" if gpu_count() else "cpu"))
    check_exists(device)
    if device.kind == "cpu" and device.indices:
        machine.keep_to_cores(device.indices)
    settings = validated(
        WorkerSettings, given(vars(arguments), ("model", "revision", "dtype")) | {"device": str(device)}
    )

    import torch

    from minedraft.training.trainer import train

    torch.set_num_threads(machine.thread_count(machine.allowed_cores()))
    folders = {method: output / method if len(methods) > 1 else output for method in methods}
    train(settings, records, folders, arguments, report)
    for folder in folders.values():
        print(f"minedraft serve --model {settings.model} --draft-model {folder}")


def _claim(folder: Path) -> None:
    """Now, rather than after the training."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        usable = not any(folder.iterdir()) and os.access(folder, os.W_OK)
    except OSError as error:
        raise MineDraftError(f"Cannot write '{folder}': {error.strerror}.") from None
    if not usable:
        raise MineDraftError(f"'{folder}' is not an empty folder that can be written. Remove it or choose another.")
