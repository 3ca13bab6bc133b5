"""Translates a GGUF file's metadata and tensor names into transformers' config and names.

transformers' own translation leaves out RoPE scaling and some head sizes, and so would serve some models wrongly.
"""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from minedraft.errors import StartupError

# By general.architecture. llama.cpp calls Mistral and Mixtral `llama` too.
_MODEL_TYPES = {"llama": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "qwen3moe": "qwen3_moe", "gemma3": "gemma3_text"}
_NAMES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    "ffn_gate_inp": "mlp.gate",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    **{f"ffn_{part}_exps": f"mlp.experts.{{}}.{part}_proj" for part in ("gate", "up", "down")},
}
_GEMMA_NAMES = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_MIXTRAL_NAMES = {
    f"ffn_{part}_exps": f"block_sparse_moe.experts.{{}}.{name}"
    for part, name in (("gate", "w1"), ("down", "w2"), ("up", "w3"))
}


def tensor_name(name: str, model_type: str) -> str | None:
    """transformers' name for a tensor, or None if it has none. In stacked experts, {} is an expert's number."""
    layer, _, kind = name.rpartition(".")
    if match := re.fullmatch(r"blk\.(\d+)\.(\w+)", layer):
        names = _LAYER_NAMES | {"gemma3_text": _GEMMA_NAMES, "mixtral": _MIXTRAL_NAMES}.get(model_type, {})
        return f"model.layers.{match[1]}.{names[match[2]]}.{kind}" if match[2] in names else None
    return f"{_NAMES[layer]}.{kind}" if layer in _NAMES else None


def model_config(
    name: str, metadata: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]], rope_factors: Any
) -> dict[str, Any]:
    """The contents of config.json. `rope_factors` is the tensor rope_freqs, if there is one.

    Raises KeyError if the file lacks a value or a tensor that it must have.
    """
    family = metadata["general.architecture"]
    if family not in _MODEL_TYPES:
        raise StartupError(
            f"'{name}' is a GGUF file of the architecture '{family}'. Only {', '.join(_MODEL_TYPES)} are read."
        )
    values = {key.removeprefix(f"{family}."): value for key, value in metadata.items()}
    hidden, heads = values["embedding_length"], values["attention.head_count"]
    head_dim = values.get("attention.key_length", hidden // heads)
    if values.get("rope.dimension_count", head_dim) != head_dim:
        raise StartupError(f"'{name}' rotates only a part of each attention head, which is not read from GGUF.")
    config = {
        "model_type": _MODEL_TYPES[family],
        "vocab_size": shapes["token_embd.weight"][0],
        "hidden_size": hidden,
        "intermediate_size": values["feed_forward_length"],
        "num_hidden_layers": values["block_count"],
        "num_attention_heads": heads,
        "num_key_value_heads": values.get("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "max_position_embeddings": values["context_length"],
        "rms_norm_eps": values["attention.layer_norm_rms_epsilon"],
        "rope_parameters": _rope(name, values, head_dim, rope_factors),
        "tie_word_embeddings": "output.weight" not in shapes,
        "attention_bias": "blk.0.attn_output.bias" in shapes,
        "bos_token_id": values.get("tokenizer.ggml.bos_token_id"),
        "pad_token_id": None,
    }
    if experts := values.get("expert_count"):
        config["num_experts_per_tok"] = values["expert_used_count"]
        if family == "llama":
            return config | {"model_type": "mixtral", "num_local_experts": experts}
        width = shapes["blk.0.ffn_gate_exps.weight"][1]
        return config | {"num_experts": experts, "moe_intermediate_size": width, "norm_topk_prob": True}
    if family == "gemma3":
        local = {"rope_type": "default", "rope_theta": values.get("rope.freq_base_swa", 10000.0)}
        config["rope_parameters"] = {"full_attention": config["rope_parameters"], "sliding_attention": local}
        config["sliding_window"] = values["attention.sliding_window"]
        config["final_logit_softcapping"] = values.get("final_logit_softcapping")
        # The file does not have this. llama.cpp too knows the 27B model by its number of layers.
        config["query_pre_attn_scalar"] = hidden // heads if values["block_count"] == 62 else head_dim
    return config


def _rope(name: str, values: Mapping[str, Any], head_dim: int, factors: Any) -> dict[str, Any]:
    theta, kind = values.get("rope.freq_base", 10000.0), values.get("rope.scaling.type", "linear")
    scaling = {
        key.removeprefix("rope.scaling."): each for key, each in values.items() if key.startswith("rope.scaling.")
    }
    factor = 1.0 if kind == "none" else scaling.get("factor") or values.get("rope.scale_linear") or 1.0
    plain = scaling.keys() <= {"type", "factor", "original_context_length", "finetuned"}
    if factors is not None:
        if factor == 1 and (llama3 := _llama3_rope(theta, head_dim, factors)):
            return llama3
    elif factor == 1:
        return {"rope_type": "default", "rope_theta": theta}
    elif plain and kind == "linear":
        return {"rope_type": kind, "rope_theta": theta, "factor": factor}
    elif plain and kind == "yarn":
        original = scaling.get("original_context_length", values["context_length"])
        return {"rope_type": kind, "rope_theta": theta, "factor": factor, "original_max_position_embeddings": original}
    raise StartupError(
        f"'{name}' scales RoPE in a way that is not read from GGUF: only linear, YaRN and Llama 3's are."
    )


def _llama3_rope(theta: float, head_dim: int, factors: Any) -> dict[str, Any] | None:
    """GGUF has only what divides each frequency. Returns Llama 3's parameters, if they give those numbers."""
    factor, original, low, high = float(factors.max()), 8192, 1.0, 4.0
    turns = original / (2 * math.pi * theta ** (np.arange(0, head_dim, 2) / head_dim))
    unscaled = np.clip((turns - low) / (high - low), 0, 1)
    if factors.shape != turns.shape or not np.allclose(factors, 1 / ((1 - unscaled) / factor + unscaled), rtol=1e-4):
        return None
    scaling = {"factor": factor, "low_freq_factor": low, "high_freq_factor": high}
    return {"rope_type": "llama3", "rope_theta": theta, "original_max_position_embeddings": original, **scaling}
