"""Replaces the MoE routers of known families with a backend's routing operation."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from minedraft.runtime.backends.base import Backend
from minedraft.runtime.backends.experts import Routing
from minedraft.runtime.layers.experts import linear_over
from minedraft.runtime.layers.lora import move_adapters

LoadLinearAs = Callable[[list[nn.Module], Backend, torch.dtype], nn.Module]


def _always_normalized(router: Any) -> Routing:
    return Routing(router.top_k)


def _softmax(router: Any) -> Routing:
    return Routing(router.top_k, normalize=bool(router.norm_topk_prob))


def _grouped_sigmoid(router: Any) -> Routing:
    normalize, scale = bool(router.norm_topk_prob), router.routed_scaling_factor
    return Routing(router.top_k, True, normalize, scale, router.num_group, router.topk_group)


def _deepseek_v2(router: Any) -> Routing | None:
    routing = Routing(router.top_k, normalize=False, scale=router.routed_scaling_factor)
    return routing if router.topk_method == "greedy" else None


# By the name of transformers' class. Any other router keeps its own code.
ROUTINGS: dict[str, Callable[[Any], Routing | None]] = {
    "MixtralTopKRouter": _always_normalized,
    "Qwen3_5MoeTopKRouter": _always_normalized,
    "Ernie4_5_MoeTopKRouter": _always_normalized,
    "GptOssTopKRouter": _always_normalized,  # the softmax of the top logits is the normalised top of their softmax
    "Qwen2MoeTopKRouter": _softmax,
    "Qwen3MoeTopKRouter": _softmax,
    "OlmoeTopKRouter": _softmax,
    "DeepseekV2TopkRouter": _deepseek_v2,
    "DeepseekV3TopkRouter": _grouped_sigmoid,
    "Glm4MoeTopkRouter": _grouped_sigmoid,
    "Glm4MoeLiteTopkRouter": _grouped_sigmoid,
    "MiniMaxM2TopKRouter": lambda router: Routing(router.top_k, sigmoid=True),
}


class Router(nn.Module):
    """Has the interface of transformers' routers: it returns logits, weights and the indices of their experts."""

    bias: Tensor | None  # added to the scores, for the choice only

    def __init__(self, source: Any, routing: Routing, backend: Backend, load_linear: LoadLinearAs) -> None:
        super().__init__()
        # Families with sigmoid scores compute their logits in float32. Packed weights of any dtype give that.
        dtype = torch.float32 if routing.sigmoid and not backend.packs_weights else source.weight.dtype
        layer = linear_over(source.weight.to(dtype), getattr(source, "bias", None))
        move_adapters(source, layer)
        self.linear, self.routing, self._backend = load_linear([layer], backend, dtype), routing, backend.experts
        self._dtype = backend.activation_dtype(dtype)
        bias = getattr(getattr(source, "moe_statics", source), "e_score_correction_bias", None)
        self.register_buffer("bias", None if bias is None else bias.flatten().float())

    def forward(self, hidden_states: Tensor, bias: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """MiniMax keeps `bias` outside its router, and passes it."""
        logits = self.linear(hidden_states.flatten(0, -2).to(self._dtype))
        return logits, *self._backend.route(logits, self.bias if bias is None else bias.float(), self.routing)


def load_routers(model: nn.Module, backend: Backend, load_linear: LoadLinearAs) -> None:
    """Replaces the routers that `ROUTINGS` has, in place."""
    for name, source in list(model.named_modules()):
        if (read := ROUTINGS.get(type(source).__name__)) and (routing := read(source)):
            model.set_submodule(name, Router(source, routing, backend, load_linear))
