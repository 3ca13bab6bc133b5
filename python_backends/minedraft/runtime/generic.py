"""transformers' own model code, run over a packed batch with our attention and linear layers."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.pytorch_utils import Conv1D

from minedraft.runtime.attention import Pages, attend
from minedraft.runtime.layout import Layout
from minedraft.runtime.linear import PackedLinear
from minedraft.runtime.native.kernels import Kernels

_IMPLEMENTATION = "minedraft"
_REFUSED_ARGUMENTS = {"s_aux": "attention sinks", "position_bias": "position biases", "alibi": "ALiBi position biases"}


class UnsupportedAttentionError(Exception):
    """The text completes "Cannot serve the model exactly: ..."."""


@dataclass
class _PagedPass:
    kernels: Kernels | None
    pool: list[Pages]
    layout: Layout
    layers_seen: list[int] = field(default_factory=list)


def _paged_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **arguments: Any
) -> tuple[Tensor, None]:
    # query is [1, heads, tokens, head_dim]; the result is [1, tokens, heads, head_dim].
    paged: _PagedPass | None = arguments.get("paged_pass")
    if paged is None or attention_mask is not None or not getattr(module, "is_causal", True):
        raise UnsupportedAttentionError("its attention is not plain causal attention")
    for name, feature in _REFUSED_ARGUMENTS.items():
        if arguments.get(name) is not None:
            raise UnsupportedAttentionError(f"it uses {feature}")
    pages = paged.pool[module.layer_idx]
    if key.shape != value.shape or (key.shape[1], key.shape[3]) != pages.keys.shape[1:3]:
        raise UnsupportedAttentionError(
            f"the keys and values of layer {module.layer_idx} do not have its config's shape"
        )
    if arguments.get("sliding_window") not in (None, pages.window):
        raise UnsupportedAttentionError(f"the sliding window of layer {module.layer_idx} is not the one in its config")
    paged.layers_seen.append(module.layer_idx)
    qkv = torch.cat([query[0], key[0], value[0]]).transpose(0, 1)
    scale = arguments.get("scaling") or query.shape[-1] ** -0.5
    return attend(paged.kernels, pages, paged.layout, qkv, scale, arguments.get("softcap") or 0.0)[None], None


AttentionInterface.register(_IMPLEMENTATION, _paged_attention)


class GenericForward:
    """Takes over `model`: with kernels, its linear layers are replaced by packed ones of `dtype`."""

    def __init__(self, model: Any, kernels: Kernels | None, dtype: torch.dtype) -> None:
        self._model = model
        self._kernels = kernels
        model.set_attn_implementation(_IMPLEMENTATION)
        if kernels is not None:
            _pack_linears(model, kernels, dtype)

    def __call__(self, tokens: Tensor, layout: Layout, pool: list[Pages]) -> Tensor:
        paged = _PagedPass(self._kernels, pool, layout)
        positions, wanted = (
            torch.from_numpy(each).to(tokens.device, torch.long) for each in (layout.positions, layout.wanted)
        )
        output = self._model(
            input_ids=tokens[None],
            position_ids=positions[None],
            use_cache=False,
            logits_to_keep=wanted,
            paged_pass=paged,
        )
        if paged.layers_seen != list(range(len(pool))):
            raise UnsupportedAttentionError("not every layer attends once through transformers' attention interface")
        logits: Tensor = output.logits[0]
        # A family that ignores logits_to_keep returns them all.
        return (logits if len(logits) == len(wanted) else logits[wanted]).float()


def _pack_linears(model: nn.Module, kernels: Kernels, dtype: torch.dtype) -> None:
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            layer: Any = child
            if type(child) in (nn.Linear, Conv1D):
                weight = layer.weight.T if type(child) is Conv1D else layer.weight
                setattr(parent, name, PackedLinear(kernels, weight, layer.bias, dtype))
                layer.weight = None
    # What is left would keep the whole checkpoint mapped.
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data.clone()
