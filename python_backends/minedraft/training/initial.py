"""Initialises a new head.

Attention starts on the position that best predicts the next token. Learning that from random weights would take most
of a short training run.
"""

import torch
from torch import Tensor, nn

from minedraft.checkpoints.heads import Head
from minedraft.drafters.heads.base import LlamaDraftHead
from minedraft.drafters.heads.block import BlockDraftHead
from minedraft.drafters.heads.weights import HEAD_CLASSES
from minedraft.runtime.layers.decoder import Attention


@torch.no_grad()
def init_head(head: Head, embeddings: Tensor, output_head: Tensor, draft_vocab_ids: Tensor) -> LlamaDraftHead:
    """Builds a head to train. Its embedding table and output head are the target's, and are frozen."""
    model, reduced_head = HEAD_CLASSES[head.network](head), output_head[draft_vocab_ids].float()
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1:
            nn.init.normal_(parameter, std=0.02)
        elif name.endswith("bias"):
            parameter.zero_()
        elif name == "norm.weight" or name.endswith("final_layernorm.weight"):  # gives logits a std of about 1
            parameter.fill_(1 / (reduced_head - reduced_head.mean(0)).norm(dim=1).mean())
    model.embed_tokens.weight = nn.Parameter(embeddings.float(), requires_grad=False)
    model.lm_head.weight = nn.Parameter(output_head.float() if model.d2t is None else reduced_head, requires_grad=False)
    if model.d2t is not None:
        model.d2t.copy_(draft_vocab_ids - torch.arange(len(draft_vocab_ids)))
    for attention in (module for module in model.modules() if isinstance(module, Attention)):
        if isinstance(model, BlockDraftHead):
            _init_attending_to_previous(attention, model.rotary.frequencies.chunk(2)[1])
        else:
            _init_attending_to_self(attention)
    if isinstance(model, BlockDraftHead) and model.markov_head is not None:
        # Start from the embeddings' principal components, so that training generalises between similar tokens.
        centred = embeddings.float() - embeddings.float().mean(0)
        axes = torch.linalg.eigh(centred[draft_vocab_ids].T @ centred[draft_vocab_ids])[1][
            :, -model.block.markov_rank :
        ]
        rows = centred @ axes
        model.markov_head.markov_w1.weight.copy_(0.5 * rows / rows[draft_vocab_ids].std(0).clamp(min=1e-6))
        model.markov_head.markov_w2.weight.zero_()
    return model


def _init_attending_to_self(attention: Attention) -> None:
    """Makes queries equal keys, so each token attends to itself. In EAGLE-3 the embedding enters only by attention."""
    layer_config, weight = attention.layer_config, attention.get_parameter("qkv_proj.weight")
    queries, keys, _ = weight.unflatten(0, (-1, layer_config.head_dim)).split(
        [layer_config.heads, layer_config.kv_heads, layer_config.kv_heads]
    )
    queries.copy_(
        keys.normal_(std=weight.shape[1] ** -0.5).repeat_interleave(layer_config.heads // layer_config.kv_heads, dim=0)
    )


def _init_attending_to_previous(attention: Attention, frequencies: Tensor) -> None:
    """Makes each slot copy the previous position. The target's hidden states enter a block only by attention.

    The biases make the queries equal to the keys rotated back by one position, and V and O are identities.
    """
    queries, keys, _ = attention.get_parameter("qkv_proj.bias").view(3, attention.layer_config.heads, 2, -1)
    size = 4.0 * (frequencies > 0.1)  # low frequencies cannot distinguish adjacent positions
    keys[:, 0], queries[:, 0], queries[:, 1] = size, size * frequencies.cos(), -size * frequencies.sin()
    attention.q_norm.weight.fill_(3)
    nn.init.eye_(attention.get_parameter("qkv_proj.weight").chunk(3)[2])
    nn.init.eye_(attention.get_parameter("o_proj.weight"))
