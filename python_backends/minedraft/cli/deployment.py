"""The flags that describe a deployment."""

import argparse
import json
import os
from collections.abc import Iterable
from typing import Any, get_args

from minedraft.checkpoints.hub import is_local
from minedraft.cli.values import json_object, positive
from minedraft.errors import StartupError
from minedraft.launch.placement import gpu_count, place
from minedraft.machine import Device
from minedraft.settings import (
    DEFAULT_DRAFT_MODEL,
    DEFAULT_MODEL,
    Deployment,
    EngineSettings,
    ModeName,
    WorkerSettings,
    validated,
)

_DTYPES = ("auto", "float32", "bfloat16", "float16")
_DEFAULTS = EngineSettings()


def add_deployment_arguments(parser: argparse.ArgumentParser, *, with_plan: bool = True) -> None:
    """Without `with_plan`, the command brings its own flags for the mode and k."""
    add = parser.add_argument_group("models").add_argument
    add("--model", help=f"hub id or folder (with no --draft-model either: {DEFAULT_MODEL})")
    add("--draft-model", help=f"hub id or folder (with no --model either: {DEFAULT_DRAFT_MODEL})")
    add("--revision", help="the model's branch, tag or commit")
    add("--hf-overrides", type=json_object, default={}, metavar="JSON", help="changes to the model's config")
    add("--dtype", choices=_DTYPES, default="auto", help="auto is the checkpoint's own")
    add(
        "--draft-dtype",
        choices=(*_DTYPES, "int8"),
        default="auto",
        help="auto is int8 on a CPU, unless --dtype is float32",
    )
    add("--target-device", metavar="DEVICE", help="cuda:0, cpu, or cores: cpu:0, cpu:0-5")
    add("--draft-device", metavar="DEVICE", help="the same, for the drafter")
    add("--served-model-name", help="the model_name label of the metrics")

    add = parser.add_argument_group("speculation").add_argument
    if with_plan:
        add("--mode", choices=get_args(ModeName), help=f"default: {_DEFAULTS.mode}")
        add(
            "--num-speculative-tokens",
            "-k",
            type=int,
            metavar="K",
            help=f"under auto, the ceiling (default: {_DEFAULTS.num_speculative_tokens})",
        )
    add(
        "--extra-draft-tokens",
        type=int,
        metavar="N",
        help="in a fixed mode, draft N more and verify the batch's likeliest K each",
    )
    add("--speculative-config", type=json_object, default={}, metavar="JSON", help="vLLM's form of these flags")

    add = parser.add_argument_group("capacity").add_argument
    add(
        "--max-num-seqs",
        type=positive,
        metavar="N",
        help=f"running requests, both batches together (default: {_DEFAULTS.max_num_seqs})",
    )
    add("--max-num-batched-tokens", type=positive, metavar="N", help="tokens in a pass")
    add("--max-model-len", type=positive, metavar="N", help="tokens of prompt and answer together")
    add("--block-size", type=positive, metavar="N", help="tokens in a KV block (default: 16)")
    add("--num-kv-blocks", type=positive, metavar="N", help="the verifier's pool")
    add("--draft-num-kv-blocks", type=positive, metavar="N", help="the drafter's pool")
    add("--enable-prefix-caching", action=argparse.BooleanOptionalAction, default=None)


def add_tritonserver_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tritonserver", metavar="PATH", help="a tritonserver to use in place of the bundled one")


def deployment_from(arguments: argparse.Namespace, *, placed_as: str | None = None, **engine: Any) -> Deployment:
    """`engine` overrides the flags. Cores are shared out as for the mode `placed_as`, by default its own."""
    flags = vars(arguments) | _speculative_flags(arguments)
    if flags["model"] is None:
        flags.update(model=DEFAULT_MODEL, draft_model=flags["draft_model"] or DEFAULT_DRAFT_MODEL)
    settings = _engine_settings(flags, engine)
    target, draft = flags["target_device"], flags["draft_device"]
    gpus = 0 if (target or "").startswith("cpu") else gpu_count()
    devices = place(target, draft, mode=placed_as or settings.mode, drafting=settings.use_drafter, gpus=gpus)
    verifier = _worker_settings(flags, "", devices[0])
    if not settings.use_drafter:
        return Deployment(settings, verifier, None)
    if flags["draft_dtype"] == "auto" and verifier.dtype == "float32":
        flags["draft_dtype"] = "float32"
    if flags["draft_dtype"] == "int8" and devices[1].kind != "cpu":
        raise StartupError("--draft-dtype int8 is for a drafter on the CPU.")
    return Deployment(settings, verifier, _worker_settings(flags, "draft_", devices[1]))


def given(flags: dict[str, Any], names: Iterable[str], prefix: str = "") -> dict[str, Any]:
    return {name: flags[prefix + name] for name in names if flags.get(prefix + name) is not None}


def _engine_settings(flags: dict[str, Any], overrides: dict[str, Any]) -> EngineSettings:
    values = {"served_model_name": flags["model"], **given(flags, EngineSettings.__struct_fields__), **overrides}
    if flags["draft_model"] is None and flags.get("num_speculative_tokens"):
        raise StartupError("--num-speculative-tokens needs a drafter; name one with --draft-model.")
    if values.get("num_speculative_tokens") == 0:
        values["mode"] = "plain"
    values["use_drafter"] = flags["draft_model"] is not None and values.get("mode") != "plain"
    if "max_num_batched_tokens" in values:
        values.setdefault("max_num_seqs", min(_DEFAULTS.max_num_seqs, values["max_num_batched_tokens"]))
    return validated(EngineSettings, values)


def _worker_settings(flags: dict[str, Any], prefix: str, device: Device) -> WorkerSettings:
    values = given(flags, ("max_model_len", "block_size")) | given(flags, WorkerSettings.__struct_fields__, prefix)
    if is_local(values["model"]):
        values["model"] = os.path.abspath(os.path.expanduser(values["model"]))
    return validated(WorkerSettings, values | {"device": str(device)})


def _speculative_flags(arguments: argparse.Namespace) -> dict[str, Any]:
    names = {
        "model": "draft_model",
        "num_speculative_tokens": "num_speculative_tokens",
        "revision": "draft_revision",
        "max_model_len": "draft_max_model_len",
    }
    neutral = {"method": "draft_model", "draft_tensor_parallel_size": 1, "rejection_sample_method": "standard"}
    flags = {}
    for key, value in arguments.speculative_config.items():
        if key in names:
            if getattr(arguments, names[key], None) not in (None, value):
                raise StartupError(
                    f"--speculative-config sets {key}, and --{names[key].replace('_', '-')} says otherwise."
                )
            if key == "model" and not isinstance(value, str):
                raise StartupError("--speculative-config: model must be a hub id or a folder.")
            flags[names[key]] = value
        elif value is not None and neutral.get(key) != value:
            supported = f"; use {json.dumps(neutral[key])}" if key in neutral else ""
            raise StartupError(f"--speculative-config: {key}={json.dumps(value)} is not supported{supported}.")
    return flags
