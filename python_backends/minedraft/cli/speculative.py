"""Translates vLLM's --speculative-config into the equivalent flags."""

import argparse
import json
from typing import Any, get_args

from minedraft.checkpoints.hub import is_local
from minedraft.cli.common import report
from minedraft.errors import StartupError
from minedraft.settings import MethodName

_NGRAM_NAMES = ("ngram", "[ngram]")
_FLAGS = {
    "model": "draft_model",
    "method": "draft_method",
    "num_speculative_tokens": "num_speculative_tokens",
    "revision": "draft_revision",
    "max_model_len": "draft_max_model_len",
    "enforce_eager": "draft_enforce_eager",
    "prompt_lookup_min": "draft_prompt_lookup_min",
    "prompt_lookup_max": "draft_prompt_lookup_max",
}
# These keys tune vLLM's speed, or repeat what the checkpoint says. None can change an output.
_IGNORED = (
    *("draft_tensor_parallel_size", "draft_sample_method", "parallel_drafting", "quantization", "code_revision"),
    *("attention_backend", "moe_backend", "draft_load_config", "disable_padded_drafter_batch"),
    *("use_local_argmax_reduction", "disable_by_batch_size", "speculative_token_schedule"),
    "num_speculative_tokens_per_batch_size",
)


def speculative_flags(arguments: argparse.Namespace) -> dict[str, Any]:
    """Merges --speculative-config with the drafter's flags. Raises if they conflict.

    `draft_model` is None if there is no drafter, or if the `mtp` layer comes from the target's checkpoint.
    """
    flags = {"draft_model": arguments.draft_model}
    for key, value in arguments.speculative_config.items():
        if value is None or (key, value) == ("rejection_sample_method", "standard"):
            continue
        if key in _IGNORED:
            report(f"--speculative-config: {key} has no effect here")
        elif key not in _FLAGS:
            raise StartupError(f"--speculative-config: {key}={json.dumps(value)} is not supported.")
        elif getattr(arguments, _FLAGS[key], None) not in (None, value):
            raise StartupError(
                f"--speculative-config sets {key}, and --{_FLAGS[key].replace('_', '-')} says otherwise."
            )
        elif key == "model" and not isinstance(value, str):
            raise StartupError("--speculative-config: model must be a hub id or a folder.")
        else:
            flags[_FLAGS[key]] = _method(value) if key == "method" else value

    method, model = flags.get("draft_method"), flags["draft_model"]
    if method == "ngram" or (method is None and model in _NGRAM_NAMES and not is_local(model)):
        if model not in (None, *_NGRAM_NAMES):
            raise StartupError(f"The ngram method has no model, and '{model}' is named.")
        flags.update(draft_method="ngram", draft_model="ngram")
        shortest, longest = (flags.get(f"draft_prompt_lookup_{end}") for end in ("min", "max"))
        if shortest is None and longest == 1:
            flags["draft_prompt_lookup_min"] = 1
        if longest is None and shortest is not None:
            flags["draft_prompt_lookup_max"] = shortest
    elif model is None and method not in (None, "mtp", "draft_model"):
        raise StartupError(f"--speculative-config: the {method} method needs a model.")
    return flags


def _method(name: Any) -> str:
    """Maps vLLM's name for a drafting method to ours."""
    if isinstance(name, str) and name.endswith("_mtp"):  # vLLM has a name for each model family
        return "mtp"
    if name == "ngram_gpu":
        return "ngram"
    methods = get_args(MethodName)[1:]
    if name not in methods:
        raise StartupError(
            f"--speculative-config: method={json.dumps(name)} is not supported; use {', '.join(methods)}."
        )
    return str(name)
