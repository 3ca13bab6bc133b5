"""Matches the tensors of a LoRA adapter to a model's layers."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from minedraft.checkpoints.architecture import Architecture
from minedraft.checkpoints.lora import Adapter, read_adapters
from minedraft.checkpoints.multimodal import text_name
from minedraft.checkpoints.parameters import empty_model
from minedraft.settings import WorkerSettings

_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.(?:lora_([AB])\.weight|lora_embedding_([AB])|base_layer\.weight)")
# No text token passes through these parts of a multimodal model.
_OTHER_MEDIA = re.compile(r"\b(visual|vision_\w+|audio_\w+|embed_vision|embed_audio|multi_modal_projector)\.")
_ROUNDING = 2**-7  # of bfloat16, in which an adapter may have saved a copy of a base weight
_COMPARED_ROWS = 4096
_ONE_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(gate_proj|up_proj|down_proj|w1|w2|w3)")
_MIXTRAL_LAYERS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}

_Tensors = dict[str, Tensor]  # of one layer: A, B, and perhaps base, which is a copy of the layer's own weight


class LoraMatrices(NamedTuple):
    """What one adapter adds to one layer's output: scale * b @ a @ x. An embedding table's x is one-hot."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float


def check_adapters(settings: WorkerSettings, architecture: Architecture, *, weights: bool = True) -> list[Adapter]:
    """Like `read_adapters`, and also checks their tensors, where those are at hand, against the model's config."""
    adapters = read_adapters(settings, weights=weights)
    if at_hand := [adapter for adapter in adapters if weights or adapter.weight_file]:
        empty = empty_model(settings.model, architecture.config)
        for adapter in at_hand:
            adapted_layers(adapter, empty)
    return adapters


def adapted_layers(adapter: Adapter, empty: Any, loaded: nn.Module | None = None) -> dict[str, LoraMatrices]:
    """Returns an adapter's matrices by their layer's path. An expert's layers have paths like experts.3.up_proj.

    `empty` is the model on the meta device. `loaded` has the weights that an adapter may have copied.
    """
    paths = {text_name(path): path for path, _ in empty.named_modules()}

    def find(name: str) -> str:
        for each in (name, f"{empty.base_model_prefix}.{name}", name.replace(".block_sparse_moe.", ".mlp.")):
            if path := paths.get(text_name(each)):
                return str(path)
        raise adapter.refusal(f"the model has no layer {name}")

    layers: dict[str, LoraMatrices] = {}
    for name, tensors in _tensors_by_layer(adapter).items():
        if expert := _ONE_EXPERT.fullmatch(name):
            path, kind = find(expert[1]), _MIXTRAL_LAYERS.get(expert[3], expert[3])
            count, hidden, inner = _expert_sizes(adapter, name, empty.get_submodule(path))
            if int(expert[2]) >= count:
                raise adapter.refusal(f"the model has no layer {name}")
            shape = (hidden, inner) if kind == "down_proj" else (inner, hidden)
            layers[f"{path}.{int(expert[2])}.{kind}"] = _matrices(adapter, name, tensors, *shape)
        elif (name := name.removesuffix(".base_layer")).endswith(".experts"):  # PEFT nests its two parameters
            own = _stacked_matrices(adapter, name, tensors, empty.get_submodule(path := find(name)))
            layers |= {f"{path}.{layer}": matrices for layer, matrices in own}
        else:
            shape = _adaptable_shape(adapter, empty, path := find(name))
            if "base" in tensors and not _equals_weight(tensors["base"], shape, (loaded or empty).get_submodule(path)):
                raise adapter.refusal(f"it replaces the weight of {name}, as when tokens were added")
            if tensors.keys() != {"base"}:
                layers[path] = _matrices(adapter, name, tensors, *shape)
    if not layers:
        raise adapter.refusal("it has no tensor for the language model")
    return layers


def layer_shape(module: Any) -> tuple[int, int]:
    """The outputs and inputs of a linear layer, an embedding table or an MoE router. Any other module gives zeros."""
    for outputs, inputs in (("out_features", "in_features"), ("nf", "nx"), ("embedding_dim", "num_embeddings")):
        if hasattr(module, outputs) and hasattr(module, inputs):
            return getattr(module, outputs), getattr(module, inputs)
    is_router = type(module).__name__.endswith("Router") and hasattr(module, "weight")
    return tuple(module.weight.shape) if is_router else (0, 0)


def _tensors_by_layer(adapter: Adapter) -> dict[str, _Tensors]:
    layers: dict[str, _Tensors] = defaultdict(dict)
    for key, tensor in adapter.read_tensors().items():
        if _OTHER_MEDIA.search(str(key)):
            continue
        if not (match := _TENSOR.fullmatch(str(key))):
            raise adapter.refusal(f"its tensor {key} is neither a lora_A nor a lora_B")
        if not (torch.is_tensor(tensor) and tensor.is_floating_point() and tensor.itemsize > 1):
            raise adapter.refusal(f"its tensor {key} is not of 16- or 32-bit floats")
        layers[match[1]][match[2] or match[3] or "base"] = tensor
    return layers


def _matrices(
    adapter: Adapter, name: str, tensors: _Tensors, outputs: int, inputs: int, count: int = 1
) -> LoraMatrices:
    """Checks a layer's A and B, which hold the ranks of `count` experts."""
    rank, scale = adapter.rank_and_scale(name)
    for kind, shape in (("A", [count * rank, inputs]), ("B", [outputs, count * rank])):
        if kind not in tensors:
            raise adapter.refusal(f"{name} has no lora_{kind}")
        if (found := list(tensors[kind].shape)) != shape:
            raise adapter.refusal(f"lora_{kind} of {name} is {found}, and this model at rank {rank} needs {shape}")
        if not tensors[kind].isfinite().all():
            raise adapter.refusal(f"lora_{kind} of {name} has values that are not finite")
    return LoraMatrices(tensors["A"], tensors["B"], scale)


def _expert_sizes(adapter: Adapter, name: str, experts: Any) -> tuple[int, int, int]:
    """The number of experts, the hidden size, and an expert's inner width."""
    if not all(hasattr(experts, each) for each in ("is_transposed", "gate_up_proj", "down_proj")):
        raise adapter.refusal(f"it adapts {name}, and this family's routed experts cannot be adapted")
    count, hidden, inner = (experts.down_proj.mT if experts.is_transposed else experts.down_proj).shape
    return count, hidden, inner


def _stacked_matrices(
    adapter: Adapter, name: str, tensors: _Tensors, experts: Any
) -> Iterator[tuple[str, LoraMatrices]]:
    """Splits an adapter of all the experts' `gate_up_proj` or `down_proj`. Only its shapes say which it is."""
    count, hidden, inner = _expert_sizes(adapter, name, experts)
    is_down = (
        "A" in tensors and "B" in tensors and (*tensors["B"].shape[:1], *tensors["A"].shape[1:]) == (hidden, inner)
    )
    kind, outputs, inputs = ("down_proj", hidden, inner) if is_down else ("gate_up_proj", 2 * inner, hidden)
    a, b, scale = _matrices(adapter, f"{name}.{kind}", tensors, outputs, inputs, count)
    gate, up = (slice(inner), slice(inner, None)) if experts.is_concatenated else (slice(0, None, 2), slice(1, None, 2))
    for index, own in enumerate(a.chunk(count)):
        for layer, rows in ({kind: slice(None)} if is_down else {"gate_proj": gate, "up_proj": up}).items():
            yield f"{index}.{layer}", LoraMatrices(own, b[rows, index::count], scale)


def _adaptable_shape(adapter: Adapter, model: Any, path: str) -> tuple[int, int]:
    module = model.get_submodule(path)
    if path.endswith(".kv_b_proj"):
        raise adapter.refusal(f"it adapts {path}, which latent attention folds into its queries and outputs")
    if isinstance(module, nn.Embedding) and module is not model.get_input_embeddings():
        raise adapter.refusal(f"it adapts {path}, and only the tokens' embedding table can be adapted")
    if not all(shape := layer_shape(module)):
        raise adapter.refusal(f"it adapts {path}, which is not a linear layer")
    return shape


def _equals_weight(saved: Tensor, shape: tuple[int, int], module: nn.Module) -> bool:
    """PEFT saves a copy of an adapted embedding table or output head. Of a quantised one, only the shape counts."""
    weight = getattr(module, "weight", None)
    if saved.shape not in (shape, shape[::-1]):
        return False
    if weight is None or weight.is_meta or weight.shape != saved.shape:
        return True
    pairs = zip(saved.split(_COMPARED_ROWS), weight.split(_COMPARED_ROWS), strict=True)
    return all(ours.float().allclose(theirs.float().cpu(), _ROUNDING, 1e-6) for ours, theirs in pairs)
