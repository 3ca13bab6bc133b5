"""The model families that the native forward runs, and how each differs from Llama."""

import os
from dataclasses import dataclass
from typing import Any

from minedraft.checkpoints.architecture import LATENT_FAMILIES
from minedraft.checkpoints.quantisation import needs_library_layers
from minedraft.checkpoints.recurrent import HYBRID_FAMILIES
from minedraft.runtime.models.llama import is_llama_shaped

_LATER_FAMILIES = ("gpt_oss", *HYBRID_FAMILIES, *LATENT_FAMILIES)  # which the first release did not serve
_OTHER_FAMILIES = (
    *("smollm3", "gemma", "gemma2", "gemma3", "gemma3_text", "granite", "phi3", "ministral3"),
    *("mixtral", "qwen3_moe", *_LATER_FAMILIES),
)
_ACTIVATIONS = {"silu": 0, "gelu_pytorch_tanh": 1, "gelu_new": 1}  # `Activation` in csrc/llama.h
# The first release ran the other families on the generic forward, which rounds differently. Naming one of its
# instruction sets keeps its seeded tokens.
_FIRST_RELEASE_KERNELS = ("avx512", "avx512f", "avx2", "avx512_emulated")


def has_native_forward(config: Any, *, keep_seeded_tokens: bool) -> bool:
    """Whether to run this model on the native forward. `keep_seeded_tokens` is for an unquantised target."""
    if is_llama_shaped(config):
        return True
    keep_seeded_tokens &= config.model_type not in _LATER_FAMILIES
    # Its queries would have no bias, beside a latent that has one. DeepSeek-V2's other router is not in `ROUTINGS`.
    if config.model_type in LATENT_FAMILIES and (
        config.attention_bias or (config.model_type == "deepseek_v2" and config.topk_method != "greedy")
    ):
        return False
    return (
        config.model_type in _OTHER_FAMILIES
        and _activation(config.get_text_config()) in _ACTIVATIONS
        and not needs_library_layers(config)
        and not (keep_seeded_tokens and os.environ.get("MINEDRAFT_KERNELS") in _FIRST_RELEASE_KERNELS)
    )


@dataclass(frozen=True)
class FamilyOptions:
    """What a family's model code computes differently from Llama's, other than by having other modules."""

    activation: int
    # For each layer: the arguments that select its table from the rotary module, or None if it has no RoPE.
    rope_arguments: tuple[tuple[str, ...] | None, ...]
    attention_scale: float
    attention_softcap: float = 0.0
    logit_softcap: float = 0.0
    embedding_scale: float = 1.0  # Gemma's is not here: its embedding module applies it
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    gated_attention: bool = False
    # Queries are multiplied by 1 + strength * log(1 + position // interval). This is (interval, strength).
    query_scaling: tuple[int, float] | None = None

    @classmethod
    def of(cls, model_config: Any, head_dim: int) -> "FamilyOptions":
        config = model_config.get_text_config()
        family, count = config.model_type, config.num_hidden_layers
        options: dict[str, Any] = {"rope_arguments": ((),) * count, "attention_scale": head_dim**-0.5}
        if family == "smollm3":  # in spite of its name, the list has a 1 for each layer with RoPE
            options["rope_arguments"] = tuple(() if rotates else None for rotates in config.no_rope_layers[:count])
        if family in ("gemma2", "gemma3_text"):
            options["attention_scale"] = config.query_pre_attn_scalar**-0.5
        if model_config.model_type in ("gemma2", "gemma3_text"):  # Gemma 3 with a vision tower ignores it
            options["logit_softcap"] = config.final_logit_softcapping or 0.0
        if family == "gemma2":
            options["attention_softcap"] = config.attn_logit_softcapping or 0.0
        if family == "gemma3_text":
            options["rope_arguments"] = tuple((kind,) for kind in config.layer_types[:count])
        if family in HYBRID_FAMILIES:
            options["gated_attention"] = True
        if family == "ministral3":
            rope = config.rope_parameters
            options["query_scaling"] = rope["original_max_position_embeddings"], rope["llama_4_scaling_beta"]
        if family == "granite":
            options["attention_scale"], options["logit_scale"] = config.attention_multiplier, 1 / config.logits_scaling
            options["embedding_scale"] = config.embedding_multiplier
            options["residual_scale"] = config.residual_multiplier
        return cls(_ACTIVATIONS[_activation(config)], **options)


def _activation(config: Any) -> str:
    key = "hidden_activation" if config.model_type in ("gemma2", "gemma3_text") else "hidden_act"
    return str(getattr(config, key))
