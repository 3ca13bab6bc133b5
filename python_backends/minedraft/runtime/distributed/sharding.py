"""Shards a transformers model for tensor parallelism."""

import re
from typing import Any

import torch
from torch import Tensor, nn

from minedraft.checkpoints.architecture import Architecture
from minedraft.checkpoints.sharding import shard_count
from minedraft.errors import StartupError
from minedraft.runtime.backends.base import Backend
from minedraft.runtime.backends.linear import ShardStyle, shard_tensor
from minedraft.runtime.backends.weight_only import StoredLinear
from minedraft.runtime.distributed.group import TensorParallelGroup
from minedraft.runtime.layers.delta_net import is_delta_net, shard_delta_net
from minedraft.runtime.layers.experts import ExpertList, split_experts
from minedraft.runtime.layers.linear import select_linear_method
from minedraft.runtime.layers.lora import shard_adapters


class RowParallel(nn.Module):
    """Wraps a layer whose inputs are split between ranks, and sums the ranks' outputs."""

    def __init__(self, shard: nn.Module, ranks: TensorParallelGroup) -> None:
        super().__init__()
        self.shard, self._ranks = shard, ranks
        self._gathers = _needs_all_inputs(shard)

    def forward(self, *inputs: Any, **options: Any) -> Tensor:
        if self._gathers:
            inputs = (_gather_columns(inputs[0], self._ranks),)
        return self._ranks.all_reduce(self.shard(*inputs, **options).contiguous())


class GatheredColumnParallel(nn.Module):
    """Wraps a layer whose outputs are split between ranks, and gives every rank the whole output."""

    def __init__(self, shard: nn.Module, ranks: TensorParallelGroup) -> None:
        super().__init__()
        self.shard, self._ranks = shard, ranks

    def forward(self, x: Tensor) -> Tensor:
        return _gather_columns(self.shard(x), self._ranks)


def _gather_columns(local: Tensor, ranks: TensorParallelGroup) -> Tensor:
    return ranks.all_gather(local.flatten(0, -2)).reshape(*local.shape[:-1], ranks.size * local.shape[-1])


def gather_kv(ranks: TensorParallelGroup, architecture: Architecture, layer: int, local: Tensor) -> Tensor:
    """Turns a rank's keys or values of a layer, [tokens, heads, head_dim], into those of all KV heads, each once."""
    gathered = ranks.all_gather(local.flatten(1)).reshape(len(local), ranks.size * local.shape[1], local.shape[2])
    return gathered[:, :: gathered.shape[1] // architecture.layers[layer].kv_heads]


def _needs_all_inputs(shard: nn.Module) -> bool:
    return isinstance(shard, StoredLinear) and shard.needs_all_inputs


def shard_model(
    model: Any,
    architecture: Architecture,
    plan: dict[str, str],
    ranks: TensorParallelGroup,
    backend: Backend,
    dtype: torch.dtype,
) -> int:
    """Keeps only this rank's shard of a transformers model, in place. Returns the bytes of the split tensors."""
    decoder = model.get_decoder()
    styles = {re.compile(re.escape(pattern).replace(r"\*", r"\d+")): style for pattern, style in plan.items()}
    shard_bytes = 0

    def shard_linear(layer: nn.Module, style: ShardStyle, shards: int = ranks.size) -> None:
        nonlocal shard_bytes
        shard = ranks.rank * shards // ranks.size  # with fewer shards than ranks, neighbouring ranks have the same one
        shapes = {name: tensor.shape for name, tensor in layer.state_dict().items()}
        select_linear_method(layer, backend, dtype).shard(layer, style, shard, shards)
        shard_adapters(layer, style, shard, shards)
        shard_bytes += sum(each.nbytes for name, each in layer.state_dict().items() if each.shape != shapes[name])
        shard_bytes += layer.stored.nbytes if isinstance(layer, StoredLinear) else 0

    split_experts(model)
    in_experts = {part for each in decoder.modules() if isinstance(each, ExpertList) for part in each.layers()}
    for name, module in list(decoder.named_modules()):
        if module in in_experts:
            continue
        if isinstance(getattr(module, "sinks", None), Tensor):  # one for each attention head
            module.sinks = shard_tensor(module.sinks, 0, ranks.rank, ranks.size)
        if is_delta_net(module):
            shard_delta_net(module, ranks.rank, ranks.size)
        style = next((style for pattern, style in styles.items() if pattern.fullmatch(name)), None)
        if style == "colwise":
            shard_linear(module, "colwise", shard_count(architecture, name, ranks.size))
        elif style == "rowwise":
            shard_linear(module, "rowwise")
            decoder.set_submodule(name, RowParallel(module, ranks))
        elif isinstance(module, ExpertList):  # the plan does not cover experts, which are most of such a model
            expert: Any
            for expert in module:
                shard_linear(expert.gate_proj, "colwise")
                shard_linear(expert.up_proj, "colwise")
                shard_linear(expert.down_proj, "rowwise")
                if _needs_all_inputs(expert.down_proj):
                    raise StartupError(f"The experts {name} are in act-order, and cannot be split between ranks.")
            decoder.set_submodule(name, RowParallel(module, ranks))
        elif _is_plain_experts(module):  # those that `split_experts` leaves to transformers
            module.gate_up_proj = shard_tensor(module.gate_up_proj, 1, ranks.rank, ranks.size, parts=2)
            module.down_proj = shard_tensor(module.down_proj, 2, ranks.rank, ranks.size)
            shard_bytes += module.gate_up_proj.nbytes + module.down_proj.nbytes
            decoder.set_submodule(name, RowParallel(module, ranks))
    if model.lm_head.out_features % ranks.size == 0:
        shard_linear(model.lm_head, "colwise")
        model.lm_head = GatheredColumnParallel(model.lm_head, ranks)
    return shard_bytes


def _is_plain_experts(module: nn.Module) -> bool:
    """Whether it holds MoE experts as two stacked tensors in transformers' usual layout, without biases."""
    shapes = {name: tuple(tensor.shape) for name, tensor in module.named_parameters(recurse=False)}
    if shapes.keys() != {"gate_up_proj", "down_proj"} or len(shapes["down_proj"]) != 3:
        return False
    experts, hidden, inner = shapes["down_proj"]
    return shapes["gate_up_proj"] == (experts, 2 * inner, hidden)
