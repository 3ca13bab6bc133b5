"""Replaces the parts of transformers' Llama 4 that run every expert, or that assume one sequence from position 0."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from minedraft.runtime.backends.base import Backend
from minedraft.runtime.backends.experts import Activation, Routing
from minedraft.runtime.layers.experts import Expert, ExpertList, linear_over


class Llama4Moe(nn.Module):
    """Runs only each token's chosen experts. In this family the router scales an expert's input, not its output."""

    def __init__(self, source: Any, backend: Backend) -> None:
        super().__init__()
        self._backend, self._routing = backend.experts, Routing(source.top_k, sigmoid=True, normalize=False)
        split_llama4_experts(source)
        self.experts: nn.Module = source.experts
        self.router: nn.Module = linear_over(source.router.weight)
        self.shared_expert: nn.Module = source.shared_expert

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        x = hidden_states.flatten(0, -2)
        logits = self.router(x)
        scores, indices = self._backend.route(logits, None, self._routing)
        output = self.shared_expert(x)
        for choice in range(self._routing.top_k):
            score, index = scores[:, choice, None], indices[:, choice, None].contiguous()
            output = output + self.experts(x * score.to(x.dtype), index, torch.ones_like(score))
        return output, logits


def are_llama4_experts(module: nn.Module) -> bool:
    return type(module).__name__ == "Llama4TextExperts"


def split_llama4_experts(block: Any) -> None:
    """Does for a Llama 4 MoE block what `split_experts` does for other families'."""
    if are_llama4_experts(block.experts):
        stacked = zip(block.experts.gate_up_proj.mT, block.experts.down_proj.mT, strict=True)
        experts = (Expert(*map(linear_over, (*gate_up.chunk(2), down))) for gate_up, down in stacked)
        block.experts = ExpertList(experts, Activation())


def replace_llama4_moe(model: Any, backend: Backend) -> None:
    """Replaces each MoE layer of a Llama 4 model with a `Llama4Moe`, in place. Any other model is unchanged."""
    for name, module in list(model.named_modules()):
        if type(module).__name__ == "Llama4TextMoe":
            model.set_submodule(name, Llama4Moe(module, backend))


def chunk_bounds(positions: Tensor, chunk_size: int) -> Tensor:
    """The first and last position that each token sees under chunked attention, as [tokens, 2]."""
    return torch.stack([positions - positions % chunk_size, positions], dim=1)


def scale_queries_by_position(model: nn.Module) -> None:
    """Turns off Llama 4's own scaling of queries, and sets `scale_queries` for the generic forward's attention."""
    attention: Any
    for attention in model.modules():
        if getattr(attention, "attn_temperature_tuning", False) and not attention.use_rope:
            attention.attn_temperature_tuning = False
            attention.scale_queries = partial(_scaled_queries, attention.floor_scale, attention.attn_scale)


def _scaled_queries(interval: int, strength: float, queries: Tensor, positions: Tensor) -> Tensor:
    scales = ((positions + 1) // interval).float().log1p() * strength + 1
    return (queries * scales[:, None, None]).to(queries.dtype)
