"""Allocates the tensors of the paged KV cache, and the states of recurrent layers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from minedraft import machine
from minedraft.checkpoints.architecture import KVCacheSpec
from minedraft.checkpoints.recurrent import RecurrentSpec
from minedraft.protocol import KVCacheGroup
from minedraft.runtime.memory import Arena

_MAX_VECTOR_LENGTH = 16  # of the CPU kernels, in elements


@dataclass(frozen=True)
class RecurrentCache:
    """One gated delta net's states: `num_running` for running sequences, and then the saved ones.

    A state's matrices hold only committed tokens. The inputs of the tokens after those are in its log, and the next
    pass replays the ones before its own start. So a rejected draft is undone by not being replayed.
    """

    spec: RecurrentSpec
    matrices: Tensor  # float32 [states, value_heads, key_dim * value_dim]; each backend has its own order in a head
    lengths: Tensor  # int32 [states]: the tokens that the matrices hold
    # [states, conv_size - 1 + max_drafts, input_width], indexed by position modulo its size. It starts with the inputs
    # that the convolution needs for the first token that the matrices lack.
    log: Tensor
    num_running: int  # a sequence with a higher state is padding, and changes nothing
    block_size: int
    held_back: int  # committed tokens that stay in the log: a drafter may compute its last one again

    @property
    def max_drafts(self) -> int:
        return self.log.shape[1] - (self.spec.conv_size - 1)


@dataclass(frozen=True)
class LayerCache:
    """One layer's KV cache. For a recurrent layer that is empty, and `recurrent` is set."""

    keys: Tensor  # [blocks, kv_heads, head_dim, block_size]
    values: Tensor  # [blocks, kv_heads, block_size, head_dim]
    window: int  # 0 is full attention
    borrowed: bool = False  # another layer writes it, and this one only reads
    group: int = 0  # which block table addresses it
    latent: bool = False  # keys and values are one tensor, in the layout of values: a value is the start of its key
    chunked: bool = False  # a token attends only within its own chunk of `window` positions
    recurrent: RecurrentCache | None = None


def allocate_kv_cache(
    layers: Sequence[KVCacheSpec],
    groups: Sequence[KVCacheGroup],
    block_size: int,
    dtype: torch.dtype,
    device: torch.device,
    *,
    keys_by_slot: bool,
    drafting: bool = False,
) -> list[LayerCache]:
    """Allocates each layer's blocks. A layer belongs to the group of its kind and window, or else to the first group.

    Spare blocks follow the group's own. Padding tokens write to the first, and the CPU kernels may read a whole vector
    past the end of a block. With `keys_by_slot`, keys have the same memory layout as values.
    """
    # The other worker may be sizing its cache from the available memory, so only a small share of that is taken now.
    arena = Arena(local_bytes=machine.available_memory() / 8)
    group_by_kind = {(group.recurrent, group.window): index for index, group in enumerate(groups)}

    def zeros(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
        return arena.zeros(shape, dtype) if device.type == "cpu" else torch.zeros(shape, dtype=dtype, device=device)

    def layer_cache(spec: KVCacheSpec) -> LayerCache:
        group = group_by_kind.get((bool(spec.recurrent), spec.window), 0)
        if spec.recurrent:
            states = _allocate_states(spec.recurrent, groups[group], block_size, int(drafting), zeros)
            empty = states.log.new_empty(0, 0, 0, 0)
            return LayerCache(empty, empty, 0, group=group, recurrent=states)
        count = groups[group].num_blocks + 1 + -(-_MAX_VECTOR_LENGTH // (spec.kv_heads * block_size * spec.head_dim))
        shape = (count, spec.kv_heads, block_size, spec.head_dim)
        transposed = (count, spec.kv_heads, spec.head_dim, block_size)
        keys = zeros(*shape).transpose(2, 3) if keys_by_slot or spec.latent_dim else zeros(*transposed)
        values = keys.transpose(2, 3)[..., : spec.latent_dim] if spec.latent_dim else zeros(*shape)
        return LayerCache(keys, values, spec.window, group=group, latent=bool(spec.latent_dim), chunked=spec.chunked)

    kv_cache: list[LayerCache] = []
    for spec in layers:
        kv_cache.append(layer_cache(spec) if spec.source is None else replace(kv_cache[spec.source], borrowed=True))
    return kv_cache


def _allocate_states(
    spec: RecurrentSpec, group: KVCacheGroup, block_size: int, held_back: int, zeros: Callable[..., Tensor]
) -> RecurrentCache:
    count = group.num_blocks + group.num_saved_states
    return RecurrentCache(
        spec,
        matrices=zeros(count, spec.value_heads, spec.key_dim * spec.value_dim, dtype=torch.float32),
        lengths=zeros(count, dtype=torch.int32),
        log=zeros(count, spec.conv_size - 1 + group.max_drafts, spec.input_width),
        num_running=group.num_blocks,
        block_size=block_size,
        held_back=held_back,
    )
