"""Reads a checkpoint's weights into a transformers model, and checks that the two agree."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, GenerationConfig

from minedraft.checkpoints.architecture import refusal
from minedraft.checkpoints.files import reason_of
from minedraft.checkpoints.multimodal import TEXT_NAMES, is_unwrapped, text_name
from minedraft.checkpoints.quantisation import scheme_of
from minedraft.checkpoints.tensors import StoredTensors, first_quantised_weight
from minedraft.errors import StartupError
from minedraft.runtime.stored_layers import StoredLayers

# Constants that older code saved beside the weights: RoPE's tables, causal masks and Transformer Engine's state.
_SAVED_CONSTANTS = re.compile(
    r"\.(rotary_emb\.\w+|inv_freq|masked_bias|causal_mask|(attn|attention)\.bias|_extra_state)$"
)
# A quantised checkpoint's scales for activations and KV. They go unused where those are not quantised.
_ACTIVATION_SCALES = re.compile(r"\.(input|activation|output|q|k|v|kv|prob)_(scale|zero_point)$")


def read_weights(name: str, model_class: Any, folder: str | None, **options: Any) -> Any:
    """Loads a transformers model for inference, from `folder` or from the option `state_dict`.

    Refuses a checkpoint that lacks a tensor, has one of the wrong shape, or has one that its layer would not use.
    Layers in a quantised format that we read become `StoredLinear`, and their weights stay in the files.
    """
    if scheme_of(options["config"]):
        tensors = StoredTensors(name, Path(folder)) if folder else options["state_dict"]
        layers = StoredLayers(name, model_class, tensors, options["config"], options["dtype"])
        plain = {"config": layers.config, "state_dict": layers.state, "dtype": options["dtype"]}
        model = read_weights(name, layers.model_class, None, **plain)
        layers.install(model)
        return model.to(options.get("device_map", "cpu"))
    if folder and is_unwrapped(options.get("config")):
        options["key_mapping"] = dict(TEXT_NAMES)
    # glibc would keep up to 64 MB for each of transformers' loading threads, which malloc_trim does not release.
    os.environ.setdefault("HF_DEACTIVATE_ASYNC_LOAD", "1")
    try:
        model, report = model_class.from_pretrained(
            folder,
            attn_implementation="eager",
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # they are reported below, by name
            generation_config=GenerationConfig(),  # transformers' own generation is never used
            **options,
        )
    except Exception as error:  # a truncated file, a bad config, a missing quantisation library
        raise _explain(name, folder, options.get("config"), error) from error

    def located(key: str) -> str:
        files = StoredTensors(name, Path(folder)).files if folder else {}
        return next((f"{each} in {file.name}" for each, file in files.items() if key in (each, text_name(each))), key)

    if model.base_model is model and hasattr(model, "model"):  # Llama 4 gives the prefix that it has in its wrapper
        model.base_model_prefix = "model"
    quantised = getattr(model, "hf_quantizer", None) or getattr(options.get("config"), "quantization_config", None)
    if unused := _in_running_layers(model, report["unexpected_keys"], quantised=bool(quantised)):
        raise refusal(
            name,
            f"the tensor {located(min(unused))} would go unused, so its config.json does not describe these weights. "
            "They may be quantised, or of another family",
        )
    if report["missing_keys"]:
        raise refusal(
            name, f"its checkpoint lacks the tensor {min(report['missing_keys'])}, which its config.json calls for"
        )
    if report["mismatched_keys"]:
        key, stored, wanted = min(report["mismatched_keys"])
        raise refusal(name, f"the tensor {located(key)} is {list(stored)}, and its config.json makes it {list(wanted)}")
    if folder and not quantised and (weight := first_quantised_weight(Path(folder))):
        raise refusal(name, f"the tensor {weight}, and its config.json declares no quantisation")
    return model.eval().requires_grad_(False)


def _explain(name: str, folder: str | None, config: Any, error: Exception) -> StartupError:
    """Finds the file that made loading fail. transformers names none."""
    if folder:
        StoredTensors(name, Path(folder))  # raises for an index or a weight file that cannot be read
        try:
            with torch.device("meta"):
                AutoModelForCausalLM.from_config(config, attn_implementation="eager")
        except Exception:
            return refusal(name, f"transformers cannot build a model from its config.json ({reason_of(error)})")
    indexes = [index.name for index in Path(folder).glob("*.index.json")] if folder else []
    files = " and ".join(["config.json", *indexes])
    return StartupError(f"Cannot load the weights of '{name}' as described by its {files}: {reason_of(error)}.")


def _in_running_layers(model: Any, keys: Iterable[str], *, quantised: bool) -> list[str]:
    """Returns the unused tensors that belong to a layer that text generation runs.

    The others belong to parts that the model lacks or never calls, such as MTP layers and vision towers.
    """
    decoder = model.get_decoder()
    # The containers above the layers are left out, because those other parts are found in them.
    containers = {decoder, *(child for child in decoder.children() if isinstance(child, nn.ModuleList))}
    running = {*decoder.modules(), model.get_output_embeddings()} - containers
    paths = {path for path, module in model.named_modules(remove_duplicate=False) if module in running}
    prefixes = tuple(
        {f"{each}." for path in paths for each in (path, path.removeprefix(f"{model.base_model_prefix}."))}
    )
    return [
        key
        for key in keys
        if key.startswith(prefixes)
        and not _SAVED_CONSTANTS.search(key)
        and not (quantised and _ACTIVATION_SCALES.search(key))
    ]
