"""transformers' own model code, run over a packed batch with our attention and linear layers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from minedraft.protocol import Needs
from minedraft.runtime.kernels import Kernels
from minedraft.runtime.linears import pack_linears
from minedraft.runtime.passes import Output, PagedPass

IMPLEMENTATION = "minedraft"
_REFUSED_ARGUMENTS = {"s_aux": "attention sinks", "position_bias": "position biases", "alibi": "ALiBi position biases"}
_FINAL = -1


class UnsupportedAttentionError(Exception):
    """The text completes "Cannot serve the model exactly: ..."."""


@dataclass
class Visit:
    """One pass through transformers' code, which hands it to each attention layer as `minedraft_visit`."""

    paged: PagedPass
    kept_layers: tuple[int, ...] = ()
    kept: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)  # their keys and values
    layers_seen: list[int] = field(default_factory=list)


def _paged_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **arguments: Any
) -> tuple[Tensor, None]:
    # query is [1, heads, tokens, head_dim]; the result is [1, tokens, heads, head_dim].
    visit: Visit | None = arguments.get("minedraft_visit")
    if visit is None or attention_mask is not None or not getattr(module, "is_causal", True):
        raise UnsupportedAttentionError("its attention is not plain causal attention")
    for name, feature in _REFUSED_ARGUMENTS.items():
        if arguments.get(name) is not None:
            raise UnsupportedAttentionError(f"it uses {feature}")
    index = module.layer_idx
    pages = visit.paged.pool[index]
    visit.layers_seen.append(index)
    if not pages.borrowed:
        if key.shape != value.shape or (key.shape[1], key.shape[3]) != pages.keys.shape[1:3]:
            raise UnsupportedAttentionError(f"the keys and values of layer {index} do not have its config's shape")
        if arguments.get("sliding_window") not in (None, pages.window):
            raise UnsupportedAttentionError(f"the sliding window of layer {index} is not the one in its config")
        own = key[0].transpose(0, 1), value[0].transpose(0, 1)
        visit.paged.store(index, *own)
        if index in visit.kept_layers:
            visit.kept[index] = own
    scale = arguments.get("scaling") or query.shape[-1] ** -0.5
    return visit.paged.attend(index, query[0].transpose(0, 1), scale, arguments.get("softcap") or 0.0)[None], None


AttentionInterface.register(IMPLEMENTATION, _paged_attention)


class GenericForward:
    """Takes over `model`. `gather` joins the KV heads of all ranks."""

    def __init__(
        self,
        model: Any,
        kernels: Kernels,
        dtype: torch.dtype,
        needs: Needs,
        gather: Callable[[Tensor], Tensor] = lambda own: own,
    ) -> None:
        self._model, self._needs, self._gather = model, needs, gather
        self._tapped: dict[int, Tensor] = {}
        model.set_attn_implementation(IMPLEMENTATION)
        pack_linears(model, kernels, dtype)
        decoder = model.get_decoder()
        for depth in needs.taps:
            layers = next(child for child in decoder.children() if isinstance(child, nn.ModuleList))
            if depth:
                layers[depth - 1].register_forward_hook(partial(self._tap, depth))
            else:
                layers[0].register_forward_pre_hook(lambda layer, inputs: self._tap(0, layer, (), inputs))
        if needs.final != "none":
            decoder.register_forward_hook(partial(self._tap, _FINAL))

    def _tap(self, depth: int, _module: nn.Module, _inputs: Any, output: Any) -> None:
        # A copy, since some families add to the stream in place.
        self._tapped[depth] = (output if isinstance(output, Tensor) else output[0])[0].clone()

    def __call__(self, tokens: Tensor, paged: PagedPass, _features: Tensor | None = None) -> Output:
        needs, visit, wanted = self._needs, Visit(paged, self._needs.kv_layers), paged.layout.wanted.long()
        output = self._model(
            input_ids=tokens[None],
            position_ids=paged.positions[None].long(),
            use_cache=False,
            logits_to_keep=wanted,
            minedraft_visit=visit,
        )
        if visit.layers_seen != list(range(len(paged.pool))):
            raise UnsupportedAttentionError("not every layer attends once through transformers' attention interface")
        logits: Tensor = output.logits[0]
        features = [self._tapped[depth] for depth in needs.taps]
        features += (self._gather(part.flatten(1)) for layer in needs.kv_layers for part in visit.kept[layer])
        features += [self._tapped[_FINAL]] if needs.final != "none" else []
        self._tapped.clear()
        # A family that ignores logits_to_keep returns them all.
        logits = logits if len(logits) == len(wanted) else logits[wanted]
        return Output(logits.float(), torch.cat(features, dim=1) if features else None)
