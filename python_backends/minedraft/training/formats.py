"""A new head's config in its published format, and saving it: the authors' for EAGLE, speculators' for the others."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from minedraft.checkpoints.architecture import Architecture
from minedraft.drafters.network import OwnNetwork
from minedraft.drafters.weights import published_tensors

_CLASSES = {
    "eagle3": "Eagle3DraftModel",
    "mtp": "MTPDraftModel",
    "dflash": "DFlashDraftModel",
    "dspark": "DSparkDraftModel",
}
_SPECULATORS_VERSION = "0.9.0"  # whose format this is
_MARKOV_RANK = 256


@dataclass(frozen=True)
class Shape:
    drafts: int  # that it learns to make in a round
    layers: int  # of a block head; a chain has one
    taps: tuple[int, ...]
    mask_token: int
    draft_vocab_size: int


def default_taps(target: Architecture) -> tuple[int, ...]:
    depth = len(target.layers)
    return (2, depth // 2, depth - 3) if depth > 7 else tuple(sorted({0, depth // 2, depth}))


def new_config(method: str, target_name: str, target: Architecture, shape: Shape) -> dict[str, Any]:
    text, full = target.config.get_text_config(), min(target.layers, key=lambda layer: layer.head_dim)
    block = method in ("dflash", "dspark")
    layers = {
        # speculators has MTP and block heads only with Qwen3's layers.
        "model_type": "llama" if method.startswith("eagle") else "qwen3",
        "vocab_size": target.vocab_size,
        "hidden_size": target.hidden_size,
        "intermediate_size": getattr(text, "intermediate_size", None) or 4 * target.hidden_size,
        "num_hidden_layers": shape.layers if block else 1,
        "num_attention_heads": text.num_attention_heads,
        # A block head starts out copying whole features, by position alone: see initial.py.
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
    own: dict[str, Any] = {} if method == "mtp" else {"draft_vocab_size": shape.draft_vocab_size}
    if method == "eagle3":
        own |= {"eagle_aux_hidden_state_layer_ids": list(shape.taps), "norm_before_residual": True}
    elif block:
        own |= {"aux_hidden_state_layer_ids": list(shape.taps), "mask_token_id": shape.mask_token}
        own |= {"sample_from_anchor": method == "dspark", "block_size": shape.drafts + (method == "dflash")}
    if method == "dspark":
        own |= {"markov_rank": min(_MARKOV_RANK, target.hidden_size // 4), "markov_head_type": "vanilla"}
        own |= {"enable_confidence_head": True, "confidence_head_with_markov": True}
    return {
        "architectures": [_CLASSES[method]],
        "speculators_model_type": method,
        "speculators_version": _SPECULATORS_VERSION,
        "speculators_config": {
            "algorithm": method,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": shape.drafts}],
            "verifier": {"name_or_path": target_name, "architectures": target.config.architectures or []},
        },
        "transformer_layer_config": layers,
        **own,
    }


def save_head(folder: Path, config: dict[str, Any], network: OwnNetwork, dtype: torch.dtype) -> None:
    """Without the tensors that are the target's, unless the format always has them."""
    tensors = {
        name: each.to("cpu", dtype if each.is_floating_point() else None)
        for name, each in published_tensors(network).items()
    }
    kind = config.get("speculators_model_type", "eagle")
    if network.d2t is not None:
        ids = tensors["d2t"] + torch.arange(len(network.d2t))
        tensors["t2d"] = torch.zeros(network.embed_tokens.num_embeddings, dtype=torch.bool).index_fill_(0, ids, True)
    elif kind != "eagle3":
        del tensors["lm_head.weight"]
    if not kind.startswith("eagle"):
        del tensors["embed_tokens.weight"]
    folder.mkdir(parents=True, exist_ok=True)
    save_file({name: each.clone() for name, each in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(
        json.dumps({**config, "dtype": str(dtype).removeprefix("torch.")}, indent=2) + "\n"
    )
