"""Between a network of ours and the tensors of its published format."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from minedraft.checkpoints.heads import Head, UnsupportedHeadError
from minedraft.checkpoints.tensors import StoredTensors
from minedraft.drafters.block import BlockNetwork
from minedraft.drafters.chain import Eagle, Eagle3, Mtp
from minedraft.drafters.network import OwnNetwork
from minedraft.runtime.linears import Joined

NETWORKS: Mapping[str, type[OwnNetwork]] = {"eagle": Eagle, "eagle3": Eagle3, "mtp": Mtp, "block": BlockNetwork}
# Checkpoints may carry these from training.
_UNUSED = ("t2d", "d2t", "inv_freq", "verifier_lm_head.weight", "verifier_norm.weight")


def _pieces(network: OwnNetwork) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Each of the network's tensors, and the published ones that it consists of."""
    for name, tensor in network.state_dict().items():
        path, _, kind = name.rpartition(".")
        module = network.get_submodule(path)
        if isinstance(module, Joined):
            names = (f"{path.rpartition('.')[0]}.{part}.{kind}" for part in module.parts)
            yield name, dict(zip(names, tensor.split(list(module.parts.values())), strict=True))
        else:
            yield name, {name: tensor}


def published_tensors(network: OwnNetwork) -> dict[str, Tensor]:
    return {name: tensor for _, pieces in _pieces(network) for name, tensor in pieces.items()}


def load_network(
    head: Head, own: StoredTensors, target: StoredTensors, dtype: torch.dtype, activations: torch.dtype
) -> OwnNetwork:
    """Matrices get `dtype`. An embedding table or output head that the checkpoint lacks is the target's."""
    stored = {_renamed(key, head.renames): key for key in own}
    with torch.device("meta"):
        network = Eagle(head, bias="fc.bias" in own) if head.network == "eagle" else NETWORKS[head.network](head)
    shared = {"embed_tokens.weight": target.embeddings}
    if network.d2t is None:
        shared["lm_head.weight"] = target.output_head

    def read(name: str, like: Tensor) -> Tensor:
        if name not in stored and name not in shared:
            raise UnsupportedHeadError(f"it lacks the tensor {name}")
        tensor: Tensor = own[stored.pop(name)] if name in stored else shared[name]()
        if tensor.shape != like.shape:
            raise UnsupportedHeadError(f"its tensor {name} is {list(tensor.shape)} and should be {list(like.shape)}")
        return tensor.to(like.dtype if name == "d2t" else dtype if tensor.ndim > 1 else activations)

    tensors = {name: torch.cat([read(*piece) for piece in pieces.items()]) for name, pieces in _pieces(network)}
    if unknown := [key for name, key in stored.items() if not name.endswith(_UNUSED)]:
        raise UnsupportedHeadError(f"it is a variant with the tensor {min(unknown)}, which is not supported")
    if "d2t" in tensors:
        ids = tensors["d2t"] + torch.arange(head.draft_vocab_size)
        if ids.min() < 0 or ids.max() >= head.architecture.vocab_size:
            raise UnsupportedHeadError("its tensor d2t leads outside the target's vocabulary")
    network.load_state_dict(tensors, assign=True)
    network.activations = activations
    return network.eval().requires_grad_(False)


def _renamed(key: str, renames: Mapping[str, str]) -> str:
    return next((ours + key.removeprefix(start) for start, ours in renames.items() if key.startswith(start)), key)
