"""The fused forward on the CPU: one call of csrc/llama.c for each pass."""

from ctypes import addressof
from typing import Any

import torch
from torch import Tensor, nn

from minedraft.protocol import HiddenStateSpec
from minedraft.runtime.attention_metadata import AttentionMetadata
from minedraft.runtime.backends.cpu import abi
from minedraft.runtime.backends.cpu.delta_rule import DeltaNet
from minedraft.runtime.backends.cpu.families import FamilyOptions
from minedraft.runtime.backends.cpu.library import Library
from minedraft.runtime.backends.cpu.lora import NativeAdapterRows, lora_address
from minedraft.runtime.forward_context import ForwardContext, ModelOutput
from minedraft.runtime.kv_cache import LayerCache
from minedraft.runtime.layers.lora import Adapters, lora_weights
from minedraft.runtime.models.llama_weights import LlamaLayerWeights, LlamaWeights


class NativeLlama:
    """Runs unsharded `weights` whose linear layers were loaded by `PackedLinearMethod`.

    The C structures hold only addresses, so this object keeps every tensor that they point to.
    """

    def __init__(
        self,
        weights: LlamaWeights,
        library: Library,
        max_model_len: int,
        hidden_state_spec: HiddenStateSpec,
        adapters: Adapters | None = None,
    ) -> None:
        self._weights, self._library, self._adapters = weights, library, adapters
        self._kv_cache: list[LayerCache] | None = None
        self._delta_nets: list[DeltaNet] = []
        self.takes_siblings = not any(layer.delta_net or layer.latent for layer in weights.layers)
        self._sibling_kv = torch.empty(0)
        self._options = options = FamilyOptions.of(weights.config, weights.layer_config.head_dim)
        self._cos_sin_caches = {
            arguments: _cos_sin_cache(weights, max_model_len, arguments)
            for arguments in set(options.rope_arguments)
            if arguments is not None
        }
        caches = (None if each is None else self._cos_sin_caches[each] for each in options.rope_arguments)
        self._layers = (abi.Layer * len(weights.layers))(*map(_native_layer, weights.layers, caches))
        final = [len(weights.layers) + 1] if hidden_state_spec.final != "none" else []
        self._output_depths = torch.tensor([*hidden_state_spec.aux_layers, *final], dtype=torch.int32)
        self._query_scales = options.query_scaling and _query_scales(*options.query_scaling, max_model_len)
        self._native = abi.Llama(
            layers=self._layers,
            final_norm=abi.address(weights.norm),
            output_depths=abi.address(self._output_depths),
            query_scales=abi.address(self._query_scales),
            lm_head=_native_linear(weights.lm_head),
            layer_count=len(weights.layers),
            output_count=len(self._output_depths),
            rotary_dim=max((cache.shape[1] for cache in self._cos_sin_caches.values()), default=0),
            activation=options.activation,
            gated_attention=options.gated_attention,
            epsilon=weights.layer_config.epsilon,
            residual_scale=options.residual_scale,
            logit_scale=options.logit_scale,
            logit_softcap=options.logit_softcap,
            lm_head_lora=_native_lora(weights.lm_head),
        )

    def __call__(
        self, tokens: Tensor, forward_context: ForwardContext, _hidden_states: Tensor | None = None
    ) -> ModelOutput:
        metadata, outputs = forward_context.metadata, len(self._output_depths)
        if forward_context.kv_cache is not self._kv_cache:
            self._bind(forward_context.kv_cache)
        if adapters := self._adapters:
            rows = NativeAdapterRows.of(adapters.tokens), NativeAdapterRows.of(adapters.logits)
            addresses = (addressof(each) if adapters.active else None for each in rows)
            self._native.token_adapters, self._native.logit_adapters = addresses
        if metadata.num_siblings:
            _, kv_heads, head_dim, _ = forward_context.kv_cache[0].keys.shape
            self._sibling_kv.resize_(len(self._layers), metadata.num_siblings, 2, kv_heads, head_dim)
        hidden = self._weights.embedding(tokens).float()
        if self._options.embedding_scale != 1:
            hidden *= self._options.embedding_scale
        logits = hidden.new_empty(len(metadata.logits_indices), self._native.lm_head.outputs)
        hidden_states = hidden.new_empty(len(hidden), outputs * hidden.shape[1]) if outputs else None
        self._library.functions.md_llama(
            self._library.thread_pool,
            self._native,
            abi.AttentionMetadata.of(metadata, self._sibling_kv),
            abi.address(metadata.committed_ends),
            hidden.data_ptr(),
            metadata.logits_indices.data_ptr(),
            len(logits),
            logits.data_ptr(),
            abi.address(hidden_states),
        )
        return ModelOutput(logits, hidden_states)

    def store_sibling(self, metadata: AttentionMetadata, token_index: int) -> None:
        native = abi.AttentionMetadata.of(metadata, self._sibling_kv)
        self._library.functions.md_store_sibling(self._library.thread_pool, self._native, native, token_index)

    def _bind(self, kv_cache: list[LayerCache]) -> None:
        """Points each layer at its KV cache or its states, which are allocated after the weights are loaded."""
        self._kv_cache, heads, options = kv_cache, self._weights.layer_config.heads, self._options
        self._delta_nets.clear()
        for layer, weights, cache in zip(self._layers, self._weights.layers, kv_cache, strict=True):
            if weights.delta_net:
                self._delta_nets.append(DeltaNet.of(cache, weights.delta_net))
                layer.delta_net = addressof(self._delta_nets[-1])
                continue
            # Beside quantised weights, the error of rounding queries and softmax weights is small.
            quantized = layer.qkv_proj.dtype == abi.QUANTIZED
            scale = weights.latent.scale if weights.latent else options.attention_scale
            layer.attention = abi.Attention.of(cache, heads, scale, options.attention_softcap, bf16_products=quantized)
            layer.attention.sinks = abi.address(weights.sinks)


def _cos_sin_cache(weights: LlamaWeights, length: int, arguments: tuple[str, ...]) -> Tensor:
    """Returns the model's own RoPE values, [length, rotary_dim]: the cosines of a position, and then its sines."""
    positions = torch.arange(length)[None]
    if hasattr(weights.rotary, "mrope_section"):  # it takes a time, a row and a column, which are equal for text
        positions = positions.expand(3, 1, -1)
    values = weights.rotary(torch.empty(0), positions, *arguments)
    cosines, sines = (values.real, values.imag) if isinstance(values, Tensor) else values
    # Most families repeat each value, once for each half of a head.
    half = cosines.shape[-1] // (1 if weights.config.model_type in ("gpt_oss", "deepseek_v2") else 2)
    return torch.cat([cosines[0, :, :half], sines[0, :, :half]], dim=1).float().contiguous()


def _query_scales(interval: int, strength: float, length: int) -> Tensor:
    return (torch.arange(length) // interval).float().log1p() * strength + 1


def _native_layer(layer: LlamaLayerWeights, cos_sin_cache: Tensor | None) -> abi.Layer:
    norms = (layer.input_layernorm, layer.post_attention_layernorm, layer.q_norm, layer.k_norm, *layer.output_norms)
    linears = (layer.qkv_proj, layer.gates_proj, layer.o_proj, layer.gate_up_proj, layer.down_proj)
    parts = (addressof(part.native) if part else None for part in (layer.moe, layer.latent))
    pointers = *map(abi.address, (*norms, cos_sin_cache)), None, *parts
    return abi.Layer(*pointers, *map(_native_linear, linears), abi.Attention(), *map(_native_lora, linears))


def _native_lora(layer: nn.Module | None) -> int | None:
    return lora_address(lora_weights(layer))


def _native_linear(layer: Any) -> abi.Linear:
    native: abi.Linear = abi.Linear() if layer is None else layer.packed.native
    return native
