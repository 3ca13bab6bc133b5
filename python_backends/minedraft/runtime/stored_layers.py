"""Puts the layers of a quantised checkpoint into a transformers model, without dequantising them.

transformers loads the model as an unquantised one. In place of each quantised weight it gets a placeholder of the
right shape that takes no memory. Those layers are then replaced with `StoredLinear`.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.pytorch_utils import Conv1D

from minedraft.checkpoints.architecture import refusal
from minedraft.checkpoints.files import reason_of
from minedraft.checkpoints.formats.layers import is_activation_scale, is_quantised, read_layer
from minedraft.checkpoints.formats.stored import FormatError, StoredWeight
from minedraft.checkpoints.multimodal import is_unwrapped, text_name
from minedraft.checkpoints.quantisation import ROUTERS, scheme_of, without_declaration
from minedraft.runtime.backends.weight_only import StoredLinear
from minedraft.runtime.layers.experts import split_experts
from minedraft.runtime.layers.llama4 import are_llama4_experts, split_llama4_experts
from minedraft.runtime.layers.quantized import replace_embedding_table

_ONE_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(gate_proj|up_proj|down_proj|w1|w2|w3)")
_EXPERT_LAYERS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}  # as Mixtral and MiniMax name them
_STACKED_TENSOR = re.compile(r"(.+\.experts\.(?:gate_up_proj|down_proj))(?!_bias)(?:_(\w+))?")
# The names of stacked experts' tensors, as a single layer would have them.
_STACKED_NAMES = {None: "weight", "scales": "weight_scale", "scale": "weight_scale", "scale_inv": "weight_scale_inv"}


class StoredLayers:
    """Divides a checkpoint's tensors into `state`, for transformers to load, and the layers that `install` adds.

    `config` must have a `Scheme`. The attribute of that name describes the model without it.
    """

    def __init__(
        self, name: str, model_class: Any, tensors: Mapping[str, Any], config: Any, dtype: torch.dtype
    ) -> None:
        scheme = scheme_of(config)
        assert scheme is not None
        self._name, self._scheme, self._dtype = name, scheme, dtype
        self.config = without_declaration(config)
        try:
            with torch.device("meta"):
                build = getattr(model_class, "from_config", None) or model_class._from_config
                self._skeleton = build(copy.deepcopy(self.config), attn_implementation="eager")
        except Exception as error:  # each family raises its own types
            raise refusal(
                name, f"transformers cannot build a model from its config.json ({reason_of(error)})"
            ) from error
        self.model_class = type(self._skeleton)
        self._parameters, self._modules = self._skeleton.state_dict(), dict(self._skeleton.named_modules())
        transforms = get_model_conversion_mapping(self._skeleton)
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self.state: dict[str, Tensor] = {}
        self._weights: dict[str, StoredWeight | Tensor] = {}  # by the path of a layer in the finished model
        rename = text_name if is_unwrapped(config) else str
        self._read({rename(key): tensors[key] for key in tensors if not is_activation_scale(key)})

    def install(self, model: Any) -> None:
        """Replaces the layers that hold placeholders, in place."""
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        paths = {module: path for path, module in model.named_modules()}
        if head is not None and head.weight is embedding.weight:
            tied = [self._weights[paths[each]] for each in (embedding, head) if paths[each] in self._weights]
            self._weights |= {paths[each]: tied[0] for each in (embedding, head) if tied}
        for path in {match[1] for path in self._weights if (match := _ONE_EXPERT.fullmatch(path))}:
            block = model.get_submodule(path.rpartition(".")[0])
            split_experts(block, force=True)
            split_llama4_experts(block)
            if not isinstance(model.get_submodule(path), nn.ModuleList):
                raise refusal(
                    self._name, f"the experts {path} are quantised, and their family's layout is not supported"
                )
        for path, weight in self._weights.items():
            module = model.get_submodule(path)
            if isinstance(weight, Tensor):
                module.weight = nn.Parameter(weight, requires_grad=False)
            elif isinstance(module, nn.Embedding):
                replace_embedding_table(module, StoredLinear(path, weight, None, self._dtype))
            else:
                model.set_submodule(path, StoredLinear(path, weight, module.bias, self._dtype))

    def _read(self, tensors: Mapping[str, Any]) -> None:
        layers: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        keys: defaultdict[str, list[str]] = defaultdict(list)
        for key in tensors:
            stacked = _STACKED_TENSOR.fullmatch(key)
            layer, part = (
                (stacked[1], _STACKED_NAMES.get(stacked[2], stacked[2])) if stacked else key.rpartition(".")[::2]
            )
            layers[layer][part] = tensors[key]
            keys[layer].append(key)
        quantised = {layer for layer, parts in layers.items() if is_quantised(parts) or "blocks" in parts}
        # If one of a layer's experts is quantised, transformers must stack none of them.
        blocks = {match[1] for layer in quantised if (match := _ONE_EXPERT.fullmatch(layer))}
        experts: defaultdict[str, dict[str, dict[str, Any]]] = defaultdict(dict)
        for layer, parts in layers.items():
            with self._reading(layer):
                if (match := _ONE_EXPERT.fullmatch(layer)) and match[1] in blocks:
                    experts[match[1]][f"{match[2]}.{_EXPERT_LAYERS.get(match[3], match[3])}"] = parts
                elif layer not in quantised:
                    self.state |= {key: tensors[key] for key in keys[layer]}
                elif _STACKED_TENSOR.fullmatch(layer):
                    self._read_stacked_experts(layer, parts)
                else:
                    self._read_layer(layer, parts)
        for block, named in experts.items():
            self._read_experts(block, named)

    def _read_layer(self, layer: str, parts: dict[str, Any]) -> None:
        if (key := self._key(f"{layer}.weight")) is None:  # of a part that is not loaded, such as a vision tower
            return
        path = key.removesuffix(".weight")
        module, shape = self._modules[path], self._parameters[key].shape
        if len(shape) != 2:
            raise FormatError("only matrices may be quantised")
        weight = read_layer(parts, self._scheme, *(shape[::-1] if isinstance(module, Conv1D) else shape))
        is_linear = type(module) in (nn.Linear, Conv1D) and path.rpartition(".")[2] not in ROUTERS
        if is_linear or (isinstance(module, nn.Embedding) and weight.order is None):
            self._weights[path], self.state[f"{layer}.weight"] = weight, self._placeholder(key)
        else:  # the model's code reads this weight itself
            self.state[f"{layer}.weight"] = weight.dequantize()
        # AutoGPTQ saves a bias of zeros for a layer that has none.
        if "bias" in parts and (f"{path}.bias" in self._parameters or parts["bias"].any()):
            self.state[f"{layer}.bias"] = parts["bias"]

    def _read_experts(self, block: str, named: dict[str, dict[str, Any]]) -> None:
        """Reads experts that are stored one by one. `named` has keys such as 0.gate_proj."""
        if (key := self._key(f"{block}.down_proj")) is None:
            return
        path = key.rpartition(".")[0]
        count, *shape = self._parameters[key].shape
        hidden, inner = shape[::-1] if self._is_transposed(path) else shape
        shapes = {"gate_proj": (inner, hidden), "up_proj": (inner, hidden), "down_proj": (hidden, inner)}
        for name, size in ((f"{index}.{kind}", size) for index in range(count) for kind, size in shapes.items()):
            with self._reading(f"{block}.{name}"):
                if (parts := named.pop(name, None)) is None:
                    raise FormatError("the checkpoint lacks it")
                if "bias" in parts and parts.pop("bias").any():
                    raise FormatError("its tensor bias would go unused")
                if is_quantised(parts):
                    self._weights[f"{path}.{name}"] = read_layer(parts, self._scheme, *size)
                elif [(part, tensor.shape) for part, tensor in parts.items()] == [("weight", size)]:
                    self._weights[f"{path}.{name}"] = parts["weight"].to(self._dtype)
                else:
                    raise FormatError(f"it has neither a quantised weight nor only an unquantised one of {list(size)}")
        if named:
            raise refusal(self._name, f"the layer {block}.{min(named)} would go unused")
        self.state |= {key: self._placeholder(key) for key in (f"{path}.gate_up_proj", f"{path}.down_proj")}

    def _read_stacked_experts(self, layer: str, parts: dict[str, Tensor]) -> None:
        """Reads `gate_up_proj` or `down_proj` of all of a layer's experts, whose tensors are [experts, ...]."""
        if (key := self._key(layer)) is None:
            return
        path, _, kind = key.rpartition(".")
        count, *shape = self._parameters[key].shape
        outputs, inputs = shape[::-1] if self._is_transposed(path) else shape
        if "blocks" in parts:  # gpt-oss's MXFP4, which is never transposed: [experts, outputs, groups, bytes]
            parts["weight"] = parts.pop("blocks").flatten(2)
        elif self._is_transposed(path):
            parts = {name: tensor.mT if tensor.ndim == 3 else tensor for name, tensor in parts.items()}
        if wrong := [name for name, tensor in parts.items() if tensor.ndim and len(tensor) != count]:
            raise FormatError(f"its {wrong[0]} is not of {count} experts")
        for index in range(count):
            own = {name: tensor[index] if tensor.ndim else tensor for name, tensor in parts.items()}
            weight, half = read_layer(own, self._scheme, outputs, inputs), outputs // 2
            if kind == "down_proj":
                halves = {kind: weight}
            elif getattr(self._modules[path], "is_concatenated", True):
                halves = {"gate_proj": weight.row_range(0, half), "up_proj": weight.row_range(half, outputs)}
            else:
                rows = torch.arange(0, outputs, 2)
                halves = {"gate_proj": weight.select(rows), "up_proj": weight.select(rows + 1)}
            self._weights |= {f"{path}.{index}.{name}": each for name, each in halves.items()}
        self.state[key] = self._placeholder(key)

    def _is_transposed(self, path: str) -> bool:
        return bool(getattr(self._modules[path], "is_transposed", are_llama4_experts(self._modules[path])))

    def _key(self, stored: str) -> str | None:
        """The name in the model of a checkpoint's tensor, or None if the model has no such tensor."""
        renamed, _ = rename_source_key(stored, self._renamings, [], self._skeleton.base_model_prefix, self._parameters)
        return next((key for key in (renamed, stored) if key in self._parameters), None)

    def _placeholder(self, key: str) -> Tensor:
        return torch.zeros((), dtype=self._dtype).expand(self._parameters[key].shape)

    @contextmanager
    def _reading(self, layer: str) -> Iterator[None]:
        try:
            yield
        except FormatError as error:
            raise refusal(self._name, f"the layer {layer} is not valid {self._scheme.name}: {error}") from None
