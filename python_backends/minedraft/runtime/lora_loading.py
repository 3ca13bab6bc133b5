"""Marks the layers of a model that have LoRA adapters, and checks afterwards that its forward applies them all."""

import re
from typing import Any

import torch

from minedraft.checkpoints.lora_layers import adapted_layers, layer_shape
from minedraft.runtime.attention_metadata import AttentionMetadata, SequenceSpan
from minedraft.runtime.backends.cpu.llama import NativeLlama
from minedraft.runtime.layers.experts import split_experts
from minedraft.runtime.layers.lora import Adapters, LoraMark, attach_adapters
from minedraft.runtime.model_runner import ModelRunner

_EXPERT = re.compile(r"\.experts\.(\d+)$")


def mark_adapted_layers(adapters: Adapters, model: Any, empty: Any) -> None:
    """`model` is a transformers model that is not sharded or loaded yet, and `empty` the same on the meta device."""
    by_adapter = [adapted_layers(adapter, empty, model) for adapter in adapters.sources]
    parents = {path.rpartition(".")[0] for layers in by_adapter for path in layers}
    if any(map(_EXPERT.search, parents)):
        split_experts(model, force=True)
    modules, marks = dict(model.named_modules()), dict[str, LoraMark]()
    # A layer's siblings may be merged with it, and then their widths are needed.
    for path, module in modules.items():
        if (parent := path.rpartition(".")[0]) in parents and (outputs := layer_shape(module)[0]):
            expert = int(match[1]) if (match := _EXPERT.search(parent)) else 0
            is_head = module is model.get_output_embeddings()
            module.lora_mark = marks[path] = LoraMark(adapters, path, outputs, is_head, expert, {})
    for number, (adapter, layers) in enumerate(zip(adapters.sources, by_adapter, strict=True), 1):
        for path, matrices in layers.items():
            if path not in marks:
                raise adapter.refusal(f"{path} cannot be adapted in this family")
            if not all(each.to(adapters.dtype).isfinite().all() for each in (matrices.a, matrices.b)):
                raise adapter.refusal(f"its values for {path} overflow {str(adapters.dtype).removeprefix('torch.')}")
            # Gemma scales its embeddings, and PEFT then scales what an adapter adds to them.
            scale = matrices.scale * float(getattr(modules[path], "embed_scale", 1))
            marks[path].matrices[number] = matrices._replace(scale=scale)
    adapters.marks = list(marks.values())
    attach_adapters(model.get_input_embeddings(), [model.get_input_embeddings()])


def check_adapted_layers(model: ModelRunner, adapters: Adapters) -> None:
    """Refuses an adapter with a layer that the forward skips, or runs on other rows than the pass's tokens."""
    metadata = AttentionMetadata.of([SequenceSpan(0, 2, [0, 0], 1)], model.device, len(model.info.groups))
    model.forward(torch.zeros(2, dtype=torch.long, device=model.device), model.forward_context(metadata), None)
    native = isinstance(model.forward, NativeLlama)  # it calls no hooks, and takes a structure for each layer
    for mark in adapters.marks:
        loaded, num_rows = mark.loaded, 1 if mark.is_head else 2
        if mark.matrices and not (loaded and (loaded.num_rows == num_rows or (native and loaded.has_native_form))):
            raise adapters.sources[min(mark.matrices) - 1].refusal(f"{mark.path} cannot be adapted in this family")
    adapters.marks.clear()  # they hold the adapters' files
