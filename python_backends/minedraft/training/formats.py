"""Writes a trained head in a published format: the EAGLE authors' for EAGLE, and speculators' for the others."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from minedraft.checkpoints.architecture import Architecture
from minedraft.drafters.heads.base import LlamaDraftHead
from minedraft.drafters.heads.weights import checkpoint_tensors

_CLASSES = {
    "eagle3": "Eagle3DraftModel",
    "mtp": "MTPDraftModel",
    "dflash": "DFlashDraftModel",
    "dspark": "DSparkDraftModel",
}
_SPECULATORS_VERSION = "0.9.0"  # the release whose format is written
_MARKOV_RANK = 256


@dataclass(frozen=True)
class HeadOptions:
    """The choices for a new head that do not follow from the target's config."""

    drafts: int  # in one round
    layers: int  # for DFlash and DSpark; the other heads have one
    aux_layers: tuple[int, ...]
    mask_token: int
    draft_vocab_size: int


def default_aux_layers(target: Architecture) -> tuple[int, ...]:
    """EAGLE-3's choice of an early, a middle and a late layer, adapted for shallow targets."""
    depth = len(target.layers)
    return (2, depth // 2, depth - 3) if depth > 7 else tuple(sorted({0, depth // 2, depth}))


def new_config(method: str, target_name: str, target: Architecture, options: HeadOptions) -> dict[str, Any]:
    """The contents of a new head's config.json."""
    text = target.config.get_text_config()
    full = min((layer for layer in target.layers if not layer.recurrent), key=lambda layer: layer.head_dim)
    block = method in ("dflash", "dspark")
    layers = {
        # speculators has MTP and block heads only with Qwen3's layers.
        "model_type": "llama" if method.startswith("eagle") else "qwen3",
        "vocab_size": target.vocab_size,
        "hidden_size": target.hidden_size,
        "intermediate_size": getattr(text, "intermediate_size", None) or 4 * target.hidden_size,
        "num_hidden_layers": options.layers if block else 1,
        "num_attention_heads": text.num_attention_heads,
        # initial.py makes a block head's attention copy whole hidden states, which needs a KV head for each head.
        "num_key_value_heads": text.num_attention_heads if block else full.kv_heads,
        "attention_bias": block,
        "head_dim": full.head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": target.context,
        "rope_theta": 10_000.0,
    }
    if method == "eagle":
        return {"architectures": ["LlamaForCausalLM"], "bias": True, **layers}
    specific: dict[str, Any] = {} if method == "mtp" else {"draft_vocab_size": options.draft_vocab_size}
    if method == "eagle3":
        specific |= {"eagle_aux_hidden_state_layer_ids": list(options.aux_layers), "norm_before_residual": True}
    elif block:
        specific |= {"aux_hidden_state_layer_ids": list(options.aux_layers), "mask_token_id": options.mask_token}
        specific |= {"sample_from_anchor": method == "dspark", "block_size": options.drafts + (method == "dflash")}
    if method == "dspark":
        specific |= {"markov_rank": min(_MARKOV_RANK, target.hidden_size // 4), "markov_head_type": "vanilla"}
        specific |= {"enable_confidence_head": True, "confidence_head_with_markov": True}
    return {
        "architectures": [_CLASSES[method]],
        "speculators_model_type": method,
        "speculators_version": _SPECULATORS_VERSION,
        "speculators_config": {
            "algorithm": method,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": options.drafts}],
            "verifier": {"name_or_path": target_name, "architectures": target.config.architectures or []},
        },
        "transformer_layer_config": layers,
        **specific,
    }


def save_head(folder: Path, config: dict[str, Any], model: LlamaDraftHead, dtype: torch.dtype) -> None:
    """Writes config.json and the weights. The target's tensors are omitted unless the format requires them."""
    tensors = {
        name: each.to("cpu", dtype if each.is_floating_point() else None)
        for name, each in checkpoint_tensors(model).items()
    }
    kind = config.get("speculators_model_type", "eagle")
    if model.d2t is not None:
        ids = tensors["d2t"] + torch.arange(len(model.d2t))
        tensors["t2d"] = torch.zeros(model.embed_tokens.num_embeddings, dtype=torch.bool).index_fill_(0, ids, True)
    elif kind != "eagle3":
        del tensors["lm_head.weight"]
    if not kind.startswith("eagle"):
        del tensors["embed_tokens.weight"]
    folder.mkdir(parents=True, exist_ok=True)
    save_file({name: each.clone() for name, each in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(
        json.dumps({**config, "dtype": str(dtype).removeprefix("torch.")}, indent=2) + "\n"
    )
