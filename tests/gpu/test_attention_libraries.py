"""`--attention-backend`: the real packages on a GPU, and on the CPU what they are given."""

import sys
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from minedraft.checkpoints.architecture import KVCacheSpec
from minedraft.errors import StartupError
from minedraft.runtime.backends.cuda import attention_libraries
from minedraft.runtime.backends.cuda.backend import triton_backend
from minedraft.runtime.backends.reference import torch_backend
from support.attention import Case

MODULES = {"flash_attn": "flash_attn_interface", "flashinfer": "flashinfer"}


def paged_attention(queries, keys, values, starts, tables, lengths, scale, window_left):
    """What both packages document. KV is [blocks, block_size, kv_heads, head_dim], and the queries come last."""
    outputs = []
    for (start, end), table, length in zip(pairwise(starts.tolist()), tables, lengths.tolist(), strict=True):
        key, value = (each[table].flatten(0, 1)[:length].transpose(0, 1).float() for each in (keys, values))
        mask = torch.ones(end - start, length, dtype=torch.bool).tril(length - end + start)
        mask = mask.triu(length - end + start - window_left) if window_left >= 0 else mask
        query = queries[start:end].transpose(0, 1).float()
        outputs.append(functional.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True))
    return torch.cat(outputs, dim=1).transpose(0, 1).to(queries.dtype).contiguous()


def flash_attn_with_kvcache(queries, keys, values, **given):
    indices = given["cu_seqlens_q"], given["page_table"], given["cache_seqlens"]
    assert (
        given["causal"]
        and keys.stride(3) == values.stride(3) == 1
        and {each.dtype for each in indices} == {torch.int32}
    )
    return paged_attention(queries, keys, values, *indices, given["softmax_scale"], given["window_size"][0])


class PrefillWrapper:
    def __init__(self, _workspace, layout):
        assert layout == "HND"

    def plan(self, starts, table_starts, blocks, last_lengths, _heads, _kv_heads, _head_dim, block_size, **given):
        assert given["causal"] and {each.dtype for each in (starts, table_starts, blocks, last_lengths)} == {
            torch.int32
        }
        lengths = (table_starts.diff() - 1) * block_size + last_lengths
        self._plan = (
            starts,
            blocks.split(table_starts.diff().tolist()),
            lengths,
            given["sm_scale"],
            given["window_left"],
        )

    def run(self, queries, cache):
        return paged_attention(queries, *(each.transpose(1, 2) for each in cache), *self._plan)


@pytest.mark.parametrize("name", MODULES)
def test_a_missing_package_is_refused_by_name(name, monkeypatch):
    monkeypatch.setitem(sys.modules, MODULES[name], None)
    with pytest.raises(StartupError, match=f"--attention-backend {name} needs"):
        triton_backend(batch_invariant=False, attention_backend=name)


@pytest.mark.parametrize("window", [0, 20])
@pytest.mark.parametrize("name", MODULES)
def test_a_librarys_attention_equals_torch(name, window, device, monkeypatch):
    if device == "cpu":
        package = SimpleNamespace(
            flash_attn_with_kvcache=flash_attn_with_kvcache, BatchPrefillWithPagedKVCacheWrapper=PrefillWrapper
        )
        monkeypatch.setitem(sys.modules, MODULES[name], package)
        monkeypatch.setattr(attention_libraries, "_FLASHINFER_WORKSPACE_BYTES", 16)
    pytest.importorskip(MODULES[name])
    monkeypatch.setattr(attention_libraries, "PREFILL_TOKENS", 0)
    monkeypatch.setattr("minedraft.runtime.backends.cuda.attention.attend", None)  # ours must not run
    case, outputs = Case.of([48, 5, 37], [1, 2, 3], KVCacheSpec(2, 64, window), group=2), []
    for backend in (triton_backend(batch_invariant=False, attention_backend=name), torch_backend()):
        cache = case.cache(backend, torch.float16, device)
        cache.keys.zero_(), cache.values.zero_()  # the packages read whole blocks
        case.store_first_pass(cache)
        passes = [(47, 48), (3, 5), (34, 37)], [(40, 42)]
        outputs.append(torch.cat([case.run(backend, cache, ranges) for ranges in passes]))
    torch.testing.assert_close(*outputs, atol=4e-3, rtol=0)
