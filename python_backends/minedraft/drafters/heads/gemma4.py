"""Gemma 4's assistant. It computes no KV: its cache is a copy of two of the target's layers, sent as hidden states."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from minedraft.checkpoints.heads import Head
from minedraft.drafters.heads.base import DraftHead
from minedraft.drafters.proposer import DraftStepInput, DraftStepOutput, State
from minedraft.runtime.forward_context import ForwardContext, ModelOutput
from minedraft.runtime.models.generic import ATTENTION_IMPLEMENTATION, AttentionState

_LAYER_TYPES = ("sliding_attention", "full_attention")  # in the order of its KV cache
# The queries' RoPE position is the last committed token's, one past the KV, as in transformers. vLLM's is one less.
_QUERY_SHIFT = 1


class GemmaAssistant(DraftHead):
    """Runs transformers' `assistant`, which it modifies. `embeddings` is the target's embedding table."""

    def __init__(self, head: Head, assistant: Any, embeddings: Tensor) -> None:
        super().__init__()
        self.activation_dtype = assistant.dtype
        self._kv_specs = head.architecture.layers
        self._cache_indices = [_LAYER_TYPES.index(kind) for kind in assistant.config.get_text_config().layer_types]
        self.embed_tokens = nn.Embedding.from_pretrained(embeddings.to(assistant.dtype))
        self._scale = torch.tensor(head.target_hidden_size**0.5).to(assistant.dtype).item()
        assistant.model.set_attn_implementation(ATTENTION_IMPLEMENTATION)
        self.assistant = assistant
        if assistant.masked_embedding is not None:  # only the top clusters' rows of the output head are read
            self.head_rows = nn.Embedding.from_pretrained(assistant.lm_head.weight)
            assistant.lm_head = None
        assistant.model.embed_tokens = None  # unused, and tied to the output head

    def forward(self, tokens: Tensor, forward_context: ForwardContext, hidden_states: Tensor) -> ModelOutput:
        widths = [spec.width for spec in self._kv_specs]
        *target_kv, final = hidden_states.split([*widths, hidden_states.shape[1] - sum(widths)], dim=1)
        for layer, (spec, kv) in enumerate(zip(self._kv_specs, target_kv, strict=True)):
            forward_context.store(layer, *kv.unflatten(1, (2, spec.kv_heads, spec.head_dim)).unbind(1))
        return ModelOutput(final.index_select(0, forward_context.metadata.logits_indices).to(self.activation_dtype))

    def step(self, state: State, inputs: DraftStepInput) -> DraftStepOutput:
        # Drafts do not attend to each other: every step has the same position and the same KV.
        assistant, last_positions = self.assistant, inputs.forward_context.positions - inputs.depth
        kv_cache = [replace(inputs.forward_context.kv_cache[index], borrowed=True) for index in self._cache_indices]
        forward_context = replace(
            inputs.forward_context,
            kv_cache=kv_cache,
            metadata=replace(inputs.forward_context.metadata, positions=last_positions),
        )
        x = assistant.pre_projection(torch.cat([self.embed_tokens(inputs.previous) * self._scale, state[0]], dim=1))
        hidden = assistant.model(
            inputs_embeds=x[None],
            position_ids=(last_positions + _QUERY_SHIFT)[None].long(),
            attention_mask=dict.fromkeys(_LAYER_TYPES),
            shared_kv_states=dict.fromkeys(_LAYER_TYPES, (x, x)),  # placeholders: attention reads the KV cache
            use_cache=False,
            minedraft_state=AttentionState(forward_context),
        ).last_hidden_state[0]
        return DraftStepOutput(self._compute_logits(hidden), (assistant.post_projection(hidden),))

    def _compute_logits(self, hidden: Tensor) -> Tensor:
        clusters = self.assistant.masked_embedding
        if clusters is None:
            logits: Tensor = self.assistant.lm_head(hidden).float()
            return logits
        best = clusters.centroids(hidden).topk(clusters.centroid_intermediate_top_k).indices
        ids = clusters.token_ordering.view(clusters.num_centroids, -1)[best].flatten(1).long()
        scores = torch.bmm(self.head_rows(ids), hidden[:, :, None])[:, :, 0].float()
        return scores.new_full((len(hidden), clusters.vocab_size), -torch.inf).scatter_(1, ids, scores)
