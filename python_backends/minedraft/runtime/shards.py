"""Cuts a loaded model down to one rank's shard."""

import re
from typing import Any

import torch
from torch import Tensor, nn

from minedraft.errors import StartupError
from minedraft.runtime.ranks import Ranks


class Summed(nn.Module):
    """A layer whose inputs are split: each rank has a term of the output."""

    def __init__(self, shard: nn.Module, ranks: Ranks) -> None:
        super().__init__()
        self.shard, self._ranks = shard, ranks

    def forward(self, *inputs: Any, **options: Any) -> Tensor:
        return self._ranks.sum(self.shard(*inputs, **options).contiguous())


class Gathered(nn.Module):
    """A layer whose outputs are split, and wanted whole."""

    def __init__(self, shard: nn.Module, ranks: Ranks) -> None:
        super().__init__()
        self.shard, self._ranks = shard, ranks

    def forward(self, x: Tensor) -> Tensor:
        own = self.shard(x)
        return self._ranks.gather(own.flatten(0, -2)).reshape(*own.shape[:-1], self._ranks.size * own.shape[-1])


def keep_shard(model: Any, plan: dict[str, str], ranks: Ranks) -> int:
    """Returns the bytes of the split weights that this rank keeps."""
    decoder, kept = model.get_decoder(), []
    styles = {re.compile(re.escape(pattern).replace(r"\*", r"\d+")): style for pattern, style in plan.items()}

    def cut(module: nn.Module, name: str, axis: int, halves: int = 1) -> None:
        """`halves` is 2 where gate and up lie end to end on the axis."""
        whole = getattr(module, name)
        if whole is None:
            return
        if whole.shape[axis] % (halves * ranks.size):
            raise StartupError(
                f"A layer {whole.shape[axis] // halves} wide does not divide between {ranks.size} ranks."
            )
        own = torch.cat([half.chunk(ranks.size, axis)[ranks.rank] for half in whole.chunk(halves, axis)], axis)
        setattr(module, name, nn.Parameter(own, requires_grad=False))
        kept.append(own.nbytes)

    for name, module in list(decoder.named_modules()):
        style = next((style for pattern, style in styles.items() if pattern.fullmatch(name)), None)
        if style == "colwise":
            cut(module, "weight", 0)
            cut(module, "bias", 0)
        elif style == "rowwise":
            cut(module, "weight", 1)
            if module.bias is not None and ranks.rank:
                module.bias = nn.Parameter(torch.zeros_like(module.bias), requires_grad=False)
            decoder.set_submodule(name, Summed(module, ranks))
        elif _is_plain_experts(module):  # which the plans leave whole, though they are most of such a model
            cut(module, "gate_up_proj", 1, halves=2)
            cut(module, "down_proj", 2)
            decoder.set_submodule(name, Summed(module, ranks))
    if model.lm_head.weight.shape[0] % ranks.size == 0:
        cut(model.lm_head, "weight", 0)
        cut(model.lm_head, "bias", 0)
        model.lm_head = Gathered(model.lm_head, ranks)
    return sum(kept)


def _is_plain_experts(module: nn.Module) -> bool:
    shapes = {name: tuple(tensor.shape) for name, tensor in module.named_parameters(recurse=False)}
    if shapes.keys() != {"gate_up_proj", "down_proj"} or len(shapes["down_proj"]) != 3:
        return False
    experts, hidden, inner = shapes["down_proj"]
    return shapes["gate_up_proj"] == (experts, 2 * inner, hidden)
