"""Times the attention backends against torch's flash kernel, and against the card's limits."""

import importlib.util
from functools import partial

import torch
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right

from gpu_checks.limits import UNCACHED_BYTES, Card, seconds_of
from gpu_checks.options import Options
from gpu_checks.report import Figures, Recorder
from minedraft.checkpoints.architecture import KVCacheSpec
from minedraft.protocol import KVCacheGroup
from minedraft.runtime.attention_metadata import AttentionMetadata, SequenceSpan
from minedraft.runtime.backends.base import AttentionBackend
from minedraft.runtime.backends.cuda.backend import triton_backend
from minedraft.runtime.kv_cache import allocate_kv_cache

# (sequences, new tokens in each, context)
_CASES = ((1, 1, 2048), (1, 4, 32768), (64, 1, 2048), (64, 4, 2048), (2, 2048, 2048), (1, 4096, 32768))
_REHEARSAL_CASES = ((2, 1, 32), (2, 3, 32), (1, 16, 16))
_BLOCK_SIZE = 16


def run(options: Options, recorder: Recorder) -> None:
    card = Card.measure(options)
    installed = [name for name in ("flash_attn", "flashinfer") if importlib.util.find_spec(name)]
    for backend in ("triton", *([] if options.rehearsal else installed)):
        for case in _REHEARSAL_CASES if options.rehearsal else _CASES:
            name = "{}: {} x {} tokens, context {}".format(backend, *case)
            with recorder.attempt(name):
                attention = triton_backend(batch_invariant=backend == "triton", attention_backend=backend).attention
                recorder.figures(name, **_measure(attention, *case, card, options))


@torch.inference_mode()
def _measure(
    attention: AttentionBackend, sequences: int, new_tokens: int, context: int, card: Card, options: Options
) -> Figures:
    shape, device = options.sizes.target, torch.device(options.device)
    dtype = torch.float32 if options.rehearsal else torch.bfloat16  # the interpreter has no bfloat16
    kv_bytes = 2 * sequences * context * shape.kv_heads * shape.head_dim * dtype.itemsize
    num_layers = 1 if options.rehearsal else max(1, UNCACHED_BYTES // kv_bytes)
    tables = torch.randperm(sequences * context // _BLOCK_SIZE).view(sequences, -1).tolist()
    specs = [KVCacheSpec(shape.kv_heads, shape.head_dim)] * num_layers
    groups = [KVCacheGroup(sequences * len(tables[0]))]
    caches = allocate_kv_cache(specs, groups, _BLOCK_SIZE, dtype, device, keys_by_slot=attention.keys_by_slot)

    # torch gets its keys and values dense, as it needs them. Gathering them from pages is not counted.
    random = partial(torch.randn, dtype=dtype, device=device)
    dense = random(num_layers, 2, sequences, context, shape.kv_heads, shape.head_dim)
    whole = AttentionMetadata.of([SequenceSpan(0, context, table, 0) for table in tables], device)
    for cache, (keys, values) in zip(caches, dense.flatten(2, 3), strict=True):
        attention.store(cache, whole, keys, values)
    metadata = AttentionMetadata.of([SequenceSpan(context - new_tokens, context, table, 0) for table in tables], device)
    queries = random(sequences, new_tokens, shape.heads, shape.head_dim)
    mask = causal_lower_right(new_tokens, context)  # unlike a tensor, it keeps torch on its flash kernel

    def ours() -> list[torch.Tensor]:
        return [attention.attend(cache, metadata, queries.flatten(0, 1), shape.head_dim**-0.5) for cache in caches]

    def torchs() -> list[torch.Tensor]:
        attend = partial(functional.scaled_dot_product_attention, attn_mask=mask, enable_gqa=True)
        return [attend(queries.transpose(1, 2), keys, values) for keys, values in dense.transpose(3, 4)]

    own, stock = ours()[0].float(), torchs()[0].transpose(1, 2).flatten(0, 1).float()
    if not (error := float((own - stock).norm() / stock.norm())) < 0.02:
        raise AssertionError(f"It differs from torch's result by {error:.1%}.")
    seconds = seconds_of(ours, options) / num_layers
    flops = 4 * sequences * new_tokens * (context - (new_tokens - 1) / 2) * shape.heads * shape.head_dim
    return {
        "microseconds": seconds * 1e6,
        "torch_microseconds": seconds_of(torchs, options) / num_layers * 1e6,
        "terabytes_per_second": kv_bytes / seconds / 1e12,
        "share_of_bandwidth": kv_bytes / seconds / card.bytes_per_second,
        "share_of_cublas": flops / seconds / card.flops,
    }
