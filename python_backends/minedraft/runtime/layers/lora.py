"""Adds LoRA adapters to a model's layers, whatever their format and whichever forward runs them.

A layer is first marked, as its checkpoint was read. The mark is sharded with the layer. When layers are loaded, and
perhaps merged, their marks become one `LoraLayer`, which is a forward hook of the loaded layer.
`runtime/lora_loading.py` sets the marks.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from minedraft.checkpoints.lora import Adapter
from minedraft.checkpoints.lora_layers import LoraMatrices
from minedraft.runtime.backends.base import Backend
from minedraft.runtime.backends.cpu.lora import CpuLora
from minedraft.runtime.backends.linear import ShardStyle
from minedraft.runtime.backends.lora import AdapterRows, ExpertLora, LoraKernels, LoraWeights, TorchLora
from minedraft.runtime.device import DeviceContext


def select_lora_kernels(backend: Backend) -> LoraKernels:
    if backend.cpu_library:
        return CpuLora(backend.cpu_library)
    if not backend.supports_graphs:
        return TorchLora()
    from minedraft.runtime.backends.cuda.lora import TritonLora  # `triton` may be missing on other backends

    return TritonLora()


class Adapters:
    """One rank's adapters, and which of them each token and each row of logits has in the next pass."""

    def __init__(
        self, adapters: Sequence[Adapter], context: DeviceContext, dtype: torch.dtype, max_tokens: int
    ) -> None:
        self.sources, self.dtype, self.device, self._graphs = adapters, dtype, context.device, context.graphs
        self.names = tuple(adapter.name for adapter in adapters)
        self.kernels = select_lora_kernels(context.backend)
        self._static = self.tokens, self.logits = self._new_rows(max_tokens)
        self.active = self._graphs  # whether the kernels run. In a graph they must, as it serves every later pass.
        self.selection: list[list[int]] = [[], [], []]  # the arguments of the last `select`
        self.marks: list[LoraMark] = []

    def stack(self, parts: Sequence[Sequence["LoraMark"]], count: int = 1) -> LoraWeights | None:
        """Loads one layer's adapters, if it has any. Each of its parts has a mark for some of `count` experts."""
        by_part = [
            {(number - 1) * count + mark.expert + 1: each for mark in marks for number, each in mark.matrices.items()}
            for marks in parts
        ]
        widths = [marks[0].outputs for marks in parts]
        total = len(self.names) * count
        return LoraWeights.stack(by_part, widths, total, self.dtype, self.device) if any(by_part) else None

    def select(self, adapters: list[int], num_tokens: list[int], num_logits: list[int]) -> None:
        """Sets the adapter of each sequence of the next pass, by its number from 1. A sequence with 0 has none."""
        # A pass that outgrows the static buffers is too large for a graph.
        fits = sum(num_tokens) <= self._static[0].capacity
        self.tokens, self.logits = self._static if fits else self._new_rows(sum(num_tokens))
        self.tokens.set(adapters, num_tokens)
        self.logits.set(adapters, num_logits)
        self.active, self.selection = self._graphs or any(adapters), [adapters, num_tokens, num_logits]

    def _new_rows(self, capacity: int) -> tuple[AdapterRows, AdapterRows]:
        return AdapterRows(capacity, len(self.names), self.device), AdapterRows(capacity, len(self.names), self.device)


@dataclass
class LoraMark:
    """The adapters of a layer that is not loaded yet. It is that layer's attribute `lora_mark`."""

    adapters: Adapters
    path: str
    outputs: int
    is_head: bool  # its rows are those of the logits
    expert: int  # the index of the routed expert that the layer is in, or else 0
    matrices: dict[int, LoraMatrices]  # by the adapter's number
    loaded: "_Loaded | None" = None


class _Loaded:
    """What the marks of a layer, or of a layer's experts, have become."""

    def __init__(self, marks: Sequence[LoraMark], *weights: LoraWeights | None) -> None:
        self._all_weights = [each for each in weights if each]
        self.adapters, self.is_head = marks[0].adapters, marks[0].is_head
        self.num_rows = 0  # in its last call
        for mark in marks:
            mark.loaded = self

    @property
    def has_native_form(self) -> bool:
        return all(each.kept for each in self._all_weights)

    def runs_on(self, num_rows: int) -> bool:
        """Notes a call of its layer, and returns whether the adapters take part."""
        self.num_rows = num_rows
        return self.adapters.active and num_rows > 0


class LoraLayer(_Loaded):
    """The adapters of a loaded linear layer or embedding table."""

    def __init__(self, marks: Sequence[LoraMark], weights: LoraWeights) -> None:
        super().__init__(marks, weights)
        self.weights = weights

    def __call__(self, _layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        adapters, weights, x = self.adapters, self.weights, inputs[0]
        if not self.runs_on(output.numel() // weights.outputs):
            return output
        output, rows = output.contiguous(), adapters.logits if self.is_head else adapters.tokens
        y = output.view(-1, weights.outputs)
        if x.is_floating_point():
            adapters.kernels.add(weights, rows, x.reshape(-1, weights.inputs).contiguous(), y)
        else:
            adapters.kernels.add_embeddings(weights, rows, x.flatten(), y)
        return output


class LoraExperts(_Loaded):
    """The adapters of a layer's loaded experts."""

    def __init__(self, marks: Sequence[LoraMark], weights: ExpertLora) -> None:
        super().__init__(marks, weights.gate_up, weights.down)
        self.weights = weights

    def __call__(self, experts: nn.Module, x: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        return self.adapters.kernels.run_experts(experts, self.weights, self.adapters.tokens, x, indices, weights)


def attach_adapters(layer: Any, sources: Sequence[nn.Module]) -> nn.Module:
    """Gives a loaded layer the adapters of the layers that it was loaded from, if they have any. Returns it."""
    if (marks := _take_marks(sources)) and (weights := marks[0].adapters.stack([[mark] for mark in marks])):
        layer.lora = LoraLayer(marks, weights)
        layer.register_forward_hook(layer.lora)
    loaded: nn.Module = layer
    return loaded


def take_expert_adapters(experts: Sequence[Any]) -> LoraExperts | None:
    """Loads the adapters of a layer's experts, if they have any. Call it before their layers are loaded."""
    gate, up, down = (
        _take_marks([getattr(each, f"{kind}_proj") for each in experts]) for kind in ("gate", "up", "down")
    )
    if not down:
        return None
    stack, count = down[0].adapters.stack, len(experts)
    return LoraExperts([*gate, *up, *down], ExpertLora(stack([gate, up], count), stack([down], count), count))


def lora_weights(layer: nn.Module | None) -> LoraWeights | None:
    lora: LoraLayer | None = getattr(layer, "lora", None)
    return lora.weights if lora else None


def move_adapters(source: nn.Module, replacement: Any) -> None:
    for mark in _take_marks([source]):
        replacement.lora_mark = mark


def shard_adapters(source: Any, style: ShardStyle, rank: int, world_size: int) -> None:
    """Keeps one rank's rows of B, or its columns of A. For the second, the layer's all-reduce sums the ranks."""
    if mark := getattr(source, "lora_mark", None):
        mark.outputs //= world_size if style == "colwise" else 1
        for number, (a, b, scale) in mark.matrices.items():
            if style == "colwise":
                b = b.chunk(world_size)[rank]
            elif getattr(source, "needs_all_inputs", False):  # so the other ranks' columns become zeros
                a = a * (torch.arange(a.shape[1]) * world_size // a.shape[1] == rank)
            else:
                a = a.chunk(world_size, 1)[rank]
            mark.matrices[number] = LoraMatrices(a, b, scale)


def reorder_adapters(source: Any, outputs: Tensor) -> None:
    """Follows a change in the order of a layer's outputs."""
    if mark := getattr(source, "lora_mark", None):
        mark.matrices = {number: each._replace(b=each.b[outputs]) for number, each in mark.matrices.items()}


def _take_marks(sources: Sequence[nn.Module]) -> list[LoraMark]:
    return [vars(source).pop("lora_mark") for source in sources if "lora_mark" in vars(source)]
