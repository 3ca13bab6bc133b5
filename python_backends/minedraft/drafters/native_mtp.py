"""The MTP layer inside a GLM-4.5 or ERNIE 4.5 checkpoint. It is a chain, around one layer of the target's family."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from minedraft.checkpoints.heads import UnsupportedHeadError
from minedraft.checkpoints.tensors import StoredTensors
from minedraft.drafters.method import State, Step, Turn
from minedraft.drafters.network import Network
from minedraft.runtime.generic import IMPLEMENTATION, Visit
from minedraft.runtime.loading import read_weights
from minedraft.runtime.passes import Output, PagedPass

# The decoder layer, the norms of the embedding and of the feature, the projection, and the final norm.
_NAMES = {
    "glm4_moe": ("layers.{}", "layers.{}.enorm", "layers.{}.hnorm", "layers.{}.eh_proj", "layers.{}.shared_head.norm"),
    "ernie4_5_moe": ("mtp_block.0", "mtp_emb_norm.0", "mtp_hidden_norm.0", "mtp_linear_proj.0", "norm"),
}
_LAYER_PARTS = ("self_attn.", "mlp.", "input_layernorm.", "post_attention_layernorm.")


class NativeMtp(Network):
    """The layer is loaded as a whole model of one layer, so that transformers converts its experts."""

    def __init__(
        self, name: str, target_config: Any, tensors: StoredTensors, dtype: torch.dtype, device: torch.device
    ) -> None:
        super().__init__()
        self.activations = dtype
        prefix, *parts = (
            f"model.{part.format(target_config.num_hidden_layers)}." for part in _NAMES[target_config.model_type]
        )
        keys = [f"{part}weight" for part in parts]
        if missing := [key for key in keys if key not in tensors]:
            raise UnsupportedHeadError(f"it lacks the tensor {missing[0]}")
        embedding_norm, feature_norm, projection, final_norm = (tensors[key].to(dtype) for key in keys)
        own = {key.removeprefix(prefix): key for key in tensors if key.startswith(prefix)}
        weights = {f"model.layers.0.{part}": tensors[key] for part, key in own.items() if part.startswith(_LAYER_PARTS)}
        weights |= {"model.norm.weight": final_norm, "model.embed_tokens.weight": tensors.embeddings()}

        config = copy.deepcopy(target_config)
        config.num_hidden_layers = 1
        if not config.tie_word_embeddings:
            weights["lm_head.weight"] = tensors.output_head()
        dense = int(not any(".experts." in part for part in own))
        config.update({"first_k_dense_replace": dense, "moe_layer_start_index": dense, "moe_layer_interval": 1})
        options = {"device_map": device} if getattr(config, "quantization_config", None) else {}
        kind = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        self.model = read_weights(name, kind, None, config=config, state_dict=weights, dtype=dtype, **options)
        self.model.set_attn_implementation(IMPLEMENTATION)
        self.enorm, self.hnorm = (nn.RMSNorm(config.hidden_size, config.rms_norm_eps) for _ in range(2))
        self.eh_proj = nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False, device="meta")
        for module, weight in ((self.enorm, embedding_norm), (self.hnorm, feature_norm), (self.eh_proj, projection)):
            module.weight = nn.Parameter(weight, requires_grad=False)

    def _advance(self, carried: Tensor, tokens: Tensor, paged: PagedPass) -> Tensor:
        embedded = self.model.get_input_embeddings()(tokens)
        x = self.eh_proj(torch.cat([self.enorm(embedded), self.hnorm(carried)], dim=1))
        positions = paged.positions[None].long()
        output = self.model.model(
            inputs_embeds=x[None], position_ids=positions, use_cache=False, minedraft_visit=Visit(paged)
        )
        feedback: Tensor = output.last_hidden_state[0]  # after the final norm, as in transformers
        return feedback

    def forward(self, tokens: Tensor, paged: PagedPass, features: Tensor) -> Output:
        return Output(self._advance(features.to(self.activations), tokens, paged).index_select(0, paged.layout.wanted))

    def step(self, state: State, turn: Turn) -> Step:
        feedback = self._advance(state[0], turn.previous, turn.paged) if turn.depth else state[0]
        return Step(self.model.lm_head(feedback).float(), (feedback,))
