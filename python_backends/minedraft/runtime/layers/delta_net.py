"""Runs transformers' gated delta nets on a packed batch, with their states in our cache, and shards them by head."""

from typing import Any

import torch
from torch import Tensor, nn

from minedraft.runtime.backends.base import Backend
from minedraft.runtime.backends.cpu.delta_rule import CpuDeltaRule
from minedraft.runtime.backends.delta_rule import DeltaRule, DeltaWeights, TorchDeltaRule
from minedraft.runtime.backends.linear import shard_tensor
from minedraft.runtime.backends.weight_only import StoredLinear
from minedraft.runtime.layers.lora import reorder_adapters

INPUT_PROJECTIONS = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")


class GatedDeltaNet(nn.Module):
    """Takes the place of transformers' module `source`, and keeps its linear layers under their names."""

    def __init__(self, source: Any, rule: DeltaRule) -> None:
        super().__init__()
        self._rule, self._index, self._weights = rule, source.layer_idx, delta_weights(source)
        for name in INPUT_PROJECTIONS:
            self.add_module(name, getattr(source, name))
        self.out_proj: nn.Module = source.out_proj

    def forward(self, hidden_states: Tensor, minedraft_state: Any, **_arguments: Any) -> Tensor:
        """`hidden_states` is [1, tokens, hidden], and `minedraft_state` the generic forward's `AttentionState`."""
        context = minedraft_state.forward_context
        minedraft_state.layers_run.append(self._index)
        projected = (getattr(self, name)(hidden_states)[0] for name in INPUT_PROJECTIONS)
        mixed = self._rule.run(context.kv_cache[self._index], context.metadata, self._weights, *projected)
        output: Tensor = self.out_proj(mixed[None])
        return output


def is_delta_net(module: nn.Module) -> bool:
    """Whether it is a gated delta net of transformers, with Qwen3.5's projections."""
    return all(hasattr(module, name) for name in (*INPUT_PROJECTIONS, "conv1d", "A_log"))


def delta_weights(source: Any) -> DeltaWeights:
    """Copies the weights that are in no linear layer. `source` must be on its device."""
    tensors = source.conv1d.weight[:, 0].T, -source.A_log.float().exp(), source.dt_bias, source.norm.weight
    conv, rates, bias, norm = (
        each.to(torch.float32, copy=True, memory_format=torch.contiguous_format) for each in tensors
    )
    return DeltaWeights(conv, rates, bias, norm, source.norm.variance_epsilon)


def select_delta_rule(backend: Backend) -> DeltaRule:
    if backend.cpu_library:
        return CpuDeltaRule(backend.cpu_library)
    if not backend.supports_graphs:
        return TorchDeltaRule()
    from minedraft.runtime.backends.cuda.delta_rule import TritonDeltaRule  # `triton` may be missing on other backends

    return TritonDeltaRule()


def replace_delta_nets(model: nn.Module, backend: Backend) -> None:
    """Replaces each gated delta net of a transformers model, in place."""
    for name, module in list(model.named_modules()):
        if is_delta_net(module):
            model.set_submodule(name, GatedDeltaNet(module, select_delta_rule(backend)))


def shard_delta_net(source: Any, rank: int, world_size: int) -> None:
    """Keeps one rank's heads of transformers' module, in place, except in its linear layers, which are sharded next.

    For that it orders the outputs of `in_proj_qkv` by rank: a rank's queries, keys and values are then adjacent.
    """
    parts = torch.arange(source.conv_dim).split([source.key_dim, source.key_dim, source.value_dim])
    by_rank = torch.cat([part.view(world_size, -1) for part in parts], dim=1)
    if isinstance(qkv := source.in_proj_qkv, StoredLinear):
        qkv.stored = qkv.stored.select(by_rank.flatten())
    else:
        qkv.weight = nn.Parameter(qkv.weight[by_rank.flatten()], requires_grad=False)
    reorder_adapters(source.in_proj_qkv, by_rank.flatten())
    source.conv1d.weight = nn.Parameter(source.conv1d.weight[by_rank[rank]], requires_grad=False)
    source.A_log, source.dt_bias = (shard_tensor(each, 0, rank, world_size) for each in (source.A_log, source.dt_bias))
