"""The flags that describe a deployment."""

import argparse
import os
from collections.abc import Iterable
from typing import Any, get_args

from minedraft.checkpoints.hub import is_local
from minedraft.cli.speculative import speculative_flags
from minedraft.cli.values import json_object, positive, positive_number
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
_FOR_BOTH_WORKERS = ("max_model_len", "block_size", "gpu_memory_utilization", "enforce_eager", "transport")


def add_deployment_arguments(parser: argparse.ArgumentParser, *, with_plan: bool = True) -> None:
    """Without `with_plan`, the command brings its own flags for the mode and k."""
    add = parser.add_argument_group("models").add_argument
    add("--model", help=f"hub id or folder (with no --draft-model either: {DEFAULT_MODEL})")
    add(
        "--draft-model",
        help=f"hub id or folder of a model or a head, or ngram (with no --model either: {DEFAULT_DRAFT_MODEL})",
    )
    add("--revision", help="the model's branch, tag or commit")
    add("--hf-overrides", type=json_object, default={}, metavar="JSON", help="changes to the model's config")
    add("--dtype", choices=_DTYPES, default="auto", help="auto is the checkpoint's own")
    add(
        "--draft-dtype",
        choices=(*_DTYPES, "int8"),
        default="auto",
        help="auto is int8 on a CPU, unless --dtype is float32",
    )
    add("--target-device", metavar="DEVICE", help="cuda:0, cuda:0,1, cpu, or cores: cpu:0, cpu:0-5")
    add("--draft-device", metavar="DEVICE", help="the same, for the drafter")
    add("--served-model-name", help="its name in the OpenAI API and in the metrics")

    add = parser.add_argument_group("GPUs").add_argument
    add(
        "--tensor-parallel-size",
        "-tp",
        type=positive,
        metavar="N",
        help="ranks of the verifier (default: the GPUs named)",
    )
    add("--rank-python", metavar="PATH", help="the interpreter of the further ranks")
    add("--gpu-memory-utilization", type=float, metavar="SHARE", help="of each GPU that may be in use (default: 0.9)")
    add("--enforce-eager", action="store_true", default=None, help="no CUDA graphs")
    add(
        "--transport",
        choices=("device", "host"),
        help="the memory that drafts and features pass through (default: device)",
    )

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

    add = parser.add_argument_group("limits").add_argument
    for name, kind, unit, meaning in (
        ("max_queued_requests", int, "N", "open requests beyond --max-num-seqs"),
        ("max_queued_tokens", positive, "N", "prompt tokens that wait for their first pass"),
        ("request_timeout", positive_number, "SECONDS", "the longest that a request may take"),
        ("worker_timeout", positive_number, "SECONDS", "after which a silent worker is reloaded"),
    ):
        add(
            f"--{name.replace('_', '-')}",
            type=kind,
            metavar=unit,
            help=f"{meaning} (default: {getattr(_DEFAULTS, name):.0f})",
        )
    add(
        "--max-prompt-bytes",
        type=positive,
        metavar="N",
        help="default: 32 for each token of the context, and at least 256 KiB",
    )


def add_tritonserver_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tritonserver", metavar="PATH", help="a tritonserver to use in place of the bundled one")


def deployment_from(arguments: argparse.Namespace, *, placed_as: str | None = None, **engine: Any) -> Deployment:
    """`engine` overrides the flags. Cores are shared out as for the mode `placed_as`, by default its own."""
    flags = vars(arguments) | speculative_flags(arguments)
    method = flags.get("draft_method")
    if flags["model"] is None:
        flags["model"] = DEFAULT_MODEL
        flags["draft_model"] = flags["draft_model"] or (None if method == "mtp" else DEFAULT_DRAFT_MODEL)
    if method == "mtp" and flags["draft_model"] is None:
        flags.update(draft_model=flags["model"], draft_revision=flags["revision"])
    settings = _engine_settings(flags, engine)
    target, draft = flags["target_device"], flags["draft_device"]
    if method == "ngram":
        if draft and not draft.startswith("cpu"):
            raise StartupError("The ngram method runs on the CPU; leave out --draft-device.")
        draft = draft or "cpu"
    gpus = 0 if (target or "").startswith("cpu") else gpu_count()
    ranks = flags["tensor_parallel_size"]
    devices = place(
        target, draft, mode=placed_as or settings.mode, drafting=settings.use_drafter, gpus=gpus, ranks=ranks
    )
    if devices[0].kind == "cuda":
        flags["tensor_parallel_size"] = len(devices[0].indices)
    verifier = _worker_settings(flags, "", devices[0])
    if not settings.use_drafter:
        return Deployment(settings, verifier, None)
    if flags["draft_dtype"] == "auto" and verifier.dtype == "float32":
        flags["draft_dtype"] = "float32"
    if flags["draft_dtype"] == "int8" and devices[1].kind != "cpu":
        raise StartupError("--draft-dtype int8 is for a drafter on the CPU.")
    k_given = (flags | engine).get("num_speculative_tokens") is not None
    return Deployment(settings, verifier, _worker_settings(flags, "draft_", devices[1]), k_given)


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
    values = given(flags, _FOR_BOTH_WORKERS) | given(flags, WorkerSettings.__struct_fields__, prefix)
    if is_local(values["model"]):
        values["model"] = os.path.abspath(os.path.expanduser(values["model"]))
    return validated(WorkerSettings, values | {"device": str(device)})
