"""A new head's weights. Attention starts out where the next token's evidence is, which would otherwise take most of
a short training to find."""

import torch
from torch import Tensor, nn

from minedraft.checkpoints.heads import Head
from minedraft.drafters.block import BlockNetwork
from minedraft.drafters.network import OwnNetwork
from minedraft.drafters.weights import NETWORKS
from minedraft.runtime.layers import Attention


@torch.no_grad()
def new_network(head: Head, embeddings: Tensor, output_head: Tensor, common_ids: Tensor) -> OwnNetwork:
    """The target's two tables stay as they are."""
    network, common = NETWORKS[head.network](head), output_head[common_ids].float()
    for name, parameter in network.named_parameters():
        if parameter.ndim > 1:
            nn.init.normal_(parameter, std=0.02)
        elif name.endswith("bias"):
            parameter.zero_()
        elif name == "norm.weight" or name.endswith("final_layernorm.weight"):  # for logits of about unit spread
            parameter.fill_(1 / (common - common.mean(0)).norm(dim=1).mean())
    network.embed_tokens.weight = nn.Parameter(embeddings.float(), requires_grad=False)
    network.lm_head.weight = nn.Parameter(output_head.float() if network.d2t is None else common, requires_grad=False)
    if network.d2t is not None:
        network.d2t.copy_(common_ids - torch.arange(len(common_ids)))
    for attention in (module for module in network.modules() if isinstance(module, Attention)):
        if isinstance(network, BlockNetwork):
            _copy_the_previous_position(attention, network.rotary.frequencies.chunk(2)[1])
        else:
            _attend_to_itself(attention)
    if isinstance(network, BlockNetwork) and network.markov_head is not None:
        # Like tokens start with like rows, so that what is learnt of one serves the others.
        centred = embeddings.float() - embeddings.float().mean(0)
        axes = torch.linalg.eigh(centred[common_ids].T @ centred[common_ids])[1][:, -network.block.markov_rank :]
        rows = centred @ axes
        network.markov_head.markov_w1.weight.copy_(0.5 * rows / rows[common_ids].std(0).clamp(min=1e-6))
        network.markov_head.markov_w2.weight.zero_()
    return network


def _attend_to_itself(attention: Attention) -> None:
    """Queries equal keys. In EAGLE-3 the token's embedding has no other way in."""
    sizes, weight = attention.sizes, attention.get_parameter("qkv_proj.weight")
    queries, keys, _ = weight.unflatten(0, (-1, sizes.head_dim)).split([sizes.heads, sizes.kv_heads, sizes.kv_heads])
    queries.copy_(keys.normal_(std=weight.shape[1] ** -0.5).repeat_interleave(sizes.heads // sizes.kv_heads, dim=0))


def _copy_the_previous_position(attention: Attention, frequencies: Tensor) -> None:
    """The biases make queries the keys turned back by one position. Features have no other way into a block."""
    queries, keys, _ = attention.get_parameter("qkv_proj.bias").view(3, attention.sizes.heads, 2, -1)
    size = 4.0 * (frequencies > 0.1)  # slow frequencies cannot tell neighbours apart
    keys[:, 0], queries[:, 0], queries[:, 1] = size, size * frequencies.cos(), -size * frequencies.sin()
    attention.q_norm.weight.fill_(3)
    nn.init.eye_(attention.get_parameter("qkv_proj.weight").chunk(3)[2])
    nn.init.eye_(attention.get_parameter("o_proj.weight"))
