"""vLLM's flags for LoRA adapters."""

import argparse
import json
import os
from pathlib import Path
from typing import Any

from minedraft.checkpoints.files import file_error, read_json
from minedraft.checkpoints.hub import is_local
from minedraft.cli.common import as_list, positive_int
from minedraft.errors import StartupError

_MODULE_KEYS = {"name", "path", "base_model_name"}


def add_lora_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("LoRA").add_argument
    add("--enable-lora", action=argparse.BooleanOptionalAction, help="serve the adapters that --lora-modules names")
    add(
        "--lora-modules",
        type=_module,
        nargs="+",
        action="extend",
        metavar="NAME=PATH",
        help="adapters, which a request chooses by NAME; PATH is a folder or a Hugging Face id. vLLM's JSON works too",
    )
    add("--max-lora-rank", type=positive_int, metavar="N", help="refuse an adapter of higher rank (default: no limit)")


def lora_modules(arguments: argparse.Namespace) -> dict[str, str]:
    """Each adapter's folder or hub id, by its name."""
    if arguments.lora_modules and not arguments.enable_lora:
        raise StartupError("--lora-modules needs --enable-lora.")
    modules: dict[str, str] = {}
    taken = as_list(arguments.served_model_name) or [arguments.model]
    for name, path in arguments.lora_modules or (_backend_modules(arguments.config) if arguments.enable_lora else ()):
        if name in modules or name in taken:
            raise StartupError(f"The adapter '{name}' needs another name: the model or another adapter has that one.")
        modules[name] = os.path.abspath(os.path.expanduser(path)) if is_local(path) else path
    return modules


def _module(text: str) -> tuple[str, str]:
    module: Any = dict(zip(("name", "path"), text.split("=", 1), strict=False))
    if text.lstrip().startswith("{"):
        try:
            module = json.loads(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"'{text}' is not valid JSON ({error})") from None
        if unknown := [key for key in module.keys() - _MODULE_KEYS if module[key]]:
            raise argparse.ArgumentTypeError(f"the key '{min(unknown)}' is not supported")
    if not all(isinstance(module.get(key), str) and module[key] for key in ("name", "path")):
        raise argparse.ArgumentTypeError(f"'{text}' must be NAME=PATH, or JSON with a name and a path")
    return module["name"], module["path"]


def _backend_modules(config: str | None) -> list[tuple[str, str]]:
    """Triton's vLLM backend lists its adapters in a multi_lora.json beside the model.json."""
    if config is None:
        return []
    modules = read_json(file := Path(config).with_name("multi_lora.json"))
    if not all(name and path and isinstance(path, str) for name, path in modules.items()):
        raise file_error(file, "it must map each adapter's name to its path")
    return list(modules.items())
