"""Train a draft head on the target model's own responses to a file of prompts."""

import argparse
import os
from pathlib import Path

from minedraft import machine
from minedraft.cli.common import list_of, positive_float, positive_int, report
from minedraft.cli.deployment import flags_set
from minedraft.errors import MineDraftError
from minedraft.launch.placement import check_exists, gpu_count
from minedraft.prompt_files import read_prompts
from minedraft.protocol import MAX_DRAFTS
from minedraft.settings import DEFAULT_MODEL, WorkerSettings, parse_settings

_METHODS = ("eagle", "eagle3", "mtp", "dflash", "dspark")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompts", metavar="PROMPTS", help="a text, CSV, JSON Lines, Spec-Bench or ShareGPT file")
    add("--output", "-o", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    methods = f"{', '.join(_METHODS)}; with several, separated by commas, each gets a subfolder (default: eagle3)"
    add("--method", type=list_of(str), default=["eagle3"], metavar="METHODS", help=methods)
    add("--model", default=DEFAULT_MODEL, help="the target model: a Hugging Face id or a folder (default: %(default)s)")
    add("--revision", help="the model's branch, tag or commit")
    add(
        "--dtype",
        choices=("auto", "float32", "bfloat16", "float16"),
        default="auto",
        help="the dtype of the target and of the saved head",
    )
    add(
        "--target-device",
        metavar="DEVICE",
        help="the device for generation and training (default: cuda:0 if there is one)",
    )

    add = parser.add_argument_group("generating the training data").add_argument
    add(
        "--max-tokens",
        type=positive_int,
        default=192,
        metavar="N",
        help="the maximum length of a response (default: %(default)s)",
    )
    add("--temperature", type=float, default=0.7, help="the sampling temperature (default: %(default)s)")
    add("--seed", type=int, default=0, help="the random seed (default: %(default)s)")

    add = parser.add_argument_group("training").add_argument
    add(
        "--num-speculative-tokens",
        "-k",
        type=positive_int,
        default=3,
        metavar="K",
        help="the number of draft positions to train (default: %(default)s)",
    )
    add(
        "--num-layers",
        type=positive_int,
        default=1,
        metavar="N",
        help="layers of a dflash or dspark head (default: %(default)s)",
    )
    add(
        "--draft-vocab-size",
        type=positive_int,
        default=8192,
        metavar="N",
        help="how many of the most frequent tokens the head can draft (default: %(default)s)",
    )
    add("--epochs", type=positive_float, default=2.0, help="passes over the responses (default: %(default)s)")
    add("--learning-rate", type=positive_float, default=1e-3, help="default: %(default)s")
    add(
        "--batch-size",
        type=positive_int,
        default=1,
        metavar="N",
        help="responses per training step (default: %(default)s)",
    )


def run(arguments: argparse.Namespace) -> None:
    methods, output = list(dict.fromkeys(arguments.method)), arguments.output
    if unknown := set(methods) - set(_METHODS):
        raise MineDraftError(f"There is no trainable method '{min(unknown)}'. Choose from {', '.join(_METHODS)}.")
    if (
        arguments.num_speculative_tokens > MAX_DRAFTS
        or not 0 <= arguments.temperature <= 100
        or arguments.max_tokens < 2
    ):
        raise MineDraftError(f"-k can be at most {MAX_DRAFTS}, --temperature 0 to 100, and --max-tokens at least 2.")
    records = read_prompts(arguments.prompts)
    _prepare_output(output)
    device = machine.Device.parse(arguments.target_device or ("cuda:0" if gpu_count() else "cpu"))
    check_exists(device)
    if device.kind == "cpu" and device.indices:
        machine.pin_to_cores(device.indices)
    settings = parse_settings(
        WorkerSettings, flags_set(vars(arguments), ("model", "revision", "dtype")) | {"device": str(device)}
    )

    import torch

    from minedraft.training.trainer import train

    torch.set_num_threads(machine.thread_count(machine.allowed_cores()))
    folders = {method: output / method if len(methods) > 1 else output for method in methods}
    train(settings, records, folders, arguments, report)
    for folder in folders.values():
        print(f"minedraft serve --model {settings.model} --draft-model {folder}")


def _prepare_output(folder: Path) -> None:
    """Creates the output folder and checks that it is empty and writable, before any time is spent on training."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        usable = not any(folder.iterdir()) and os.access(folder, os.W_OK)
    except OSError as error:
        raise MineDraftError(f"Cannot write '{folder}': {error.strerror}.") from None
    if not usable:
        raise MineDraftError(f"'{folder}' is not an empty folder that can be written. Remove it or choose another.")
