"""The flags that several commands share, and the deployment that they describe."""

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, get_args

from minedraft.checkpoints.hub import is_local
from minedraft.errors import StartupError
from minedraft.launch.addresses import Addresses
from minedraft.launch.placement import gpu_count, place
from minedraft.launch.server import running_server
from minedraft.settings import (
    DEFAULT_DRAFT_MODEL,
    DEFAULT_MODEL,
    Deployment,
    EngineSettings,
    ModeName,
    WorkerSettings,
    validated,
)
from minedraft_client import Parameters

Item = TypeVar("Item")

_DTYPES = ("auto", "float32", "bfloat16", "float16")
_DEFAULTS = EngineSettings()


def report(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("expected a JSON object")
    return value


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not '{text}'")
    return int(text)


def positive_number(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < float("inf"):
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a number above 0, not '{text}'")


def list_of(kind: Callable[[str], Item]) -> Callable[[str], list[Item]]:
    return lambda text: [kind(part.strip()) for part in text.split(",")]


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


def deployment_from(
    arguments: argparse.Namespace, *, placed_as: str | None = None, elsewhere: bool = False, **engine: Any
) -> Deployment:
    """`engine` overrides the flags. `elsewhere`: for another machine, so its cores are left alone."""
    flags = vars(arguments) | _speculative_flags(arguments)
    model, draft_model = flags["model"], flags["draft_model"]
    if model is None:
        model, draft_model = DEFAULT_MODEL, draft_model or DEFAULT_DRAFT_MODEL
    values = _given(flags, *EngineSettings.__struct_fields__) | engine
    if draft_model is None and flags.get("num_speculative_tokens"):
        raise StartupError("--num-speculative-tokens needs a drafter; name one with --draft-model.")
    drafting = draft_model is not None and values.get("mode") != "plain" and values.get("num_speculative_tokens") != 0
    if draft_model and not drafting:
        values["mode"] = "plain"
    if "max_num_batched_tokens" in values:
        values.setdefault("max_num_seqs", min(_DEFAULTS.max_num_seqs, values["max_num_batched_tokens"]))
    settings = validated(EngineSettings, {"served_model_name": model, **values, "use_drafter": drafting})

    target, draft = flags["target_device"], flags["draft_device"]
    gpus = 0 if (target or "").startswith("cpu") else gpu_count()
    devices = place(
        target, draft, mode="sequential" if elsewhere else placed_as or settings.mode, drafting=drafting, gpus=gpus
    )
    shared = _given(flags, "max_model_len", "block_size")
    own = _given(flags, "revision", "hf_overrides", "dtype", "num_kv_blocks")
    verifier = validated(WorkerSettings, {"model": _located(model), "device": str(devices[0]), **shared, **own})
    if not drafting:
        return Deployment(settings, verifier, None)
    own = {
        name.removeprefix("draft_"): value
        for name, value in _given(
            flags, "draft_revision", "draft_dtype", "draft_num_kv_blocks", "draft_max_model_len"
        ).items()
    }
    if own["dtype"] == "auto" and verifier.dtype == "float32":
        own["dtype"] = "float32"
    if own["dtype"] == "int8" and devices[1].kind != "cpu":
        raise StartupError("--draft-dtype int8 is for a drafter on the CPU.")
    return Deployment(
        settings,
        verifier,
        validated(WorkerSettings, {"model": _located(draft_model), "device": str(devices[1]), **shared, **own}),
    )


def _given(flags: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: flags[name] for name in names if flags.get(name) is not None}


def _located(model: str) -> str:
    return os.path.abspath(os.path.expanduser(model)) if is_local(model) else model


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


def add_answer_arguments(parser: argparse.ArgumentParser) -> None:
    """For the commands that ask a server for answers, and start one if none is named."""
    parser.add_argument("--url", help="a running server: grpc://HOST:PORT or http://HOST:PORT (default: start one)")
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    add = parser.add_argument_group("sampling").add_argument
    add("--max-tokens", type=positive, default=512, metavar="N", help="default: %(default)s")
    add("--temperature", type=float, default=0.0, help="default: 0, which is greedy")
    add("--top-p", type=float)
    add("--top-k", type=int)
    add("--seed", type=int)
    add("--stop", action="append", metavar="TEXT", help="may be repeated")
    add("--ignore-eos", action="store_true", default=None)
    add("--timeout", type=positive_number, metavar="SECONDS", help="for each request")
    add_deployment_arguments(parser)
    add_tritonserver_argument(parser)


def parameters_from(values: dict[str, Any]) -> Parameters:
    parameters: Any = _given(values, *Parameters.__annotations__)
    return parameters  # type: ignore[no-any-return]


@contextlib.contextmanager
def server_url(arguments: argparse.Namespace) -> Iterator[str]:
    if arguments.url:
        if arguments.model or arguments.draft_model or arguments.mode:
            raise StartupError(
                "--url names a server that has its models already; leave out --model, --draft-model and --mode."
            )
        yield arguments.url
    else:
        with running_server(deployment_from(arguments), Addresses(), report, arguments.tritonserver) as server:
            yield server.addresses.url("grpc")
