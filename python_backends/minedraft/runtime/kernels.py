"""The operations that a device may have kernels for, in plain torch: the reference, and the fallback."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from minedraft.runtime.layout import Layout
from minedraft.runtime.noise import gumbel_noise
from minedraft.runtime.pages import Pages


def token_rows(heads: Tensor) -> Tensor:
    """[tokens, heads, head_dim] with each token's heads end to end, copied only if they are not already."""
    rows = heads.flatten(1)
    return rows if rows.stride(1) == 1 else rows.contiguous()


class Kernels:
    description = "plain torch"
    packs_weights = False  # into a form that has int8, and that takes float32 inputs
    keys_by_slot = False  # see `allocate_pool`
    static = False  # no operation reads a value back, so a graph can hold them

    def linear(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> nn.Module:
        """A layer over `weight`, [outputs, inputs], which it stores as `dtype`."""
        layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
        layer.weight = nn.Parameter(weight.to(dtype), requires_grad=False)
        if bias is not None:
            layer.bias = nn.Parameter(bias.to(dtype), requires_grad=False)
        return layer

    def store(self, pages: Pages, layout: Layout, keys: Tensor, values: Tensor) -> None:
        """Both are [tokens, kv_heads, head_dim]."""
        size = pages.values.shape[2]
        blocks, slots = layout.tables[layout.owners, layout.positions // size], layout.positions % size
        pages.keys[blocks, :, :, slots] = keys.to(pages.keys.dtype)
        pages.values[blocks, :, slots] = values.to(pages.values.dtype)

    def attend(
        self,
        pages: Pages,
        layout: Layout,
        queries: Tensor,
        scale: float,
        softcap: float = 0.0,
        bounds: Tensor | None = None,
    ) -> Tensor:
        """`queries` and the result are [tokens, heads, head_dim].

        A query sees the window that ends at its position, unless bounds[tokens, 2] gives the first
        and the last position that it sees. Neither bound may fall along a sequence.
        """
        _, kv_heads, size, head_dim = pages.values.shape
        if bounds is None:
            lasts = layout.positions
            firsts = lasts + 1 - pages.window if pages.window else torch.zeros_like(lasts)
        else:
            firsts, lasts = bounds.unbind(1)
        outputs = []
        for table, (start, end) in zip(layout.tables, pairwise(layout.starts.tolist()), strict=True):
            if start == end:
                continue
            seen = torch.arange(int(lasts[end - 1]) + 1, device=queries.device)
            blocks, slots = table[seen // size], seen % size
            key, value = pages.keys[blocks, :, :, slots].float(), pages.values[blocks, :, slots].float()
            grouped = queries[start:end].reshape(end - start, kv_heads, -1, head_dim).float()
            scores = torch.einsum("thgd,chd->hgtc", grouped, key) * scale
            if softcap:
                scores = torch.tanh(scores / softcap) * softcap
            hidden = (seen < firsts[start:end, None]) | (seen > lasts[start:end, None])
            weights = scores.masked_fill_(hidden, -torch.inf).softmax(dim=-1)
            outputs.append(torch.einsum("hgtc,chd->thgd", weights, value).flatten(1, 2))
        return torch.cat(outputs).to(queries.dtype)

    def pick(self, scores: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        """The argmax of each float32 row plus its noise, and its share of that sum's softmax.

        keys[rows, 5] is int32: whether the row has noise, then the bits of its key for `gumbel_noise`.
        """
        scores = scores.clone()
        for row in keys[:, 0].nonzero().flatten().tolist():
            scores[row] += gumbel_noise(keys[row : row + 1, 1:].long() & 0xFFFFFFFF, scores.shape[1])[0]
        best, tokens = scores.max(dim=1)
        return tokens, (best - scores.logsumexp(dim=1)).exp()
