"""Converts between a head's parameters and the tensors of its checkpoint format."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from minedraft.checkpoints.heads import Head, UnsupportedHeadError
from minedraft.checkpoints.tensors import StoredTensors
from minedraft.drafters.heads.base import LlamaDraftHead
from minedraft.drafters.heads.block import BlockDraftHead
from minedraft.drafters.heads.dflash2 import DFlash2
from minedraft.drafters.heads.eagle import Eagle, Eagle3, Mtp
from minedraft.runtime.layers.linear import MergedLinear

HEAD_CLASSES: Mapping[str, type[LlamaDraftHead]] = {
    "eagle": Eagle,
    "eagle3": Eagle3,
    "mtp": Mtp,
    "block": BlockDraftHead,
    "dflash2": DFlash2,
}
# Left in some checkpoints by training, and ignored unless the model has them.
_UNUSED = ("t2d", "d2t", "inv_freq", "verifier_lm_head.weight", "verifier_norm.weight")


def _checkpoint_parts(model: LlamaDraftHead) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Yields each tensor's name, and the checkpoint tensors that it is concatenated from."""
    for name, tensor in model.state_dict().items():
        path, _, kind = name.rpartition(".")
        module = model.get_submodule(path)
        if isinstance(module, MergedLinear):
            names = (f"{path.rpartition('.')[0]}.{part}.{kind}" for part in module.parts)
            yield name, dict(zip(names, tensor.split(list(module.parts.values())), strict=True))
        else:
            yield name, {name: tensor}


def checkpoint_tensors(model: LlamaDraftHead) -> dict[str, Tensor]:
    """The head's tensors under their checkpoint names, with merged projections split."""
    return {name: tensor for _, parts in _checkpoint_parts(model) for name, tensor in parts.items()}


def load_llama_head(
    head: Head, checkpoint: StoredTensors, target: StoredTensors, dtype: torch.dtype, activation_dtype: torch.dtype
) -> LlamaDraftHead:
    """Builds a head from its checkpoint. If that lacks an embedding table or output head, the target's is used.

    Matrices get `dtype`, and norms and biases get `activation_dtype`.
    """
    stored = {_renamed(key, head.renames): key for key in checkpoint}
    with torch.device("meta"):
        model = (
            Eagle(head, bias="fc.bias" in checkpoint) if head.network == "eagle" else HEAD_CLASSES[head.network](head)
        )
    shared = {"embed_tokens.weight": target.embeddings}
    if model.d2t is None:
        shared["lm_head.weight"] = target.output_head

    def read(name: str, expected: Tensor) -> Tensor:
        if name not in stored and name not in shared:
            raise UnsupportedHeadError(f"it lacks the tensor {name}")
        tensor: Tensor = checkpoint[stored.pop(name)] if name in stored else shared[name]()
        if tensor.shape != expected.shape:
            raise UnsupportedHeadError(
                f"its tensor {name} is {list(tensor.shape)} and should be {list(expected.shape)}"
            )
        return tensor.to(expected.dtype if name == "d2t" else dtype if tensor.ndim > 1 else activation_dtype)

    tensors = {name: torch.cat([read(*part) for part in parts.items()]) for name, parts in _checkpoint_parts(model)}
    if unknown := [key for name, key in stored.items() if not name.endswith(_UNUSED)]:
        raise UnsupportedHeadError(f"it is a variant with the tensor {min(unknown)}, which is not supported")
    if "d2t" in tensors:
        ids = tensors["d2t"] + torch.arange(head.draft_vocab_size)
        if ids.min() < 0 or ids.max() >= head.architecture.vocab_size:
            raise UnsupportedHeadError("its tensor d2t leads outside the target's vocabulary")
    model.load_state_dict(tensors, assign=True)
    model.activation_dtype = activation_dtype
    return model.eval().requires_grad_(False)


def _renamed(key: str, renames: Mapping[str, str]) -> str:
    return next(
        (replacement + key.removeprefix(prefix) for prefix, replacement in renames.items() if key.startswith(prefix)),
        key,
    )
