"""The operations of a mixture of experts (MoE), and their reference implementation in torch."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

LoadLinear = Callable[[Sequence[nn.Module]], nn.Module]  # loads source layers as one, as `LinearMethod.load` does


class Activation(NamedTuple):
    """Computes `gate * sigmoid(slope * gate + cubic * gate³) * (up + offset)`. The defaults give SiLU times up.

    First `gate` is capped at `limit`, and `up` at plus and minus `limit`.
    """

    slope: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    offset: float = 0.0

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        x, factor = gate.float().clamp(max=self.limit), up.float().clamp(-self.limit, self.limit) + self.offset
        return (x * torch.sigmoid(x * (self.slope + self.cubic * x * x)) * factor).to(gate.dtype)


class Routing(NamedTuple):
    """How a router's logits become each token's experts and their weights."""

    top_k: int
    sigmoid: bool = False  # the scores are the logits' sigmoid, and otherwise their softmax
    normalize: bool = True  # the chosen scores are divided by their sum
    scale: float = 1.0  # and then multiplied by this
    # The experts form equal groups, ranked by the sum of their best two. Only the best `top_groups` are chosen from.
    groups: int = 1
    top_groups: int = 1


class ExpertsBackend:
    """Routes tokens, and multiplies by grouped matrices: one for each expert, or for each head of latent attention.

    This class is the reference. It reads the chosen experts back to the host, which its subclasses never do.
    """

    def load(self, groups: Sequence[Sequence[nn.Module]], load_linear: LoadLinear) -> nn.Module:
        """Loads grouped matrices of equal shape. Each is given as source layers, whose outputs are concatenated."""
        return nn.ModuleList(map(load_linear, groups))

    def route(self, logits: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
        """Returns float32 weights and their experts, both [tokens, top_k]. `bias`, in float32, affects only choices."""
        scores = logits.float().sigmoid() if routing.sigmoid else logits.float().softmax(1)
        ranked = scores if bias is None else scores + bias
        if routing.top_groups < routing.groups:
            grouped = ranked.unflatten(1, (routing.groups, -1))
            worst = grouped.topk(2).values.sum(2).topk(routing.groups - routing.top_groups, largest=False).indices
            ranked = grouped.scatter(1, worst[..., None].expand(-1, -1, grouped.shape[2]), -math.inf).flatten(1)
        indices = ranked.topk(routing.top_k).indices
        weights = scores.gather(1, indices)
        if routing.normalize:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        return weights * routing.scale, indices

    def run_experts(
        self, gate_up: Any, down: Any, activation: Activation, x: Tensor, indices: Tensor, weights: Tensor
    ) -> Tensor:
        """Returns each token's weighted sum of its experts' outputs. `x` and the result are [tokens, hidden]."""
        return sum_experts(lambda e, rows: down[e](activation(*gate_up[e](rows).chunk(2, 1))), x, indices, weights)

    def multiply_groups(self, matrices: Any, x: Tensor) -> Tensor:
        """Multiplies [tokens, groups, inputs] by each group's matrix. Returns [tokens, groups, outputs]."""
        return torch.stack([matrix(rows) for matrix, rows in zip(matrices, x.unbind(1), strict=True)], 1)


def sum_experts(expert: Callable[[int, Tensor], Tensor], x: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    """Calls `expert(index, rows)` for each chosen expert, and adds the weighted outputs in float32."""
    total = torch.zeros_like(x, dtype=torch.float32)
    for index in indices.unique().tolist():
        tokens, choices = torch.where(indices == index)
        total.index_add_(0, tokens, expert(index, x[tokens]).float() * weights[tokens, choices, None])
    return total.to(x.dtype)
