"""Tiny models with experts, sinks and latent attention."""

import base64
import json
from pathlib import Path

import torch

from support import models

_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 32.0, "original_max_position_embeddings": 64}
GPT_OSS = {
    "num_local_experts": 6,
    "num_experts_per_tok": 2,
    "intermediate_size": 64,
    "head_dim": 16,
    "sliding_window": 8,
    "swiglu_limit": 2.0,
    "rope_parameters": _YARN | {"truncate": False},
}
DEEPSEEK = {
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "n_group": 3,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
}
_ONE_GROUP = {"n_group": 1, "topk_group": 1}
# Each is a family, and its changes for `models.tiny_config`.
MODELS = {
    "gpt_oss": ("gpt_oss", GPT_OSS),
    "deepseek_v3": ("deepseek_v3", DEEPSEEK),
    "kimi_k2": ("deepseek_v3", DEEPSEEK | _ONE_GROUP | {"routed_scaling_factor": 2.827}),
    "deepseek_v2_lite": ("deepseek_v2", DEEPSEEK | _ONE_GROUP | {"q_lora_rank": None, "n_shared_experts": 2}),
    "glm4_moe_lite": ("glm4_moe_lite", DEEPSEEK | _ONE_GROUP | {"rope_interleave": False, "rms_norm_eps": 0.01}),
}


def tiny_model(name, **changes):
    family, sizes = MODELS[name]
    model = models.tiny_model(models.tiny_config(family, **sizes | changes))
    for key, buffer in model.named_buffers():
        if key.endswith("e_score_correction_bias"):
            buffer += torch.randn_like(buffer) * 0.2
    return model


def save(name, model, folder):
    """Saves the model as its family is published. For Kimi K2 that is a config that transformers cannot read."""
    models.save(model, folder)
    if name == "kimi_k2":
        config = json.loads((folder / "config.json").read_text())
        rope = config.pop("rope_parameters")
        config |= {"model_type": "kimi_k2", "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}}
        config |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": {"type": rope.pop("rope_type"), **rope}}
        (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def write_kimi_tokenizer(folder, merged):
    """Writes a tokenizer in Kimi's format, with a token for each byte and then one for each of `merged`."""
    tokens = [bytes([byte]) for byte in range(256)] + merged
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens))
    Path(folder, "tiktoken.model").write_text("".join(lines))
    names = {0: ("[BOS]", True), 1: ("[EOS]", True), 11: ("<|tool_call_begin|>", False)}
    settings = {
        "added_tokens_decoder": {
            len(tokens) + index: {"content": name, "special": special} for index, (name, special) in names.items()
        },
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "tokenizer_class": "TikTokenTokenizer",
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
        "chat_template": "[BOS]{{ messages[0].content }}",
    }
    Path(folder, "tokenizer_config.json").write_text(json.dumps(settings))
