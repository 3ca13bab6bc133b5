"""Replaces the experts of a transformers model with a backend's fused operation.

`split_experts` first gives each expert linear layers of its own, which are quantised and sharded like any others.
`load_experts` then loads those as grouped matrices.
"""

import os
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from minedraft.runtime.backends.experts import Activation, ExpertsBackend, LoadLinear, sum_experts
from minedraft.runtime.layers.lora import take_expert_adapters

Gate = Activation | Callable[[Tensor, Tensor], Tensor]  # (gate, up) -> the input of down_proj

_GELU_TANH = Activation(slope=1.5957691216, cubic=0.0713548163)  # (1 + tanh(y)) / 2 is sigmoid(2y)
# The first release left the experts to transformers, which rounds differently. Naming its kernels keeps its tokens.
_FIRST_RELEASE_KERNELS = ("avx512", "avx512f", "avx2", "avx512_emulated", "torch")
_LATER_FAMILIES = ("gpt_oss", "qwen3_5", "qwen3_next")  # and those with latent attention


class Expert(nn.Module):
    """One expert's source layers, named as in checkpoints."""

    def __init__(self, gate_proj: nn.Module, up_proj: nn.Module, down_proj: nn.Module) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = gate_proj, up_proj, down_proj


class ExpertList(nn.ModuleList):
    """A layer's experts, run one by one. It has the interface of transformers' experts."""

    def __init__(self, experts: Iterable[Expert], activation: Gate) -> None:
        super().__init__(experts)
        self.activation = activation

    def layers(self) -> list[nn.Module]:
        return [layer for expert in self for layer in expert.children()]

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        def run(index: int, x: Tensor) -> Tensor:
            expert: Any = self[index]
            output: Tensor = expert.down_proj(self.activation(expert.gate_proj(x), expert.up_proj(x)))
            return output

        return sum_experts(run, hidden_states, top_k_index, top_k_weights)


class FusedExperts(nn.Module):
    """A layer's loaded experts. It has the interface of transformers' experts."""

    def __init__(
        self, experts: Iterable[Any], activation: Activation, backend: ExpertsBackend, load_linear: LoadLinear
    ) -> None:
        super().__init__()
        self.activation, self.backend = activation, backend
        self.lora = take_expert_adapters(list(experts))
        self.gate_up_proj = backend.load([(each.gate_proj, each.up_proj) for each in experts], load_linear)
        self.down_proj = backend.load([(each.down_proj,) for each in experts], load_linear)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if self.lora and self.lora.runs_on(len(hidden_states)):
            return self.lora(self, hidden_states, top_k_index, top_k_weights)
        layers = self.gate_up_proj, self.down_proj, self.activation
        return self.backend.run_experts(*layers, hidden_states, top_k_index, top_k_weights)


def split_experts(model: nn.Module, *, force: bool = False) -> None:
    """Replaces each of transformers' stacked experts with an `ExpertList` over views of its weights, in place.

    Without `force`, it leaves those with an unknown activation, and those that must keep the first release's tokens.
    """
    for name, module in list(model.named_modules()):
        if _are_stacked_experts(module):
            activation = _activation_of(module)
            if force or (isinstance(activation, Activation) and not keeps_stacked_experts(module.config)):
                model.set_submodule(name, ExpertList(_take_experts(module), activation))


def load_experts(model: nn.Module, backend: ExpertsBackend, load_linear: LoadLinear) -> bool:
    """Loads the model's experts as `FusedExperts`, in place. Returns whether it had any."""
    split_experts(model)
    # Only names are listed, so that each layer's source weights are freed once it is loaded.
    names = [name for name, module in model.named_modules() if isinstance(module, ExpertList)]
    for name in names:
        experts = model.get_submodule(name)
        if isinstance(experts, ExpertList) and isinstance(experts.activation, Activation):
            model.set_submodule(name, FusedExperts(experts, experts.activation, backend, load_linear))
    return bool(names)


def keeps_stacked_experts(config: Any) -> bool:
    """Whether this model's unquantised experts stay in transformers' code, as they did in the first release."""
    later = config.model_type.startswith(_LATER_FAMILIES) or getattr(config, "kv_lora_rank", None)
    return not later and os.environ.get("MINEDRAFT_KERNELS") in _FIRST_RELEASE_KERNELS


def linear_over(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    """Returns a source layer whose weight is this [outputs, inputs] tensor itself."""
    layer = nn.Linear(1, 1, bias=False, device="meta")
    layer.out_features, layer.in_features = weight.shape
    layer.weight = nn.Parameter(weight, requires_grad=False)
    if bias is not None:
        layer.bias = nn.Parameter(bias, requires_grad=False)
    return layer


def _are_stacked_experts(module: Any) -> bool:
    """Whether it holds gated experts as transformers' `use_experts_implementation` describes them, and nothing else."""
    if not hasattr(module, "is_transposed") or getattr(module, "has_post_expert_norm", False):
        return False
    matrices = {"gate_up_proj", "down_proj"}
    return bool(module.state_dict().keys() == matrices | {f"{name}_bias" for name in matrices if module.has_bias})


def _take_experts(stacked: Any) -> list[Expert]:
    gate_up, down = stacked.gate_up_proj, stacked.down_proj
    stacked.gate_up_proj = stacked.down_proj = None
    if stacked.is_transposed:
        gate_up, down = gate_up.mT, down.mT
    width = down.shape[2]
    gate, up = (slice(width), slice(width, None)) if stacked.is_concatenated else (slice(0, None, 2), slice(1, None, 2))
    biases = (stacked.gate_up_proj_bias, stacked.down_proj_bias) if stacked.has_bias else (None, None)
    parts = (gate_up, biases[0], gate), (gate_up, biases[0], up), (down, biases[1], slice(None))
    return [
        Expert(*(linear_over(weight[e, rows], None if bias is None else bias[e, rows]) for weight, bias, rows in parts))
        for e in range(len(down))
    ]


def _activation_of(stacked: Any) -> Gate:
    """The `Activation` that these experts compute, or else their own function.

    Only a family's code says which it is, so this runs that code on made-up values.
    """

    def own(gate: Tensor, up: Tensor) -> Tensor:
        joined = torch.cat([gate, up], -1) if stacked.is_concatenated else torch.stack([gate, up], -1).flatten(-2)
        activated: Tensor = stacked._apply_gate(joined)
        return activated

    gate = torch.linspace(-8, 8, 64, device="cpu").sinh()[None]
    up, known = gate.roll(9), [Activation(), _GELU_TANH]
    if hasattr(stacked, "alpha") and hasattr(stacked, "limit"):
        known.append(Activation(slope=stacked.alpha, limit=stacked.limit, offset=1.0))
    for each in known:
        if torch.allclose(each(gate, up), own(gate, up), rtol=1e-5, atol=1e-4):
            return each
    return own
