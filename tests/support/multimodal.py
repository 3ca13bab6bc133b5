"""Tiny random multimodal checkpoints, with the tensor names of the published ones."""

import os

import torch
import transformers
from safetensors.torch import load_file, save_file

from support import models, sparse
from support.oracle import Oracle

# Tests that start processes run one family, unless this is set.
EVERY_FAMILY = os.environ.get("MINEDRAFT_TEST_FAMILIES") == "all"
HYBRID = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
    "mtp_num_hidden_layers": 1,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
# The chunks and the steps of the queries' scale are short, so that a test's sequences cross several.
_LLAMA4 = {"attention_chunk_size": 12, "floor_scale": 8, "attn_scale": 0.5, "no_rope_layers": [1, 0], "head_dim": 16}
_LLAMA4 |= {"num_local_experts": 4, "intermediate_size": 32, "intermediate_size_mlp": 48, "moe_layers": [1]}
_MINISTRAL_ROPE = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 256.0, "original_max_position_embeddings": 8}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "num_position_embeddings": 4}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
_VISION |= {"image_size": 16, "patch_size": 8}
_LLAMA4_VISION = _VISION | dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 16)
# For each: the wrapper's model_type, the text model's, its config and the vision tower's.
FAMILIES = {
    "qwen3.5": ("qwen3_5", "qwen3_5_text", HYBRID, _QWEN_VISION),
    "qwen3.5 moe": (
        *("qwen3_5_moe", "qwen3_5_moe_text"),
        *(HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 24}, _QWEN_VISION),
    ),
    "mistral small 3": ("mistral3", "mistral", {"sliding_window": None}, _VISION),
    "ministral 3": (
        *("mistral3", "ministral3"),
        *({"head_dim": 16, "rope_parameters": _MINISTRAL_ROPE | {"llama_4_scaling_beta": 0.5}}, _VISION),
    ),
    "llama 4": ("llama4", "llama4_text", _LLAMA4, _LLAMA4_VISION),
    "kimi k2.5": ("kimi_k25", "deepseek_v3", sparse.DEEPSEEK, _VISION),
}


def tiny_wrapper(name, tied=False, **changes):
    wrapper, family, sizes, vision = FAMILIES[name]
    text = models.tiny_config(family, **sizes | changes).to_dict()
    config = transformers.AutoConfig.for_model(
        wrapper, text_config=text, vision_config=vision, tie_word_embeddings=tied
    )
    model = models.tiny_model(config, auto_class=transformers.AutoModelForImageTextToText)
    for key, tensor in model.named_parameters():
        if key.endswith("A_log"):  # a state that decays slowly shows an error in any earlier token
            tensor.copy_(torch.linspace(-5, -1, len(tensor)))
    return model


def save_published(model, folder):
    """Saves it with the published names. transformers calls Kimi K2.5's layers `blocks`."""
    models.save(model, folder)
    tensors = load_file(folder / "model.safetensors")
    renamed = {key.replace("model.blocks.", "model.layers."): tensor.clone() for key, tensor in tensors.items()}
    save_file(renamed, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


def wrapper_oracle(folder):
    return Oracle(folder, transformers.AutoModelForImageTextToText)
