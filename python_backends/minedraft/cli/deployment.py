"""The flags that configure the models and the engine, and their conversion to a `Deployment`."""

import argparse
import os
from collections.abc import Iterable
from typing import Any, get_args

from msgspec.structs import replace

from minedraft.checkpoints.hub import is_local
from minedraft.cli.common import as_list, json_object, positive_float, positive_int, size
from minedraft.cli.speculative import speculative_flags
from minedraft.errors import StartupError
from minedraft.launch.placement import choose_devices, gpu_count
from minedraft.machine import Device
from minedraft.settings import (
    DEFAULT_DRAFT_MODEL,
    DEFAULT_MODEL,
    DRAFT_VOCABULARY_REFUSAL,
    AttentionBackendName,
    Deployment,
    EngineSettings,
    ModeName,
    QuantizationName,
    WorkerSettings,
    parse_settings,
)

_DTYPES = ("auto", "float32", "bfloat16", "float16")
_VLLM_DTYPES = {"half": "float16", "float": "float32"}
_DEFAULTS = EngineSettings()
_QUANTIZED_AUTO_K = 8  # such a target's int4 drafter is cheap enough for longer rounds
_FOR_BOTH_WORKERS = (
    "max_model_len",
    "block_size",
    "gpu_memory_utilization",
    "enforce_eager",
    "batch_invariant",
    "attention_backend",
    "transport",
    "download_dir",
)


def add_deployment_arguments(
    parser: argparse.ArgumentParser, *, with_mode: bool = True, several_names: bool = False
) -> None:
    """Adds the flags. A command that defines its own --mode and -k passes `with_mode=False`.

    `several_names` lets --served-model-name take a list, which would take in any positional argument after it.
    """
    add = parser.add_argument_group("models").add_argument
    add("--model", help=f"the target model: a Hugging Face id or a folder (default: {DEFAULT_MODEL})")
    add(
        "--draft-model",
        help="the drafter: the Hugging Face id or folder of a model or a head, or ngram "
        f"(default: none if --model is given, otherwise {DEFAULT_DRAFT_MODEL})",
    )
    add("--revision", help="the target model's branch, tag or commit")
    add("--hf-overrides", type=json_object, default={}, metavar="JSON", help="overrides for the target model's config")
    add(
        "--dtype",
        type=lambda name: _VLLM_DTYPES.get(name, name),
        choices=_DTYPES,
        default="auto",
        help="the target's dtype; auto is the checkpoint's",
    )
    add(
        "--quantization",
        "-q",
        metavar="METHOD",
        help="int8 or int4: quantise the target while loading it, on a CPU; a quantised checkpoint needs no flag",
    )
    add(
        "--draft-dtype",
        choices=(*_DTYPES, *get_args(QuantizationName)),
        default="auto",
        help="the drafter's dtype; on a CPU, auto is int8, or int4 with --quantization, unless --dtype is float32",
    )
    add(
        "--draft-vocab-size",
        type=positive_int,
        metavar="N",
        help="draft only the first N token ids, with an int8 or int4 draft model (default: all)",
    )
    add(
        "--target-device",
        metavar="DEVICE",
        help="the verifier's device: cuda:0, cuda:0,1, cpu, or cores such as cpu:0-5",
    )
    add("--draft-device", metavar="DEVICE", help="the drafter's device: one GPU, cpu, or cores")
    add(
        "--served-model-name",
        nargs="+" if several_names else None,
        metavar="NAME",
        help="the model's name in the OpenAI API and in the metrics" + "; further names are aliases" * several_names,
    )

    add = parser.add_argument_group("GPUs").add_argument
    add(
        "--tensor-parallel-size",
        "-tp",
        type=positive_int,
        metavar="N",
        help="the verifier's tensor-parallel ranks (default: the number of GPUs in --target-device, or 1)",
    )
    add("--rank-python", metavar="PATH", help="the Python interpreter for ranks above 0")
    add(
        "--gpu-memory-utilization",
        type=float,
        metavar="SHARE",
        help="the fraction of each GPU's memory to use (default: 0.9)",
    )
    add("--enforce-eager", action="store_true", default=None, help="do not use CUDA graphs")
    add("--no-enforce-eager", dest="enforce_eager", action="store_false", default=None, help="use them (the default)")
    add(
        "--batch-invariant",
        action=argparse.BooleanOptionalAction,
        default=None,
        help="compute a token's logits with the same bits in any batch (default: on); off may be faster",
    )
    add(
        "--attention-backend",
        type=lambda name: name.lower().replace("triton_attn", "triton"),  # vLLM's are FLASH_ATTN and TRITON_ATTN
        choices=get_args(AttentionBackendName),
        help="the attention kernels; the others need their package and --no-batch-invariant (default: triton)",
    )
    add(
        "--transport",
        choices=("device", "host"),
        help="the memory through which the workers exchange draft tokens and hidden states (default: device)",
    )

    add = parser.add_argument_group("speculation").add_argument
    if with_mode:
        add(
            "--mode",
            choices=get_args(ModeName),
            help=f"how drafting and verification are scheduled (default: {_DEFAULTS.mode})",
        )
        add(
            "--num-speculative-tokens",
            "-k",
            type=int,
            metavar="K",
            help=f"draft tokens per round; in auto mode, the maximum (default: {_DEFAULTS.num_speculative_tokens}, "
            f"or {_QUANTIZED_AUTO_K} in auto mode with int8 or int4)",
        )
    add(
        "--extra-draft-tokens",
        type=int,
        metavar="N",
        help="in modes other than auto, draft K + N tokens per request and verify the most likely, K on average",
    )
    add(
        "--speculative-config",
        type=json_object,
        default={},
        metavar="JSON",
        help="the drafter's settings, as vLLM's JSON",
    )

    add = parser.add_argument_group("capacity").add_argument
    add(
        "--max-num-seqs",
        type=positive_int,
        metavar="N",
        help=f"the maximum number of running sequences, over both batches (default: {_DEFAULTS.max_num_seqs})",
    )
    add(
        "--max-num-batched-tokens",
        type=size,
        metavar="N",
        help="the maximum number of tokens in a forward pass",
    )
    add(
        "--max-model-len",
        type=lambda text: None if text.lower() in ("-1", "auto") else size(text),
        metavar="N",
        help="the maximum number of prompt and output tokens together, as in 8000, 8k or 8K (8192) "
        "(default: auto, which is the model's or what memory allows)",
    )
    add("--block-size", type=positive_int, metavar="N", help="tokens in a KV cache block (default: 16)")
    add("--num-kv-blocks", type=positive_int, metavar="N", help="blocks in the verifier's KV cache")
    add("--draft-num-kv-blocks", type=positive_int, metavar="N", help="blocks in the drafter's KV cache")
    add(
        "--enable-prefix-caching",
        action=argparse.BooleanOptionalAction,
        default=None,
        help="reuse the KV cache of shared prefixes (default: on, but off for bench)",
    )

    add = parser.add_argument_group("limits").add_argument
    for name, kind, unit, help_text in (
        ("max_queued_requests", int, "N", "how many requests may be open beyond --max-num-seqs"),
        ("max_queued_tokens", size, "N", "how many prompt tokens may wait for prefill"),
        ("request_timeout", positive_float, "SECONDS", "the time limit of a request"),
        ("worker_timeout", positive_float, "SECONDS", "how long a worker may be unresponsive before it is reloaded"),
    ):
        add(
            f"--{name.replace('_', '-')}",
            type=kind,
            metavar=unit,
            help=f"{help_text} (default: {getattr(_DEFAULTS, name):.0f})",
        )
    add(
        "--max-prompt-bytes",
        type=positive_int,
        metavar="N",
        help="the size limit of a prompt (default: 32 for each token of the context, and at least 256 KiB)",
    )


def add_tritonserver_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tritonserver", metavar="PATH", help="a tritonserver binary to use instead of the bundled one"
    )


def deployment_from(arguments: argparse.Namespace, *, placement_mode: str | None = None, **engine: Any) -> Deployment:
    """Builds a deployment from parsed flags.

    `engine` overrides the flags' engine settings. CPU cores are divided between the workers as for the mode
    `placement_mode`, which defaults to the deployment's mode.
    """
    flags = vars(arguments) | speculative_flags(arguments)
    stated_quantization = None
    if flags["quantization"] not in (None, *get_args(QuantizationName)):
        stated_quantization, flags["quantization"] = flags["quantization"], None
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
    devices = choose_devices(
        target, draft, mode=placement_mode or settings.mode, drafting=settings.use_drafter, gpus=gpus, ranks=ranks
    )
    if devices[0].kind == "cuda":
        flags["tensor_parallel_size"] = len(devices[0].indices)
    verifier = _worker_settings(flags, "", devices[0])
    deployment = Deployment(
        settings,
        verifier,
        None,
        generation_config=flags.get("generation_config") or "vllm",
        generation_overrides=flags.get("override_generation_config", {}),
        stated_quantization=stated_quantization,
    )
    if not settings.use_drafter:
        return deployment
    if flags["draft_dtype"] == "auto" and verifier.dtype == "float32":
        flags["draft_dtype"] = "float32"
    if flags["draft_dtype"] == "auto" and verifier.quantization and devices[1].kind == "cpu":
        # Beside a fast target, the time that it saves outweighs its lower acceptance.
        flags["draft_dtype"] = "int4"
    if flags["draft_dtype"] in get_args(QuantizationName) and devices[1].kind != "cpu":
        raise StartupError(f"--draft-dtype {flags['draft_dtype']} is for a drafter on the CPU.")
    quantized = flags["draft_dtype"] in ("auto", *get_args(QuantizationName)) and devices[1].kind == "cpu"
    if flags["draft_vocab_size"] and (method == "ngram" or not quantized):
        raise StartupError(DRAFT_VOCABULARY_REFUSAL)
    k_given = (flags | engine).get("num_speculative_tokens") is not None
    if not k_given:
        settings = replace(settings, num_speculative_tokens=default_k(settings.mode, verifier.quantization))
    drafter = _worker_settings(flags, "draft_", devices[1])
    return replace(deployment, engine=settings, drafter=drafter, k_given=k_given)


def default_k(mode: str, quantization: str | None) -> int:
    """Returns the default of --num-speculative-tokens, given the values of --mode and --quantization."""
    if mode == "auto" and quantization in get_args(QuantizationName):
        return _QUANTIZED_AUTO_K
    return _DEFAULTS.num_speculative_tokens


def flags_set(flags: dict[str, Any], names: Iterable[str], prefix: str = "") -> dict[str, Any]:
    """The values of the flags `prefix + name` that are not None, by `name`."""
    return {name: flags[prefix + name] for name in names if flags.get(prefix + name) is not None}


def _engine_settings(flags: dict[str, Any], overrides: dict[str, Any]) -> EngineSettings:
    flags = flags | {"seed": flags.get("engine_seed")}  # some commands have a --seed for their requests
    flags["served_model_name"] = (as_list(flags["served_model_name"]) or [flags["model"]])[0]
    flags["tokenizer"] = flags.get("tokenizer") and _absolute(flags["tokenizer"])
    values = flags_set(flags, EngineSettings.__struct_fields__) | overrides
    if flags["draft_model"] is None and flags.get("num_speculative_tokens"):
        raise StartupError("--num-speculative-tokens needs a drafter; name one with --draft-model.")
    if values.get("num_speculative_tokens") == 0:
        values["mode"] = "plain"
    values["use_drafter"] = flags["draft_model"] is not None and values.get("mode") != "plain"
    if "max_num_batched_tokens" in values:
        values.setdefault("max_num_seqs", min(_DEFAULTS.max_num_seqs, values["max_num_batched_tokens"]))
    return parse_settings(EngineSettings, values)


def _worker_settings(flags: dict[str, Any], prefix: str, device: Device) -> WorkerSettings:
    values = flags_set(flags, _FOR_BOTH_WORKERS) | flags_set(flags, WorkerSettings.__struct_fields__, prefix)
    return parse_settings(WorkerSettings, values | {"model": _absolute(values["model"]), "device": str(device)})


def _absolute(name: str) -> str:
    """Makes a folder's path absolute, and leaves a hub id as it is."""
    return os.path.abspath(os.path.expanduser(name)) if is_local(name) else name
