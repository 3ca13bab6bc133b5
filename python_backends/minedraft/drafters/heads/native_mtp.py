"""The multi-token prediction layer that a target's own checkpoint contains."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from minedraft.checkpoints.heads import UnsupportedHeadError
from minedraft.checkpoints.recurrent import HYBRID_FAMILIES
from minedraft.checkpoints.tensors import StoredTensors
from minedraft.drafters.heads.base import AutoregressiveHead
from minedraft.runtime.forward_context import AttentionContext, ForwardContext
from minedraft.runtime.models.generic import ATTENTION_IMPLEMENTATION, AttentionState
from minedraft.runtime.weights import read_weights

# For each family: the decoder layer, the embedding's norm, the hidden state's norm, the projection and the final norm.
_DEEPSEEK = [f"model.layers.{{}}{part}" for part in ("", ".enorm", ".hnorm", ".eh_proj", ".shared_head.norm")]
_ERNIE = ("mtp_block.0", "mtp_emb_norm.0", "mtp_hidden_norm.0", "mtp_linear_proj.0", "norm")
_QWEN = ("layers.0", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")
_MODULE_NAMES = {
    **dict.fromkeys(("deepseek_v3", "glm4_moe", "glm4_moe_lite"), _DEEPSEEK),
    "ernie4_5_moe": [f"model.{part}" for part in _ERNIE],
    **{family: [f"mtp.{part}" for part in _QWEN] for family in HYBRID_FAMILIES},
}
_LAYER_PARTS = ("self_attn.", "mlp.", "input_layernorm.", "post_attention_layernorm.")


class NativeMtp(AutoregressiveHead):
    """An MTP layer of the target's family, loaded as a one-layer model so that transformers converts its experts."""

    def __init__(
        self, name: str, target_config: Any, tensors: StoredTensors, dtype: torch.dtype, device: torch.device
    ) -> None:
        super().__init__()
        self.activation_dtype = dtype
        config = copy.deepcopy(target_config)
        prefix, *parts = (f"{part.format(config.num_hidden_layers)}." for part in _MODULE_NAMES[config.model_type])
        keys = [f"{part}weight" for part in parts]
        if missing := [key for key in keys if key not in tensors]:
            raise UnsupportedHeadError(f"it lacks the tensor {missing[0]}")
        embedding_norm, hidden_norm, projection, final_norm = (tensors.dense(key).to(dtype) for key in keys)
        layer_keys = {key.removeprefix(prefix): key for key in tensors if key.startswith(prefix)}
        weights = {
            f"model.layers.0.{part}": tensors[key] for part, key in layer_keys.items() if part.startswith(_LAYER_PARTS)
        }
        weights |= {"model.norm.weight": final_norm, "model.embed_tokens.weight": tensors.embeddings()}

        config.num_hidden_layers = 1
        if config.model_type in HYBRID_FAMILIES:
            config.layer_types = ["full_attention"]
        if not config.tie_word_embeddings:
            weights["lm_head.weight"] = tensors.output_head()
        dense_layers = int(not any(".experts." in part for part in layer_keys))
        config.update(
            {"first_k_dense_replace": dense_layers, "moe_layer_start_index": dense_layers, "moe_layer_interval": 1}
        )
        options = {"device_map": device} if getattr(config, "quantization_config", None) else {}
        model_class = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        self.model = read_weights(name, model_class, None, config=config, state_dict=weights, dtype=dtype, **options)
        self.model.set_attn_implementation(ATTENTION_IMPLEMENTATION)
        family_norm = type(self.model.model.norm)  # Qwen3.5's multiplies by 1 + weight
        self.enorm, self.hnorm = (family_norm(config.hidden_size, config.rms_norm_eps) for _ in range(2))
        self.eh_proj = nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False, device="meta")
        for module, weight in ((self.enorm, embedding_norm), (self.hnorm, hidden_norm), (self.eh_proj, projection)):
            module.weight = nn.Parameter(weight, requires_grad=False)

    def decode(self, hidden: Tensor, tokens: Tensor, context: AttentionContext) -> Tensor:
        assert isinstance(context, ForwardContext)  # this head is only served, never trained
        embedded = self.model.get_input_embeddings()(tokens)
        x = self.eh_proj(torch.cat([self.enorm(embedded), self.hnorm(hidden)], dim=1))
        output = self.model.model(
            inputs_embeds=x[None],
            position_ids=context.positions[None].long(),
            use_cache=False,
            minedraft_state=AttentionState(context),
        )
        normed: Tensor = output.last_hidden_state[0]  # the next draft takes it after the final norm, as in transformers
        return normed

    def compute_logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.model.lm_head(hidden)
        return logits.float()
