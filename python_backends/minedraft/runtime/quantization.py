"""Marks the layers of a model that --quantization applies to. docs/quantization.md gives the method."""

import hashlib
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from minedraft.checkpoints import sizing
from minedraft.checkpoints.hub import weight_files
from minedraft.checkpoints.quantisation import scheme_of
from minedraft.checkpoints.workers import Checkpoint
from minedraft.runtime.backends.cpu.quant_cache import WeightCache, cache_root
from minedraft.runtime.backends.cpu.quant_linear import QuantizedLinearMethod, Quantizer
from minedraft.runtime.device import DeviceContext
from minedraft.runtime.layers.experts import split_experts
from minedraft.runtime.layers.linear import is_dense_linear, load_linear_layers
from minedraft.runtime.layers.quantized import QuantizedEmbedding, replace_embedding_table

_FINAL_NORMS = ("norm", "ln_f", "final_layernorm", "final_layer_norm")


def quantize_model(context: DeviceContext, checkpoint: Checkpoint, model: Any, *, load_now: bool = False) -> None:
    """Quantises the embedding table of a transformers model, and marks its other layers to be quantised when loaded.

    That happens only if the settings ask for quantisation. `load_now` loads quantised layers at once, a checkpoint's
    own too, so that the model can run without reading its original weights.
    """
    if context.settings.quantization:
        _quantize(context, checkpoint, model)
    if load_now and (context.settings.quantization or scheme_of(checkpoint.architecture.config)):
        dtype = getattr(torch, sizing.weight_dtype(context.settings, checkpoint.architecture))
        load_linear_layers(model, context.backend, dtype)


def _quantize(context: DeviceContext, checkpoint: Checkpoint, model: Any) -> None:
    if not context.drafting:
        sizing.check_quantization(context.settings, checkpoint.architecture)
    quantizer = quantize_layers(context, checkpoint, model)
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    head_method = getattr(head, "quant_method", None)
    if head_method:
        head_method.computed_outputs = context.settings.vocab_size
        head_method.gains = _final_norm_gains(model, head)
    if isinstance(embedding, nn.Embedding) and not isinstance(embedding, QuantizedEmbedding):
        bits = sizing.quantized_bits(context.settings, checkpoint.architecture, "embedding")
        if head_method and head.weight is embedding.weight:
            matrix = head_method.tied = quantizer.matrix("embedding", [embedding.weight], bits, gains=head_method.gains)
        else:
            matrix = quantizer.matrix("embedding", [embedding.weight], bits)
        replace_embedding_table(embedding, matrix)


def _final_norm_gains(model: Any, head: Any) -> Tensor | None:
    """What the norm before the output head multiplies each input by, if the decoder has it under a usual name."""
    norm = next((child for name, child in model.get_decoder().named_children() if name in _FINAL_NORMS), None)
    weight = getattr(norm, "weight", None)
    if norm is None or weight is None or weight.shape != head.weight.shape[1:]:
        return None
    # Some families add 1 to the weight, or have a bias. These signs pass through the normalisation unchanged.
    signs = (torch.arange(len(weight)) % 2 * 2 - 1).to(weight)[None]
    gains: Tensor = (norm(signs).float() - norm(-signs).float())[0].abs() / 2
    return gains


def quantize_layers(
    context: DeviceContext, checkpoint: Checkpoint, model: nn.Module, skip: Collection[str] = ()
) -> Quantizer:
    """Sets the `quant_method` of each dense linear layer, experts' included, but not of those named in `skip`."""
    split_experts(model, force=True)
    quantizer = _make_quantizer(context, checkpoint)
    module: Any
    for name, module in model.named_modules():
        kind = name.rpartition(".")[2]
        if is_dense_linear(module) and kind not in (*sizing.UNQUANTIZED_LAYERS, *skip):
            bits = sizing.quantized_bits(context.settings, checkpoint.architecture, name)
            module.quant_method = QuantizedLinearMethod(quantizer, name, bits)
            if kind == "down_proj":
                module.quant_method.factors = _gate_and_up(model.get_submodule(name.rpartition(".")[0]))
    return quantizer


def _gate_and_up(mlp: Any) -> Sequence[Tensor]:
    """The weights of an MLP's gate and up projections, if it has them under the usual names."""
    layers = [getattr(mlp, name) for name in ("gate_proj", "up_proj", "gate_up_proj") if hasattr(mlp, name)]
    weights = [
        part for layer in filter(is_dense_linear, layers) for part in layer.weight.split(mlp.down_proj.in_features)
    ]
    return weights if [len(each) for each in weights] == [mlp.down_proj.in_features] * 2 else ()


def _make_quantizer(context: DeviceContext, checkpoint: Checkpoint) -> Quantizer:
    library, settings, ranks = context.backend.cpu_library, context.settings, context.ranks
    assert library is not None  # `init_device` has checked
    folders = [each.folder.resolve() for each in (checkpoint, checkpoint.target) if each]
    files = [file for folder in folders for file in weight_files(folder)]
    root = cache_root()
    if root is None:
        return Quantizer(library, None, files)
    identity = repr((folders, settings.dtype, settings.hf_overrides, ranks and (ranks.rank, ranks.size)))
    name = f"{_readable_name(folders[0])}-{settings.quantization}-{hashlib.sha256(identity.encode()).hexdigest()[:12]}"
    return Quantizer(library, WeightCache(root / name, files), files)


def _readable_name(folder: Path) -> str:
    """A snapshot in the Hugging Face cache is named after its commit, so the model's name is further up."""
    return (folder.parent.parent.name.removeprefix("models--") if folder.parent.name == "snapshots" else folder.name)[
        :64
    ]
