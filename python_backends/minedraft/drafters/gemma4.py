"""Gemma 4's assistant. It has no KV of its own: its pages mirror two of the target's layers, and it only reads them."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from minedraft.checkpoints.heads import Head
from minedraft.drafters.method import State, Step, Turn
from minedraft.drafters.network import Network
from minedraft.runtime.generic import IMPLEMENTATION, Visit
from minedraft.runtime.passes import Output, PagedPass

_KINDS = ("sliding_attention", "full_attention")  # in the order of the pool
# The queries stand at the last committed token, one past the KV, as in transformers. vLLM has them at the KV's end.
_QUERY_SHIFT = 1


class GemmaAssistant(Network):
    """Takes over transformers' `assistant`. `embeddings` is the target's table."""

    def __init__(self, head: Head, assistant: Any, embeddings: Tensor) -> None:
        super().__init__()
        self.activations = assistant.dtype
        self._shapes = head.architecture.layers
        self._kinds = [_KINDS.index(kind) for kind in assistant.config.get_text_config().layer_types]
        self.embed_tokens = nn.Embedding.from_pretrained(embeddings.to(assistant.dtype))
        self._scale = torch.tensor(head.target_hidden_size**0.5).to(assistant.dtype).item()
        assistant.model.set_attn_implementation(IMPLEMENTATION)
        self.assistant = assistant
        if assistant.masked_embedding is not None:  # only the likeliest clusters' rows of the head are read
            self.head_rows = nn.Embedding.from_pretrained(assistant.lm_head.weight)
            assistant.lm_head = None
        assistant.model.embed_tokens = None  # it is only the head, under another name

    def forward(self, tokens: Tensor, paged: PagedPass, features: Tensor) -> Output:
        widths = [shape.width for shape in self._shapes]
        *mirrored, final = features.split([*widths, features.shape[1] - sum(widths)], dim=1)
        for layer, (shape, both) in enumerate(zip(self._shapes, mirrored, strict=True)):
            paged.store(layer, *both.unflatten(1, (2, shape.kv_heads, shape.head_dim)).unbind(1))
        return Output(final.index_select(0, paged.layout.wanted).to(self.activations))

    def step(self, state: State, turn: Turn) -> Step:
        # Drafts never see each other: every step has the same position and the same KV.
        assistant, lasts = self.assistant, turn.paged.positions - turn.depth
        pool = [replace(turn.paged.pool[kind], borrowed=True) for kind in self._kinds]
        paged = replace(turn.paged, pool=pool, layout=replace(turn.paged.layout, positions=lasts))
        x = assistant.pre_projection(torch.cat([self.embed_tokens(turn.previous) * self._scale, state[0]], dim=1))
        hidden = assistant.model(
            inputs_embeds=x[None],
            position_ids=(lasts + _QUERY_SHIFT)[None].long(),
            attention_mask=dict.fromkeys(_KINDS),
            shared_kv_states=dict.fromkeys(_KINDS, (x, x)),  # unread, since the pages hold them
            use_cache=False,
            minedraft_visit=Visit(paged),
        ).last_hidden_state[0]
        return Step(self._logits(hidden), (assistant.post_projection(hidden),))

    def _logits(self, hidden: Tensor) -> Tensor:
        clusters = self.assistant.masked_embedding
        if clusters is None:
            logits: Tensor = self.assistant.lm_head(hidden).float()
            return logits
        best = clusters.centroids(hidden).topk(clusters.centroid_intermediate_top_k).indices
        ids = clusters.token_ordering.view(clusters.num_centroids, -1)[best].flatten(1).long()
        scores = torch.bmm(self.head_rows(ids), hidden[:, :, None])[:, :, 0].float()
        return scores.new_full((len(hidden), clusters.vocab_size), -torch.inf).scatter_(1, ids, scores)
