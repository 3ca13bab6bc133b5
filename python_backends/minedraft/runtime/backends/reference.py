"""The plain torch backend, for any device: the reference for the kernels, and the fallback."""

from itertools import pairwise

import torch
from torch import Tensor

from minedraft.runtime.attention_metadata import AttentionMetadata
from minedraft.runtime.backends.base import AttentionBackend, Backend
from minedraft.runtime.backends.reference_sampling import TorchSampling
from minedraft.runtime.kv_cache import LayerCache


class TorchAttention(AttentionBackend):
    """Gathers each sequence's KV and computes attention in float32, one sequence at a time."""

    def store(self, cache: LayerCache, metadata: AttentionMetadata, keys: Tensor, values: Tensor) -> None:
        size = cache.values.shape[2]
        blocks, slots = (
            metadata.block_tables[cache.group, metadata.request_indices, metadata.positions // size],
            metadata.positions % size,
        )
        values = values.to(cache.values.dtype)
        cache.keys[blocks, :, :, slots] = (keys + (values * 0).sum(2, keepdim=True)).to(cache.keys.dtype)
        cache.values[blocks, :, slots] = values.nan_to_num(0.0, 0.0, 0.0)

    def attend(
        self,
        cache: LayerCache,
        metadata: AttentionMetadata,
        queries: Tensor,
        scale: float,
        softcap: float = 0.0,
        bounds: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        _, kv_heads, head_dim, size = cache.keys.shape
        if bounds is None:
            lasts = metadata.positions
            firsts = lasts + 1 - cache.window if cache.window else torch.zeros_like(lasts)
        else:
            firsts, lasts = bounds.unbind(1)
        outputs = []
        tables = metadata.block_tables[cache.group]
        for table, (start, end) in zip(tables, pairwise(metadata.query_start_loc.tolist()), strict=True):
            if start == end:
                continue
            # Blocks before the window may belong to another request by now.
            positions_read = torch.arange(max(0, int(firsts[start])), int(lasts[end - 1]) + 1, device=queries.device)
            blocks, slots = table[positions_read // size], positions_read % size
            key, value = cache.keys[blocks, :, :, slots].float(), cache.values[blocks, :, slots].float()
            grouped = queries[start:end].reshape(end - start, kv_heads, -1, head_dim).float()
            scores = torch.einsum("thgd,chd->hgtc", grouped, key) * scale
            if softcap:
                scores = torch.tanh(scores / softcap) * softcap
            masked = (positions_read < firsts[start:end, None]) | (positions_read > lasts[start:end, None])
            weights = scores.masked_fill_(masked, -torch.inf).softmax(dim=-1)
            if sinks is not None:
                weights *= torch.sigmoid(scores.logsumexp(-1, keepdim=True) - sinks.view(kv_heads, -1, 1, 1))
            outputs.append(torch.einsum("hgtc,chd->thgd", weights, value).flatten(1, 2))
        return torch.cat(outputs).to(queries.dtype)


def torch_backend(description: str = "plain torch") -> Backend:
    return Backend(TorchAttention(), TorchSampling(), description)
