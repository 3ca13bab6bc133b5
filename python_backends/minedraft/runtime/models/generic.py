"""The generic forward: transformers' model code over a packed batch, with our attention and linear layers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from minedraft.protocol import HiddenStateSpec
from minedraft.runtime.backends.base import Backend
from minedraft.runtime.forward_context import ForwardContext, ModelOutput
from minedraft.runtime.layers.delta_net import replace_delta_nets
from minedraft.runtime.layers.fused import use_fused_ops
from minedraft.runtime.layers.latent import use_latent_cache
from minedraft.runtime.layers.linear import load_linear_layers
from minedraft.runtime.layers.llama4 import chunk_bounds, scale_queries_by_position
from minedraft.runtime.layers.qwen3_5 import fuse_qwen3_5

ATTENTION_IMPLEMENTATION = "minedraft"
_UNSUPPORTED_ARGUMENTS = {
    "position_bias": "position biases",
    "alibi": "ALiBi position biases",
}
_FINAL = -1  # stands for the output of the final norm, among depths


class UnsupportedAttentionError(Exception):
    """The model's attention is one that paged attention does not compute. The message is the reason."""


@dataclass
class AttentionState:
    """The state of one pass. transformers hands it down to each attention layer as the argument `minedraft_state`."""

    forward_context: ForwardContext
    kv_layers: tuple[int, ...] = ()  # the layers whose new keys and values the drafter needs
    keys_and_values: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)  # of those layers
    layers_run: list[int] = field(default_factory=list)


def _paged_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **arguments: Any
) -> tuple[Tensor, None]:
    """Implements transformers' attention interface: [1, heads, tokens, head_dim] to [1, tokens, heads, head_dim]."""
    state: AttentionState | None = arguments.get("minedraft_state")
    if state is None or attention_mask is not None or not getattr(module, "is_causal", True):
        raise UnsupportedAttentionError("its attention is not plain causal attention")
    for name, feature in _UNSUPPORTED_ARGUMENTS.items():
        if arguments.get(name) is not None:
            raise UnsupportedAttentionError(f"it uses {feature}")
    index, context = module.layer_idx, state.forward_context
    cache = context.kv_cache[index]
    state.layers_run.append(index)
    if not cache.borrowed:
        if (key.shape[1::2], value.shape[1::2]) != (cache.keys.shape[1:3], cache.values.shape[1::2]):
            raise UnsupportedAttentionError(f"the keys and values of layer {index} do not have its config's shape")
        if arguments.get("sliding_window") not in (None, cache.window):
            raise UnsupportedAttentionError(f"the sliding window of layer {index} is not the one in its config")
        keys, values = key[0].transpose(0, 1), value[0].transpose(0, 1)
        context.store(index, keys, values)
        if index in state.kv_layers:
            state.keys_and_values[index] = keys, values
    scale = arguments.get("scaling") or query.shape[-1] ** -0.5
    queries, softcap = query[0].transpose(0, 1), arguments.get("softcap") or 0.0
    if cache.latent:
        queries = module.kv_b_proj.absorb_keys(queries)
    if hasattr(module, "scale_queries"):
        queries = module.scale_queries(queries, context.positions)
    bounds = chunk_bounds(context.positions, cache.window) if cache.chunked and cache.window else None
    sinks = arguments.get("s_aux")
    output = context.backend.attention.attend(cache, context.metadata, queries, scale, softcap, bounds, sinks)
    return (module.kv_b_proj.expand_values(output) if cache.latent else output)[None], None


AttentionInterface.register(ATTENTION_IMPLEMENTATION, _paged_attention)


class _BodyOutput:
    """Stands in for the output of a model's body. Every field but the last hidden state is None."""

    def __init__(self, last_hidden_state: Tensor) -> None:
        self.last_hidden_state = last_hidden_state

    def __getitem__(self, index: int) -> Tensor:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, _name: str) -> None:
        return None


class GenericForward:
    """Runs a transformers model, which it modifies: it replaces attention, linear layers and norms, and adds hooks.

    Under tensor parallelism, `gather_kv` takes a layer's index and this rank's keys or values, and returns all ranks'.
    """

    def __init__(
        self,
        model: Any,
        backend: Backend,
        dtype: torch.dtype,
        hidden_state_spec: HiddenStateSpec,
        gather_kv: Callable[[int, Tensor], Tensor] = lambda _layer, local: local,
    ) -> None:
        self._model, self._hidden_state_spec, self._gather_kv = model, hidden_state_spec, gather_kv
        # The module that the model calls before its output head. OPT, for one, calls base_model.decoder directly.
        self._body = getattr(model.base_model, "decoder", model.base_model)
        self._recorded: dict[int, Tensor] = {}  # this pass's hidden states, by depth
        model.set_attn_implementation(ATTENTION_IMPLEMENTATION)
        use_latent_cache(model, backend, dtype)
        fuse_qwen3_5(model, backend, dtype)
        replace_delta_nets(model, backend)
        scale_queries_by_position(model)
        load_linear_layers(model, backend, dtype)
        use_fused_ops(model, backend)
        decoder = model.get_decoder()
        for depth in hidden_state_spec.aux_layers:
            layers = next(child for child in decoder.children() if isinstance(child, nn.ModuleList))
            if depth:
                layers[depth - 1].register_forward_hook(partial(self._record, depth))
            else:
                layers[0].register_forward_pre_hook(lambda layer, inputs: self._record(0, layer, (), inputs))
        if hidden_state_spec.final != "none":
            decoder.register_forward_hook(partial(self._record, _FINAL))

    def __call__(
        self, tokens: Tensor, forward_context: ForwardContext, _hidden_states: Tensor | None = None
    ) -> ModelOutput:
        indices = forward_context.metadata.logits_indices.long()
        output, hidden_states = self._run(self._model, tokens, forward_context, logits_to_keep=indices)
        logits: Tensor = output.logits[0]
        if len(logits) != len(indices):  # the model ignored logits_to_keep
            logits = logits[indices]
        return ModelOutput(logits.float(), hidden_states)

    def forward_body(self, tokens: Tensor, forward_context: ForwardContext) -> ModelOutput:
        """Runs the model without its output head. The first field is the final hidden state of every token."""
        output, hidden_states = self._run(self._body, tokens, forward_context)
        return ModelOutput(output[0][0], hidden_states)

    def compute_logits(self, hidden: Tensor) -> Tensor:
        """Returns float32 logits for some rows of `forward_body`'s result. Every rank must call it.

        Each family scales or soft-caps logits in its own forward, so this runs that forward with the body replaced.
        """
        self._body.forward = lambda *_, **__: _BodyOutput(hidden[None])
        try:
            output = self._model(input_ids=hidden.new_zeros(1, len(hidden), dtype=torch.long), use_cache=False)
        finally:
            del self._body.forward
            self._recorded.clear()
        logits: Tensor = output.logits[0]
        return logits.float()

    def _run(
        self, module: Any, tokens: Tensor, forward_context: ForwardContext, **options: Any
    ) -> tuple[Any, Tensor | None]:
        """Calls the model or its body. Returns its output, and the hidden states that the drafter needs."""
        spec = self._hidden_state_spec
        state = AttentionState(forward_context, spec.kv_layers)
        positions = forward_context.positions[None].long()
        output = module(
            input_ids=tokens[None], position_ids=positions, use_cache=False, minedraft_state=state, **options
        )
        if state.layers_run != list(range(len(forward_context.kv_cache))):
            raise UnsupportedAttentionError("not every layer attends once through transformers' attention interface")
        parts = [self._recorded[depth] for depth in spec.aux_layers]
        for layer in spec.kv_layers:
            parts += (self._gather_kv(layer, each).flatten(1) for each in state.keys_and_values[layer])
        if spec.final != "none":
            parts.append(self._recorded[_FINAL])
        self._recorded.clear()
        return output, torch.cat(parts, dim=1) if parts else None

    def _record(self, depth: int, _module: nn.Module, _inputs: Any, output: Any) -> None:
        # A copy, because some families update the residual stream in place.
        self._recorded[depth] = (output if isinstance(output, Tensor) else output[0])[0].clone()
