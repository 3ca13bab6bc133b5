"""Reads how a checkpoint is quantised from its config, and refuses a quantisation that nothing here can load."""

import copy
import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from minedraft.checkpoints.files import read_json
from minedraft.checkpoints.multimodal import is_unwrapped

# Where tools other than transformers declare a quantisation. transformers reads only `quantization_config`.
_OTHER_KEYS = ("quantization", "compression_config", "quantize_config", "quant_config")
_OTHER_FILES = (
    "hf_quant_config.json",  # NVIDIA's ModelOpt
    "quantize_config.json",  # AutoGPTQ
    "quant_config.json",  # AutoAWQ
    "quantization_config.json",  # ExLlama, AutoRound
    "quantization_map.json",  # Quanto
    "quant_model_description.json",  # Ascend's ModelSlim
)
# For each of ModelOpt's algorithms: a name, the bits of a code, and the bits of a weight with its scales.
_MODELOPT = {
    "FP8": ("FP8", 8, 8.25),
    "FP8_PER_CHANNEL_PER_TOKEN": ("FP8", 8, 8.25),
    "FP8_PB_WO": ("FP8", 8, 8.25),
    "MXFP8": ("MXFP8", 8, 8.25),
    "NVFP4": ("NVFP4", 4, 4.5),
    "W4A16_NVFP4": ("NVFP4", 4, 4.5),
}
_COMPRESSED_FORMATS = (
    *("int-quantized", "float-quantized", "naive-quantized", "pack-quantized", "mixed-precision"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)
# Quantisation tools leave these layers alone without listing them. llama.cpp leaves only the routers.
ROUTERS = ("gate", "router", "shared_expert_gate")
_EXPANDED = ("kv_b_proj",)  # latent attention cuts this layer into unquantised matrices for each head
_VOCABULARY_LAYERS = ("lm_head", "embed_tokens")
_FIRST_RELEASE_KERNELS = ("avx512", "avx512f", "avx2", "avx512_emulated", "torch")
_FIRST_RELEASE_LIBRARIES = {  # what transformers needs for each method
    "fp8": "accelerate",
    "compressed-tensors": "compressed_tensors",
    "awq": "gptqmodel",
    "gptq": "gptqmodel",
}
_LATER_FAMILIES = ("gpt_oss", "qwen3_5", "llama4")


@dataclass(frozen=True)
class Scheme:
    """A quantisation whose weights MineDraft reads itself. The tensors decide which layers it applies to."""

    method: str  # the config's quant_method
    name: str  # for people
    bits: int  # of a code; the least, if layers differ
    bits_per_weight: float  # in memory, with the scales
    group_sizes: tuple[int, ...] = ()  # how many rows or columns may share a scale
    ignored: tuple[str, ...] = ()  # the layers that stay unquantised: parts of names, globs, or "re:" and a pattern
    symmetric: bool = True
    zeros_less_one: bool = False  # GPTQ's first format stores each zero point minus 1

    def matrix_bytes(self, layer: str, outputs: int, inputs: int) -> int | None:
        """Estimates the memory of a layer's, a table's or an expert's matrix. None if it is not quantised."""
        dense = ROUTERS if self.method == "gguf" else (*ROUTERS, *_VOCABULARY_LAYERS)
        if layer.rpartition(".")[2] in (*dense, *_EXPANDED) or (self.method == "mxfp4" and ".experts" not in layer):
            return None
        if any(_names_layer(pattern, layer) for pattern in self.ignored):
            return None
        return math.ceil(outputs * inputs * self.bits_per_weight / 8)


def scheme_of(config: Any) -> Scheme | None:
    """The scheme of a transformers config. None if it is unquantised, or if transformers' own layers must run it."""
    scheme = parse_scheme(declaration_of(config))
    return None if scheme is None or _keeps_first_release_tokens(config, scheme.method) else scheme


def _keeps_first_release_tokens(config: Any, method: str) -> bool:
    """The first release ran transformers' quantised layers, which round differently. Naming its kernels keeps that."""
    if os.environ.get("MINEDRAFT_KERNELS") not in _FIRST_RELEASE_KERNELS or method not in _FIRST_RELEASE_LIBRARIES:
        return False
    later = is_unwrapped(config) or config.model_type.startswith(_LATER_FAMILIES) or hasattr(config, "kv_lora_rank")
    return not later and find_spec(_FIRST_RELEASE_LIBRARIES[method]) is not None


def needs_library_layers(config: Any) -> bool:
    """Whether it is quantised in a way that only transformers' own layers can run."""
    return bool(declaration_of(config)) and scheme_of(config) is None


def declaration_of(config: Any) -> Any:
    """The `quantization_config` of a transformers config or of its text model, if there is one."""
    own = getattr(config, "quantization_config", None)
    return own or getattr(config.get_text_config(), "quantization_config", None)


def without_declaration(config: Any) -> Any:
    """Returns a copy of a transformers config that describes the same model, unquantised."""
    plain = copy.deepcopy(config)
    for part in (plain, plain.get_text_config()):
        vars(part).pop("quantization_config", None)
    return plain


def attach_declaration(folder: Path, config: Any) -> None:
    """Gives a transformers config the quantisation that ModelOpt declares in a file of its own."""
    declared = read_json(folder / "hf_quant_config.json").get("quantization")
    if isinstance(declared, dict) and not getattr(config, "quantization_config", None):
        config.quantization_config = declared | {"quant_method": "modelopt"}


def other_declaration(folder: Path, config: Mapping[str, Any]) -> str | None:
    """Returns the place where the checkpoint declares a quantisation that transformers does not read, if any."""
    places = [name for name in _OTHER_FILES if (folder / name).exists()]
    places += [f"the key '{key}' of its config.json" for key in _OTHER_KEYS if config.get(key)]
    return places[0] if places else None


def quantisation_problem(folder: Path, config: Mapping[str, Any], declared: Any) -> str | None:
    """Returns why the weights cannot be read, or None. `declared` is the config's `quantization_config`."""
    if not declared:
        place = other_declaration(folder, config)
        return place and (
            f"its quantisation is declared only in {place}, which transformers does not read. "
            "Use unquantised weights, or a checkpoint with a quantization_config in its config.json"
        )
    values = declared.to_dict() if hasattr(declared, "to_dict") else declared
    if not isinstance(values, dict):
        return "the quantization_config in its config.json is not an object"
    if (
        parse_scheme(values) or values.get("load_in_4bit") or values.get("load_in_8bit")
    ):  # the last two are bitsandbytes
        return None
    method = _method(values)
    if method == "modelopt":
        return f"ModelOpt's quant_algo {values.get('quant_algo')!r} is not one of {', '.join(_MODELOPT)}"
    from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING  # imports torch

    if isinstance(method, str) and method in AUTO_QUANTIZATION_CONFIG_MAPPING:
        return None
    return f"its config.json has the quant_method {method!r}, a quantisation that transformers cannot load"


def _method(values: Mapping[str, Any]) -> Any:
    return values.get("quant_method") or ("modelopt" if "quant_algo" in values else None)


def parse_scheme(declared: Any) -> Scheme | None:
    """The scheme of a `quantization_config`, as `scheme_of` gives it."""
    values = declared.to_dict() if hasattr(declared, "to_dict") else declared
    if not isinstance(values, dict) or not isinstance(method := _method(values), str) or method not in _PARSERS:
        return None
    try:
        return _PARSERS[method](values)
    except (AttributeError, KeyError, TypeError, ValueError):  # a malformed config, which transformers then reports
        return None


def _sizes(*sizes: Any) -> tuple[int, ...]:
    """Leaves out None and -1, which stand for a whole row."""
    return tuple(int(size) for size in sizes if size and size > 0)


def _ignored(values: Mapping[str, Any]) -> tuple[str, ...]:
    keys = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")
    return tuple(str(pattern) for key in keys for pattern in values.get(key) or ())


def _names_layer(pattern: str, layer: str) -> bool:
    # A multimodal checkpoint's patterns have a prefix that its text model's layers lack.
    pattern, layer = (each.replace("language_model.", "") for each in (pattern, layer))
    if pattern.startswith("re:"):
        return re.match(pattern.removeprefix("re:"), layer) is not None
    return fnmatchcase(f".{layer}.", f"*.{pattern}.*")


def _integer_bits(bits: int, group_sizes: tuple[int, ...], symmetric: bool) -> float:
    """A group has a 16-bit scale and may have an 8-bit zero point. The kernels' groups have at most 128 inputs."""
    return bits + (16 if symmetric else 24) / min((128, *group_sizes))


def _fp8(values: Mapping[str, Any]) -> Scheme:
    sizes = _sizes(*(values.get("weight_block_size", (128, 128)) or ()))
    return Scheme("fp8", "FP8", 8, 8 + 32 / min((128, *sizes[1:])), sizes, _ignored(values))


def _awq(values: Mapping[str, Any]) -> Scheme | None:
    layout = str(values.get("version") or values.get("format") or "gemm").lower()
    if values.get("bits", 4) != 4 or layout != "gemm":
        return None
    sizes = _sizes(values.get("group_size", 128))
    return Scheme("awq", "AWQ, 4 bits", 4, _integer_bits(4, sizes, False), sizes, _ignored(values), symmetric=False)


def _gptq(values: Mapping[str, Any]) -> Scheme | None:
    bits, layout = values["bits"], values.get("checkpoint_format") or values.get("format") or "gptq"
    dynamic = values.get("dynamic") or {}  # GPTQModel's settings for single layers; "-:" leaves them unquantised
    if bits not in (4, 8) or layout not in ("gptq", "gptq_v2") or values.get("is_marlin_format"):
        return None
    if values.get("pack_dtype", "int32") != "int32" or values.get("adapter") or values.get("rotation"):
        return None
    if any(each.get("bits", bits) != bits for each in dynamic.values()):
        return None
    sizes = _sizes(values.get("group_size", 128), *(each.get("group_size") for each in dynamic.values()))
    ignored = (*_ignored(values), *(f"re:{key[2:]}" for key in dynamic if key.startswith("-:")))
    symmetric = bool(values.get("sym", True))
    in_memory = _integer_bits(bits, sizes, symmetric)
    return Scheme("gptq", f"GPTQ, {bits} bits", bits, in_memory, sizes, ignored, symmetric, layout == "gptq")


def _compressed_tensors(values: Mapping[str, Any]) -> Scheme | None:
    groups = list(values["config_groups"].values())
    weights = [group["weights"] for group in groups if group.get("weights")]
    layouts = {values.get("format"), *(group["format"] for group in groups if group.get("format"))}
    sparse = (values.get("sparsity_config") or {}).get("format", "dense") != "dense"
    if sparse or values.get("transform_config") or not layouts.issubset(_COMPRESSED_FORMATS):
        return None
    if values.get("quantization_status", "compressed") not in ("compressed", "frozen"):
        return None
    if any(each["num_bits"] not in (4, 8) for each in weights):
        return None
    sizes = _sizes(
        *(size for each in weights for size in (each.get("group_size"), *(each.get("block_structure") or ())))
    )
    least = min(weights, key=lambda each: each["num_bits"])
    bits, symmetric, group = least["num_bits"], least.get("symmetric", True), _sizes(least.get("group_size"))
    if least.get("type", "int") == "int":
        name, in_memory = f"int{bits}", _integer_bits(bits, group, symmetric)
    elif bits == 4:
        name, in_memory = ("NVFP4", 4.5) if group == (16,) else ("MXFP4", 4.25)
    else:
        name, in_memory = "FP8", 8.25
    return Scheme(
        "compressed-tensors", f"compressed-tensors {name}", bits, in_memory, sizes, _ignored(values), symmetric
    )


def _modelopt(values: Mapping[str, Any]) -> Scheme:
    name, bits, in_memory = _MODELOPT[str(values["quant_algo"]).upper()]
    return Scheme("modelopt", f"ModelOpt {name}", bits, in_memory, (128, 32), _ignored(values))


_PARSERS: dict[str, Callable[[Mapping[str, Any]], Scheme | None]] = {
    "fp8": _fp8,
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "gguf": lambda values: Scheme(
        "gguf", f"GGUF {values['file_type']}", 4, values["bits_per_weight"]
    ),  # gguf_folder.py
    "mxfp4": lambda values: Scheme("mxfp4", "MXFP4", 4, 4.25, (32,), _ignored(values)),
}
