"""Lists a model's parameters from its config alone, by building it on torch's meta device."""

import copy
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from minedraft.checkpoints.architecture import Architecture, refusal
from minedraft.checkpoints.files import reason_of
from minedraft.checkpoints.heads import Head

Kind = Literal["embedding", "output_head", "tied_head", "linear", "experts", "other"]


class Parameter(NamedTuple):
    """One tensor. For experts, `outputs` counts the rows of all of them."""

    layer: str  # the module's path; for experts it ends in the tensor's name
    kind: Kind  # a tied head is the embedding table again, and "other" is never quantised or repacked
    outputs: int
    inputs: int

    @property
    def size(self) -> int:
        return self.outputs * self.inputs


def empty_model(name: str, config: Any) -> Any:
    """Raises `StartupError` if transformers cannot build the model, or cannot give it our attention."""
    import torch
    from transformers import AutoModelForCausalLM

    try:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(copy.deepcopy(config), attn_implementation="eager")
    except Exception as error:  # the family's own code may raise anything
        raise refusal(name, f"transformers cannot build a model from its config.json ({reason_of(error)})") from error
    if not model.get_decoder()._can_set_attn_implementation():
        raise refusal(name, "its layers do not attend through transformers' attention interface")
    return model


def model_parameters(name: str, config: Any) -> list[Parameter]:
    return list(_list_parameters(empty_model(name, config)))


def head_parameters(name: str, head: Head, target: Architecture) -> list[Parameter]:
    """A draft head's parameters, with its own copy of the embeddings. Norms and other small tensors may be missing."""
    own, hidden = model_parameters(name, head.architecture.config), head.architecture.hidden_size
    vocab_size, spec = head.architecture.vocab_size, head.hidden_state_spec
    if head.network == "gemma4":
        return [*own, Parameter("target_embeddings", "other", vocab_size, head.target_hidden_size)]
    layers = [each for each in own if ".layers." in each.layer and each.kind != "embedding"]
    inputs = (len(spec.aux_layers) + (spec.final != "none")) * head.target_hidden_size
    if head.network in ("eagle", "mtp", "native_mtp"):  # the projection takes the token's embedding too
        inputs += hidden
    if head.network == "native_mtp":
        layers = [each for each in layers if f".layers.{len(target.layers) - 1}." in each.layer]
    if head.network == "eagle3":  # so does the first layer's attention
        wide = tuple(f".layers.0.self_attn.{part}_proj" for part in "qkv")
        layers = [each._replace(inputs=2 * each.inputs) if each.layer.endswith(wide) else each for each in layers]
    rank = head.block.markov_rank if head.block else 0
    return [
        *layers,
        Parameter("embed_tokens", "other", vocab_size, hidden + rank),
        Parameter("lm_head", "output_head", head.draft_vocab_size, hidden + rank),
        Parameter("fc", "other", hidden, inputs),
    ]


def _list_parameters(model: Any) -> Iterator[Parameter]:
    from torch import nn
    from transformers.pytorch_utils import Conv1D

    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    for path, module in model.named_modules():
        for name, tensor in module.named_parameters(recurse=False):
            kind: Kind = "other"
            if name == "weight" and module is embedding:
                kind = "embedding"
            elif name == "weight" and module is head:
                kind = "tied_head" if tensor is embedding.weight else "output_head"
            elif name == "weight" and isinstance(module, nn.Linear | Conv1D):
                kind = "linear"
            elif tensor.ndim == 3 and path.endswith("experts"):
                kind = "experts"
            inputs = tensor.shape[-1] if tensor.ndim > 1 else 1
            yield Parameter(f"{path}.{name}" if kind == "experts" else path, kind, tensor.numel() // inputs, inputs)
